"""MLA: a key that starts with its value."""

from dataclasses import replace

import numpy as np
import pytest

from e2e.chips import with_options
from e2e.harness import (
    assert_no_spills_and_matrix_cores,
    assert_within,
    check_attention,
    check_load,
    check_store,
    filled_batch,
)
from kvq import reference
from kvq.config import Config
from kvq.formats import NVFP4, Codebook, Float, Hadamard, Orthogonal, ScaledFP8, Uniform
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
