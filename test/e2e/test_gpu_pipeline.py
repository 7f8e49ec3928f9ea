"""Runs what the GPU pipeline makes of each option, and of programs that the flags cannot state."""

from dataclasses import replace

import numpy as np
import pytest

from e2e.chips import chosen_chips, with_options
from e2e.harness import (
    assert_stored,
    assert_within,
    expected_attention,
    filled_batch,
)
from kvq import reference
from kvq.config import Config
from kvq.formats import Codebook, Uniform
from kvq.workload import random_batch
from kvq_testing import aligned_copy

TURBO = Config("turboquant_4bit_nc", "aos", 128, 6, 2, 16)
ULTRA = Config("ultraquant_4bit", "soa", 128, 6, 2, 16)
NARROW = Config(None, "aos", 64, 6, 2, 16, key=Codebook(2), value=Uniform(3))
WIDE = Config("turboquant_4bit_nc", "soa", 128, 24, 1, 16)
LENGTHS = [150, 0, 1, 37]
# A chip of None stands for any GPU. Unless chips are named, the GPUs take those rows in turn.
OPTIONS = [
    (None, TURBO, "key=byte_permute value=pair_lut"),
    (None, TURBO, "key=pair_lut value=byte_permute"),
    (None, TURBO, "pair-lut=false"),
    (None, ULTRA, "pair-lut=false scaled-mfma=false"),
    (None, ULTRA, "key=byte_permute value=pair_lut"),
    (None, ULTRA, "key=pair_lut value=byte_permute"),
    ("gfx942", ULTRA, "value=fp4_shift"),
    ("gfx950", ULTRA, "value=fp4_shift"),
    ("sm_90", ULTRA, "value=pair_lut"),
    (None, ULTRA, "group-queries=false"),
    (None, ULTRA, "prefetch=false"),
    (None, TURBO, "step-tokens=32 waves=1 workgroups=1"),
    ("gfx942", ULTRA, "step-tokens=128 waves=3 workgroups=3"),
    ("gfx950", ULTRA, "step-tokens=128 waves=3 workgroups=3"),
    ("sm_90", ULTRA, "step-tokens=64 waves=3 workgroups=3"),
    (None, NARROW, "key=byte_permute value=byte_permute"),
    (None, NARROW, "value=pair_lut"),
    ("sm_90", TURBO, "warm=false"),
    ("sm_90", WIDE, "wave-queries=24 step-tokens=32"),
    ("gfx950", WIDE, "wave-queries=16"),
    ("gfx942", TURBO, "step-tokens=16"),
    ("gfx950", TURBO, "wide-mfma=false"),
    ("gfx950", ULTRA, "wide-mfma=false"),
    ("gfx950", ULTRA, "key=scaled_mfma value=hardware_conversion query-terms=4"),
]

TYPES = """
    !cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = soa>,
                        block_size = 16, kv_heads = 2, head_dim = 128>
    !kv = tensor<{tokens}x2x128xbf16>
    !slots = tensor<{tokens}xi64>
    !q = tensor<{sequences}x6x128xbf16>
    !table = tensor<{sequences}x{width}xi32>
    !lens = tensor<{sequences}xi32>
    !lse = tensor<{sequences}x6xf32>"""
STEP = """
    func.func @main(%k: !kv, %v: !kv, %slots: !slots, %cache: !cache, %q: !q, %table: !table,
                    %lens: !lens) -> (!cache, !q, !lse) {
      %new = kvq.store %k, %v into %cache[%slots] rotate_key : (!kv, !kv, !cache, !slots) -> !cache
      %out, %lse = kvq.paged_attention %q, %new[%table, %lens] rotate_query
          : (!q, !cache, !table, !lens) -> (!q, !lse)
      return %new, %out, %lse : !cache, !q, !lse
    }"""
PREFILL = """
    func.func @main(%cache: !cache, %q: !q, %table: !table, %lens: !lens, %starts: !lens)
        -> (!q, !lse) {
      %out, %lse = kvq.paged_attention %q, %cache[%table, %lens] query_start_loc(%starts)
          max_query_len(64) rotate_query : (!q, !cache, !table, !lens, !lens) -> (!q, !lse)
      return %out, %lse : !q, !lse
    }"""


def pytest_generate_tests(metafunc):
    if "options" not in metafunc.fixturenames:
        return
    gpus = [chip for chip in chosen_chips(metafunc.config) if chip != "cpu"]
    cases = []
    for index, (chip, *rest) in enumerate(OPTIONS):
        suitable = [gpu for gpu in gpus if chip in (None, gpu)]
        if suitable and not metafunc.config.option.chip:
            suitable = [suitable[index % len(suitable)]]
        cases += [(gpu, *rest) for gpu in suitable]
    metafunc.parametrize(("gpu", "layer", "options"), cases, ids=str)


def run_program(target, body, batch, tokens="?", sequences="?", width="?"):
    types = TYPES.format(tokens=tokens, sequences=sequences, width=width)
    return target.load(target.program(types + body))["main"].run(batch)


def assert_attended(config, batch, output):
    assert_within(output, expected_attention(config, batch), reference.attention_bound())


def assert_log_sum_exp(batch, lse):
    paged = (batch[name] for name in ("cache", "block_table", "seq_lens"))
    starts = batch.get("query_start_loc")
    rows = reference.seen_tokens(ULTRA.format, ULTRA.head_dim, *paged, query_start_loc=starts)
    for query, (_, key, value), actual in zip(batch["query"], rows, lse, strict=True):
        # An error in the logarithm is a relative error in a merged output.
        _, expected = reference.weigh(reference.logits(query, key), value)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=reference.attention_bound())


def test_options_keep_the_result(target_for, gpu, layer, options):
    batch = filled_batch(layer, LENGTHS)
    assert_attended(layer, batch, target_for(gpu).attend(with_options(layer, options), batch))


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_one_entry_stores_and_then_attends(target, static):
    batch = random_batch(ULTRA, LENGTHS)
    before = aligned_copy(batch["cache"])
    extents = (sum(LENGTHS), *batch["block_table"].shape) if static else ()
    results = run_program(target, STEP, batch, *extents)
    assert_stored(ULTRA, batch, before, results["cache"])
    assert_attended(ULTRA, batch, results["output"])
    assert_log_sum_exp(batch, results["lse"])


@pytest.mark.configs([replace(ULTRA, max_query_len=64)])
def test_log_sum_exp_of_a_prefill(target, config):
    queries = [40, 20, 1, 3]
    batch = filled_batch(config, LENGTHS, 0, queries)
    results = run_program(target, PREFILL, batch)
    assert_attended(config, batch, results["output"])
    assert_log_sum_exp(batch, results["lse"])


def test_an_entry_may_have_hundreds_of_tensors(target):
    caches = [f"cache{index}" for index in range(200)]
    unused = ", ".join(f'%{name}: !cache {{kvq.name = "{name}"}}' for name in caches)
    batch = random_batch(ULTRA, LENGTHS)
    body = STEP.replace("@main(", f"@main({unused}, ")
    results = run_program(target, body, batch | dict.fromkeys(caches, aligned_copy(batch["cache"])))
    assert_attended(ULTRA, batch, results["output"])
