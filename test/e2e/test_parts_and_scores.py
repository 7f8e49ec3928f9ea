"""Keys in parts, values of their own size, scales as operands, and score regions."""

from dataclasses import replace

import numpy as np
import pytest

import kvq
from e2e.harness import assert_within, check_attention, check_load, check_store, filled_batch
from kvq import reference
from kvq.config import Config
from kvq.formats import MXFP4, QJL, Codebook, Float, Hadamard, Part, Parts, Uniform
from kvq.workload import random_batch

TURBO = Config("turboquant_4bit_nc", "soa", 64, 8, 2, 16)
FP8 = replace(TURBO, preset="fp8", layout="aos")
HALVES = Parts([Part(128, Codebook(4), Hadamard()), Part(64, Codebook(4), Hadamard(1))])
MIXED = Parts([Part(64, MXFP4(), Hadamard()), Part(48, QJL(3)), Part(16, Float("bf16"))])
FORMATS = {
    "192 as 128 + 64": replace(TURBO, head_dim=192, value_dim=128, key=HALVES),
    "192 whole": replace(TURBO, layout="aos", head_dim=192, value_dim=128),
    "longer values": replace(TURBO, preset="ultraquant_4bit", value_dim=160),
    "three kinds": replace(FP8, head_dim=128, key=MIXED, value=Uniform(3), key_scale="per_channel"),
    "fp8 per tensor": replace(FP8, key_scale="per_tensor", value_scale="per_tensor"),
    "fp8 per head": replace(FP8, key_scale="per_head", value_scale="per_head"),
    "rotated scales": replace(TURBO, value_rotation=Hadamard(), value_scale="per_channel"),
}
VARIANTS = {
    "alibi": {"alibi": True},
    "alibi, a cap and a window": {"alibi": True, "soft_cap": 3, "window": 21, "sinks": True},
    "tree": {"tree_mask": True},
    "spans": {"spans": True},
    "spans in a window": {"spans": True, "window": 5, "alibi": True},
    "lookahead": {"lookahead": 3, "window": 4},
}
LENGTHS = [150, 1, 47, 70]
pytestmark = pytest.mark.filterwarnings("ignore:.*spills:kvq.CompileWarning")


@pytest.mark.parametrize("name", FORMATS)
def test_store_then_decode(target, name):
    config = FORMATS[name]
    batch = random_batch(config, LENGTHS)
    check_store(target, config, batch)
    check_attention(target, config, filled_batch(config, LENGTHS))


@pytest.mark.parametrize("name", ["192 as 128 + 64", "three kinds", "fp8 per head"])
def test_prefill_on_a_raw_chunk(target, name):
    config = replace(FORMATS[name], max_query_len=40, raw_chunk=True)
    check_attention(target, config, filled_batch(config, LENGTHS, query_lengths=[40, 1, 3, 19]))


@pytest.mark.parametrize("name", FORMATS)
def test_load(target, name):
    check_load(target, FORMATS[name], filled_batch(FORMATS[name], [21]))


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(
    ("sizes", "queries"),
    [
        ({"max_query_len": 9}, [9, 1, 4, 7]),
        ({"max_query_len": 60, "preset": "ultraquant_4bit"}, [60, 1, 2, 33]),
        ({"max_query_len": 60, "preset": "fp8", "raw_chunk": True}, [60, 1, 47, 5]),
    ],
    ids=["verify", "prefill", "raw chunk"],
)
def test_variants(target, name, sizes, queries):
    config = replace(TURBO, **sizes, **VARIANTS[name])
    check_attention(target, config, filled_batch(config, LENGTHS, query_lengths=queries))


def test_alibi_in_a_long_decode(target):
    config = replace(TURBO, alibi=True)
    check_attention(target, config, filled_batch(config, [3000, 0, 1]))


@pytest.mark.parametrize("preset", ["turboquant_4bit_nc", "ultraquant_4bit", "bf16"])
def test_a_nan_reaches_only_the_rows_whose_tree_shows_it(target, preset):
    config = replace(TURBO, preset=preset, max_query_len=4, tree_mask=True)
    batch = random_batch(config, [20], query_lengths=[4])
    batch["tree_mask"][:] = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]]
    batch["key"][17] = batch["value"][17] = np.nan
    batch["cache"] = target.store(config, batch)
    output = target.attend(config, batch)
    assert np.isnan(output[[1, 3]].astype(float)).all()
    with np.errstate(invalid="ignore"):
        assert_within(output[[0, 2]], reference.attention_of(config, batch)[[0, 2]])


def test_a_mask_that_is_too_small_gives_nan_and_reads_nothing_outside(target):
    config = replace(TURBO, max_query_len=4, tree_mask=True)
    batch = filled_batch(config, [20], query_lengths=[4])
    expected = reference.attention_of(config, batch)
    batch["tree_mask"] = np.ascontiguousarray(batch["tree_mask"][:, :2])
    output = target.attend(config, batch)
    assert_within(output[:2], expected[:2])
    assert np.isnan(output[2:].astype(float)).all()


@pytest.mark.usefixtures("compiler")
def test_keys_in_parts_do_no_work_on_padding():
    def products(name):
        assembly = kvq.emit(FORMATS[name], "gfx942", "asm", pipeline_options="step-tokens=16")
        return assembly.count("v_mfma")

    # Each product takes 16 channels.
    assert products("192 as 128 + 64") == (192 + 128) // 16
    assert products("192 whole") == (256 + 128) // 16
