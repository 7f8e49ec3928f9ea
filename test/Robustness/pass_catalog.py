"""kvq's passes and their options, as the tools themselves list them."""

import re
import subprocess

import pytest

import kvq
from kvq.paths import KVQ_OPT

UPSTREAM_PASSES = ["canonicalize", "cse", "inline", "symbol-dce"]
REQUIRED_OPTIONS = ("chip", "layout", "preset")
NUMBERS = [0, 1, 1, 2, 2, 3, 4, 16, 24, 32, 64, 128, 4096, 2**32 - 1]


def choices_in_refusal(function, *arguments):
    with pytest.raises(kvq.CompileError) as refusal:
        function(*arguments)
    return re.search(r"one of (.*), but got", str(refusal.value))[1].split(", ")


def _read_help():
    """Each pass's options with their types, and the names of those that are pipelines."""
    text = subprocess.check_output([KVQ_OPT, "--help"], text=True)
    options = {}
    for name, lines in re.findall(r"^ {6}--(\S*kvq\S*) .*\n((?: {8}--.*\n)*)", text, re.M):
        options[name] = dict(re.findall(r"^ {8}--([\w-]+)(?:=<(\w+)>)?", lines, re.M))
    listed = text.partition("Pass Pipelines:")[2]
    return options, tuple(name for name in options if f"--{name} " in listed)


def _join(options):
    return " ".join(f"{option}={value}" for option, value in options.items())


def _needs_kernel_module(name):
    try:
        kvq.run_pipeline("", name)
    except kvq.CompileError as error:
        return "restricted to 'gpu.module'" in str(error)
    return False


class Catalog:
    def __init__(self):
        self.options, self.pipelines = _read_help()
        self.names = [*self.options, *UPSTREAM_PASSES]
        self._on_kernels = set(filter(_needs_kernel_module, self.options))
        self.chips = choices_in_refusal(kvq.emit, "", "?", "graph")
        layer = kvq.Config("bf16", "aos", 64, 1, 1, 16)
        decoders = choices_in_refusal(
            lambda: kvq.emit(layer, "sm_90", "tile", pipeline_options="key=?")
        )
        self.pipeline_for = {
            chip: name
            for name in self.pipelines
            if name.startswith("kvq-to-") and "chip" in self.options[name]
            for chip in choices_in_refusal(kvq.run_pipeline, "", name)
        }
        self.words = {
            "key": decoders,
            "value": decoders,
            "only": ["store", "paged_attention", "load"],
            "layout": ["aos", "soa"],
            "vectors": ["amx", "avx512", "avx2", "neon", "none"],
            "formats": ["fp8", "fp8,bf16", "turboquant_4bit_nc,kvq_4bit"],
            "preset": choices_in_refusal(kvq.run_pipeline, "", "kvq-quantize-cache{layout=aos}"),
        }

    def _value(self, rng, option, kind, chip):
        if not kind:
            return rng.choice(["true", "false"])
        if kind != "string":
            return rng.choice(NUMBERS)
        if option == "pipeline-options":
            return f"{{{self.pipeline_options(rng, chip)}}}"
        if rng.random() < 0.03:
            return "unknown"
        return chip if option == "chip" else rng.choice(self.words[option])

    def random_options(self, rng, name, chip):
        rate = rng.choice([0, 0, 0.1, 0.3])
        return {
            option: self._value(rng, option, kind, chip)
            for option, kind in self.options.get(name, {}).items()
            if rng.random() < (0.97 if option in REQUIRED_OPTIONS else rate)
        }

    def pipeline_options(self, rng, chip):
        """For kvq-compile. The cpu takes none of a GPU's."""
        options = self.random_options(rng, "kvq-to-rocdl", chip)
        return "" if chip == "cpu" and rng.random() < 0.9 else _join(options)

    def random_chip(self, rng, text):
        """Mostly the one that the IR is for already."""
        named = [chip for chip in self.chips if f'"{chip}"' in text]
        return rng.choice(named if named and rng.random() < 0.85 else self.chips)

    def random_invocation(self, rng, name, chip):
        """A GPU pipeline mostly gets one of its chips, as it refuses others at once."""
        if name in self.pipeline_for.values() and rng.random() < 0.95:
            chip = chip if chip in self.pipeline_for else rng.choice(list(self.pipeline_for))
            name = self.pipeline_for[chip]
        return self.invocation(name, self.random_options(rng, name, chip))

    def invocation(self, name, options):
        """A pass with those of the options that it has, as a pipeline on builtin.module."""
        own = {key: value for key, value in options.items() if key in self.options.get(name, {})}
        text = f"{name}{{{_join(own)}}}" if own else name
        return f"gpu.module({text})" if name in self._on_kernels else text
