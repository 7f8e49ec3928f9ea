"""Runs what the GPU pipeline makes of each option, and of programs that the flags cannot state."""

import numpy as np
import pytest

from harness import assert_stored, assert_within, expected_attention, filled_batch
from kvq import Bundle, reference
from kvq.compiler import Config, compile_bundle
from kvq.reference.rotations import hadamard_matrix
from kvq.workload import random_batch
from kvq_testing import aligned_copy

TURBO = Config("turboquant_4bit_nc", "aos", 128, 6, 2, 16)
ULTRA = Config("ultraquant_4bit", "soa", 128, 6, 2, 16)
LENGTHS = [150, 0, 1, 37]
# A chip of None stands for each of them.
OPTIONS = [
    (None, TURBO, "key=byte_permute value=pair_lut"),
    (None, TURBO, "key=pair_lut value=byte_permute"),
    (None, TURBO, "pair-lut=false"),
    (None, ULTRA, "pair-lut=false scaled-mfma=false"),
    (None, ULTRA, "key=byte_permute value=pair_lut"),
    (None, ULTRA, "key=pair_lut value=byte_permute"),
    (None, ULTRA, "group-queries=false"),
    (None, ULTRA, "prefetch=false"),
    (None, TURBO, "step-tokens=32 waves=1 workgroups=1"),
    (None, ULTRA, "step-tokens=128 waves=3 workgroups=3"),
    ("gfx942", TURBO, "step-tokens=16"),
    ("gfx950", TURBO, "wide-mfma=false"),
    ("gfx950", ULTRA, "wide-mfma=false"),
    ("gfx950", ULTRA, "key=scaled_mfma value=hardware_conversion query-terms=4"),
]

TYPES = """
    !cache = !kvq.cache<#kvq.format<{format}, layout = soa>,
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


def pytest_generate_tests(metafunc):
    gpus = [chip for chip in metafunc.config.option.chip if chip != "cpu"]
    if "options" in metafunc.fixturenames:
        cases = [(gpu, *rest) for gpu in gpus for chip, *rest in OPTIONS if chip in (None, gpu)]
        metafunc.parametrize(("gpu", "layer", "options"), cases, ids=str)
    else:
        metafunc.parametrize("gpu", gpus)


def load(target, arguments, folder):
    compile_bundle(arguments, target.chip, folder)
    return Bundle(folder, emulate=target.emulated)


def run_step(target, batch, folder, body=STEP, **types):
    defaults = {
        "format": 'preset = "ultraquant_4bit"',
        "tokens": "?",
        "sequences": "?",
        "width": "?",
    }
    program = folder / "program.mlir"
    program.write_text(TYPES.format(**defaults | types) + body)
    return load(target, [str(program)], folder)["main"].run(batch)


def assert_attended(config, batch, output):
    assert_within(output, expected_attention(config, batch), reference.attention_bound())


def test_options_keep_the_result(target_for, gpu, layer, options, tmp_path):
    bundle = load(target_for(gpu), [*layer.flags(), "--pipeline-options", options], tmp_path)
    batch = filled_batch(layer, LENGTHS)
    assert_attended(layer, batch, bundle["attention"].run(batch)["output"])


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_one_entry_stores_and_then_attends(target_for, gpu, static, tmp_path):
    batch = random_batch(ULTRA, LENGTHS)
    before = aligned_copy(batch["cache"])
    rows, width = batch["block_table"].shape
    extents = {"tokens": sum(LENGTHS), "sequences": rows, "width": width} if static else {}
    results = run_step(target_for(gpu), batch, tmp_path, **extents)
    assert_stored(ULTRA, batch, before, results["cache"])
    assert_attended(ULTRA, batch, results["output"])


def test_log_sum_exp(target_for, gpu, tmp_path):
    batch = random_batch(ULTRA, LENGTHS)
    lse = run_step(target_for(gpu), batch, tmp_path)["lse"]
    keys, _ = reference.load(ULTRA.format, ULTRA.head_dim, batch["cache"], batch["slot_mapping"])
    keys = np.split(np.repeat(keys, ULTRA.q_heads // ULTRA.kv_heads, axis=1), np.cumsum(LENGTHS))
    for row, query in enumerate(batch["query"].astype(np.float64)):
        logits = np.einsum("hd,thd->th", query, keys[row]) / np.sqrt(ULTRA.head_dim)
        # An error in the logarithm is a relative error in a merged output.
        expected = np.logaddexp.reduce(logits, axis=0)
        np.testing.assert_allclose(lse[row], expected, rtol=0, atol=reference.attention_bound())


def test_a_format_with_no_rotation(target_for, gpu, tmp_path):
    batch = random_batch(ULTRA, LENGTHS)
    body = STEP.replace("rotate_key", "").replace("rotate_query", "")
    plain = "key = #kvq.mxfp4, value = #kvq.mxfp4"
    output = run_step(target_for(gpu), batch, tmp_path, body, format=plain)["output"]

    # UltraQuant encodes its values with no rotation, so they can judge both sides.
    codec = reference.CacheCodec(ULTRA.format, ULTRA.head_dim)
    stored = codec.read(batch["cache"], batch["slot_mapping"])
    for side, rows in (("k", batch["key"]), ("v", batch["value"])):
        expected = codec.encode(rows, rows)
        for field in ("codes", "scales"):
            np.testing.assert_array_equal(stored[f"{side}_{field}"], expected[f"v_{field}"])
    # The reference unrotates the keys; doing the same to the query keeps the logits.
    query = batch["query"].astype(np.float64) @ hadamard_matrix(ULTRA.head_dim)
    assert_attended(ULTRA, batch | {"query": query}, output)
