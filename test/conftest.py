"""The options that choose where the end-to-end tests run."""

import os
from pathlib import Path

import pytest

# Every core already has a worker, and threads that wait for a busy core spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# What this user has tuned must not decide a test.
os.environ["KVQ_SCHEDULES"] = "none"
pytest.register_assert_rewrite("batch_checks", "kvq_testing", "e2e.harness", "e2e.generator")

CHIPS = ("gfx950", "gfx942", "cpu")
HARDWARE_ONLY_CHIPS = ("sm_90",)


def pytest_addoption(parser):
    group = parser.getgroup("kvq")
    group.addoption(
        "--chip",
        action="append",
        choices=CHIPS + HARDWARE_ONLY_CHIPS,
        help="run the end-to-end tests for this chip only, in every configuration; may be repeated",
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
    group.addoption(
        "--compile-only",
        action="store_true",
        help="fill --bundles with all that the end-to-end tests need, and run no kernel",
    )
    group.addoption(
        "--seeds",
        type=lambda text: range(*map(int, text.split(":"))),
        default="12",
        help="the generated programs to run on each chip, as COUNT or FIRST:END",
    )


def pytest_configure(config):
    option = config.option
    config.addinivalue_line(
        "markers",
        "configs(list, start=0, on_every_chip=False): the values of an end-to-end test's `config`. "
        "A slice of a list gives its `start` there, so that each keeps its chip and its bundle",
    )
    if option.hardware and not option.chip:
        raise pytest.UsageError("--hardware needs --chip, naming the GPU's chip")
    if option.compile_only and not option.bundles:
        raise pytest.UsageError("--compile-only needs --bundles")
    emulates = not (option.hardware or option.compile_only)
    if emulates and set(option.chip or ()) & set(HARDWARE_ONLY_CHIPS):
        raise pytest.UsageError(f"{', '.join(HARDWARE_ONLY_CHIPS)} has no emulator; add --hardware")


def pytest_collection_modifyitems(config, items):
    if config.option.compile_only:
        items[:] = [item for item in items if "target_for" in item.fixturenames]
