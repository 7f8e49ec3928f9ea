"""Compiles configurations for a chip, and judges what their kernels do."""

import numpy as np

from kvq import Bundle, reference
from kvq.compiler import Config, cached_bundle
from kvq.workload import random_batch
from kvq_testing import aligned_copy, assert_succeeded, kvq_run, load_file

FORMATS = [
    (preset, layout)
    for preset in ("turboquant_4bit_nc", "ultraquant_4bit")
    for layout in ("aos", "soa")
]
# One configuration of each format, for the tests that vary only the data.
STANDARD_CONFIGS = [Config(preset, layout, 128, 12, 2, 16) for preset, layout in FORMATS]
INT32_MAX = 2**31 - 1


class Target:
    """A chip, real or emulated. `bundles` is a folder that every test process shares."""

    def __init__(self, chip, hardware, bundles):
        self.chip = chip
        self.on_gpu = hardware and chip != "cpu"
        self.emulated = not hardware and chip != "cpu"
        self._bundles = bundles
        self._loaded = {}

    def compile(self, config):
        return cached_bundle(config, self.chip, self._bundles)

    def load(self, config):
        if config not in self._loaded:
            self._loaded[config] = Bundle(self.compile(config), emulate=self.emulated)
        return self._loaded[config]

    def store(self, config, batch):
        return self.load(config)["store"].run(batch)["cache"]

    def attend(self, config, batch):
        return self.load(config)["attention"].run(batch)["output"]

    def try_file(self, config, entry, source, result, *options):
        flags = ["--emulate"] * self.emulated
        return kvq_run(self.compile(config), entry, source, result, *flags, *options)

    def run_file(self, config, entry, source, folder, *options):
        """The tensors that kvq-run writes."""
        result = folder / "result.safetensors"
        assert_succeeded(self.try_file(config, entry, source, result, *options))
        return load_file(result)[0]


def fill_cache(config, batch):
    """Stores the tokens with the reference, so that attention is judged on its own."""
    inputs = (batch[name] for name in ("key", "value", "slot_mapping", "cache"))
    reference.store(config.format, *inputs)
    return batch


def filled_batch(config, lengths, seed=0, query_lengths=None):
    return fill_cache(config, random_batch(config, lengths, seed, query_lengths))


def assert_stored(config, batch, before, after):
    inputs = (batch[name] for name in ("key", "value", "slot_mapping"))
    assert reference.store_mismatches(config.format, *inputs, before=before, after=after) == []


def check_store(target, config, batch):
    before = aligned_copy(batch["cache"])
    assert_stored(config, batch, before, target.store(config, batch))


def expected_attention(config, batch):
    inputs = (batch[name] for name in ("query", "cache", "block_table", "seq_lens"))
    return reference.attention(
        config.format,
        *inputs,
        query_start_loc=batch["query_start_loc"] if config.takes_query_starts else None,
        sinks=batch["sinks"] if config.sinks else None,
        window=config.window,
        soft_cap=config.soft_cap,
        **{name: batch[name] for name in ("chunk_key", "chunk_value") if config.raw_chunk},
    )


def assert_within(output, expected, bound):
    """Holds each row to the bound, or a short sequence's large output would hide the rest."""
    assert output.shape == expected.shape
    errors = list(map(reference.relative_error, output, expected))
    assert max(errors) <= bound, f"errors by row: {[f'{error:.1e}' for error in errors]}"


def check_attention(target, config, batch, largest_logit=0):
    output = target.attend(config, batch)
    assert output.dtype == batch["query"].dtype
    bound = reference.attention_bound(largest_logit)
    assert_within(output, expected_attention(config, batch), bound)
    return output


def assert_same_bits(actual, expected):
    actual, expected = (np.ascontiguousarray(array).view(np.uint8) for array in (actual, expected))
    np.testing.assert_array_equal(actual, expected)
