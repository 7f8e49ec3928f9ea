"""MLA: a key that starts with its value."""

from dataclasses import replace

import numpy as np
import pytest

from e2e.harness import (
    assert_within,
    check_attention,
    check_load,
    check_store,
    filled_batch,
)
from kvq import reference
from kvq.config import Config
from kvq.formats import Codebook, Float, Hadamard, Orthogonal, Uniform
from kvq.workload import random_batch

DEEPSEEK = Config("turboquant_4bit_nc", "soa", 576, 16, 1, 16, value_dim=512, latent=True)
SMALL = replace(DEEPSEEK, head_dim=160, value_dim=128, q_heads=8)
FORMATS = {
    "turboquant": DEEPSEEK,
    "fp8_ds_mla": replace(DEEPSEEK, preset="fp8_ds_mla", layout="aos"),
    "nvfp4_ds_mla": replace(DEEPSEEK, preset="nvfp4_ds_mla", layout="aos"),
    "mxfp4_mla": replace(DEEPSEEK, preset="mxfp4_mla", layout="aos", head_dim=512),
    "bf16": replace(SMALL, preset="bf16", layout="aos"),
    "fp8 with scales": replace(
        SMALL, preset="fp8", key_scale="per_tensor", value_scale="per_tensor"
    ),
    "ultraquant": replace(SMALL, preset="ultraquant_4bit", layout="aos", key=Float("f8E4M3FN")),
    "calibrated": replace(SMALL, preset="kvq_4bit"),
    "octave": replace(SMALL, preset="octave_k3v3"),
    "uniform": replace(SMALL, value=Uniform(4), value_rotation=Orthogonal(1), kv_heads=2),
    "corrected": replace(SMALL, value=Codebook(3, "corrected"), key_rotation=Hadamard()),
}
LENGTHS = [150, 1, 47, 70]
pytestmark = pytest.mark.filterwarnings("ignore:.*spills:kvq.CompileWarning")


@pytest.mark.parametrize("name", FORMATS)
def test_store_then_decode(target, name):
    config = FORMATS[name]
    check_store(target, config, random_batch(config, LENGTHS))
    check_attention(target, config, filled_batch(config, LENGTHS))


@pytest.mark.parametrize("name", ["nvfp4_ds_mla", "mxfp4_mla", "fp8_ds_mla", "calibrated"])
def test_load(target, name):
    check_load(target, FORMATS[name], filled_batch(FORMATS[name], [21]))


@pytest.mark.parametrize(
    ("name", "heads"),
    [("turboquant", 32), ("turboquant", 128), ("fp8_ds_mla", 64), ("mxfp4_mla", 40)],
)
def test_many_heads(target, name, heads):
    config = replace(FORMATS[name], q_heads=heads, sinks=True)
    check_attention(target, config, filled_batch(config, [200, 0, 33]))


@pytest.mark.parametrize("name", ["turboquant", "fp8_ds_mla", "bf16", "uniform", "ultraquant"])
def test_verification(target, name):
    config = replace(FORMATS[name], max_query_len=5, soft_cap=30 if name == "uniform" else None)
    check_attention(target, config, filled_batch(config, LENGTHS, query_lengths=[5, 1, 3, 2]))


@pytest.mark.parametrize("name", ["turboquant", "mxfp4_mla", "calibrated", "corrected"])
def test_continued_prefill(target, name):
    config = replace(FORMATS[name], max_query_len=24, raw_chunk=name != "corrected")
    check_attention(target, config, filled_batch(config, [90, 1, 20], query_lengths=[24, 1, 20]))


@pytest.mark.parametrize("name", ["turboquant", "fp8_ds_mla", "nvfp4_ds_mla", "bf16"])
@pytest.mark.parametrize("side", ["key", "value"])
def test_a_nan_reaches_only_the_rows_that_see_it(target, name, side):
    config = replace(FORMATS[name], max_query_len=5, soft_cap=None)
    batch = random_batch(config, [40], query_lengths=[5])
    batch[side][38, 0, 7] = np.nan
    batch["cache"] = target.store(config, batch)
    output = target.attend(config, batch)
    assert np.isnan(output[3:].astype(float)).all()
    with np.errstate(invalid="ignore"):
        assert_within(output[:3], reference.attention_of(config, batch)[:3])


@pytest.mark.parametrize("name", ["turboquant", "fp8_ds_mla", "nvfp4_ds_mla"])
def test_unused_slots_may_hold_anything(target, name):
    config = FORMATS[name]
    batch = random_batch(config, LENGTHS)
    batch["cache"][...] = 0xFF
    reference.store_of(config, batch)
    check_attention(target, config, batch)


def test_fp8_scales_need_not_be_powers_of_two(target):
    config = FORMATS["fp8_ds_mla"]
    batch = filled_batch(config, LENGTHS)
    scales = batch["cache"][..., 512:528].view(np.float32)
    scales *= np.random.default_rng(0).uniform(1, 2, scales.shape)
    check_attention(target, config, batch)
