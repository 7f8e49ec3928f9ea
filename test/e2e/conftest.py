"""Runs each test that takes a `target` once for every chosen chip."""

import functools

import pytest

from harness import STANDARD_CONFIGS, Target


def pytest_generate_tests(metafunc):
    if "chip" in metafunc.fixturenames:
        metafunc.parametrize("chip", metafunc.config.option.chip)


@pytest.fixture(scope="session")
def target_for(request, tmp_path_factory):
    run_folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        run_folder = run_folder.parent
    bundles = request.config.option.bundles or run_folder / "bundles"
    return functools.cache(lambda chip: Target(chip, request.config.option.hardware, bundles))


@pytest.fixture
def target(target_for, chip):
    return target_for(chip)


@pytest.fixture(params=STANDARD_CONFIGS, ids=lambda config: f"{config.preset}-{config.layout}")
def config(request):
    return request.param
