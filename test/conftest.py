"""The options that choose where the end-to-end tests run."""

import os
from pathlib import Path

import pytest

# Every core already has a worker, and BLAS threads that wait for a busy core spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
pytest.register_assert_rewrite("kvq_testing", "harness")

CHIPS = ("gfx950", "gfx942", "cpu")
HARDWARE_ONLY_CHIPS = ("sm_90",)


def pytest_addoption(parser):
    group = parser.getgroup("kvq")
    group.addoption(
        "--chip",
        action="append",
        choices=CHIPS + HARDWARE_ONLY_CHIPS,
        help="run the end-to-end tests for this chip only; may be repeated",
    )
    group.addoption(
        "--hardware",
        action="store_true",
        help="run them on the real GPU instead of the emulator; needs --chip",
    )
    group.addoption(
        "--bundles",
        type=Path,
        help="keep compiled bundles in this folder, and reuse those that it holds",
    )


def pytest_configure(config):
    if config.option.hardware and not config.option.chip:
        raise pytest.UsageError("--hardware needs --chip, naming the GPU's chip")
    if not config.option.hardware and set(config.option.chip or ()) & set(HARDWARE_ONLY_CHIPS):
        raise pytest.UsageError(f"{', '.join(HARDWARE_ONLY_CHIPS)} has no emulator; add --hardware")
    config.option.chip = config.option.chip or list(CHIPS)
