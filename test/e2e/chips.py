"""Compiles for a chip, and runs on it or on its emulator."""

import functools
from typing import NamedTuple

import pytest

from kvq import Bundle
from kvq.compiler import cached_bundle
from kvq_testing import assert_succeeded, kvq_run, load_file

EMULATED_GPUS = ("gfx950", "gfx942")


def chosen_chips(pytest_config):
    return pytest_config.option.chip or [*EMULATED_GPUS, "cpu"]


class Program(NamedTuple):
    """A Config or MLIR text, with pipeline options. A Target takes it in place of a Config."""

    source: object
    pipeline_options: str = ""


def with_options(config, options):
    return Program(config, options)


class Target:
    """A chip, real or emulated. `bundles` is a folder that every test process shares.

    With `compile_only`, a test ends where it would load its bundle. So each test runs one bundle.
    `vectors` replaces the cpu's own.
    """

    def __init__(self, chip, hardware, bundles, compile_only=False, vectors=""):
        self.chip = chip
        self._options = f"vectors={vectors}" if vectors else ""
        self.on_gpu = hardware and chip != "cpu"
        self.emulated = not hardware and chip != "cpu"
        self._bundles = bundles
        self._compile_only = compile_only
        self.load = functools.lru_cache(maxsize=32)(self._load)

    def program(self, text, pipeline_options=""):
        return Program(text, pipeline_options)

    def compile(self, config):
        source, options = config if isinstance(config, Program) else Program(config)
        return cached_bundle(
            source, self.chip, self._bundles, pipeline_options=options or self._options
        )

    def _runnable(self, config):
        folder = self.compile(config)
        if self._compile_only:
            pytest.skip("compiled")
        return folder

    def _load(self, config):
        return Bundle(self._runnable(config), emulate=self.emulated)

    def store(self, config, batch):
        return self.load(config)["store"].run(batch)["cache"]

    def attend(self, config, batch):
        return self.load(config)["attention"].run(batch)["output"]

    def try_file(self, config, entry, source, result, *options):
        flags = ["--emulate"] * self.emulated
        return kvq_run(self._runnable(config), entry, source, result, *flags, *options)

    def run_file(self, config, entry, source, folder, *options):
        """The tensors that kvq-run writes."""
        result = folder / "result.safetensors"
        assert_succeeded(self.try_file(config, entry, source, result, *options))
        return load_file(result)[0]
