"""The options that choose where the end-to-end tests run."""

import pytest

pytest.register_assert_rewrite("kvq_testing", "harness")

CHIPS = ("gfx950", "gfx942", "cpu")


def pytest_addoption(parser):
    group = parser.getgroup("kvq")
    group.addoption(
        "--chip",
        action="append",
        choices=CHIPS,
        help="run the end-to-end tests for this chip only; may be repeated",
    )
    group.addoption(
        "--hardware",
        action="store_true",
        help="run them on the real GPU instead of the emulator; needs --chip",
    )


def pytest_configure(config):
    if config.option.hardware and not config.option.chip:
        raise pytest.UsageError("--hardware needs --chip, naming the GPU's chip")
    config.option.chip = config.option.chip or list(CHIPS)
