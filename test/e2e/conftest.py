"""Pairs the end-to-end tests with chips and configurations.

A test that takes a `target` runs on every chip. If it also takes a `config`, the chips share the
configurations out, unless they were named with --chip: then each runs them all.
"""

import functools
import zlib

import pytest

from e2e.chips import EMULATED_GPUS, Target, chosen_chips
from e2e.harness import STANDARD_CONFIGS, TEAM_CONFIGS
from kvq.paths import KVQ_COMPILE


def shared_out(configs, turn):
    """Each configuration on one GPU, and every third on the cpu too."""
    for index, config in enumerate(configs, turn):
        yield EMULATED_GPUS[index % 2], config
        if index % 3 == 0:
            yield "cpu", config


def pytest_generate_tests(metafunc):
    chips = chosen_chips(metafunc.config)
    if "chip" not in metafunc.fixturenames:
        return
    if "config" not in metafunc.fixturenames:
        metafunc.parametrize("chip", chips)
        return
    marker = metafunc.definition.get_closest_marker("configs")
    configs = marker.args[0] if marker else STANDARD_CONFIGS
    if metafunc.config.option.chip and not marker:
        configs = [*configs, *TEAM_CONFIGS]
    if metafunc.config.option.chip or (marker and marker.kwargs.get("on_every_chip")):
        pairs = [(chip, config) for config in configs for chip in chips]
    else:
        # The standard configurations meet other chips from test to test. The rest stay with
        # theirs, which saves compiling them again.
        name = metafunc.function.__name__.encode()
        turn = marker.kwargs.get("start", 0) if marker else zlib.crc32(name)
        pairs = list(shared_out(configs, turn))
    metafunc.parametrize(("chip", "config"), pairs, ids=str)


@pytest.fixture(scope="session")
def target_for(request, tmp_path_factory):
    run_folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        run_folder = run_folder.parent
    option = request.config.option
    bundles = option.bundles or run_folder / "bundles"
    return functools.cache(lambda chip: Target(chip, option.hardware, bundles, option.compile_only))


@pytest.fixture
def target(target_for, chip):
    return target_for(chip)


@pytest.fixture
def compiler(request):
    """For tests of kvq-compile itself, which a machine that was handed its bundles may lack."""
    if request.config.option.hardware and not KVQ_COMPILE.exists():
        pytest.skip("it needs kvq-compile")
