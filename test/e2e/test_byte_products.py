"""product-bits=8, with which a prefill's scores are products of 8-bit integers."""

from dataclasses import replace

import numpy as np
import pytest

import kvq
from e2e.batch_edits import scale
from e2e.harness import assert_within, expected_attention, fill_cache, filled_batch
from kvq import reference
from kvq.config import Config
from kvq.workload import random_batch

OPTION = "product-bits=8"
PREFILL = Config("turboquant_4bit_nc", "soa", 128, 8, 2, 16, max_query_len=70)
BYTE_CONFIGS = [
    PREFILL,
    replace(PREFILL, layout="aos", head_dim=256, raw_chunk=True, window=200),
    replace(PREFILL, preset="turboquant_3bit_nc", layout="aos", head_dim=96, soft_cap=30),
    replace(PREFILL, preset="kvq_4bit"),
]
LENGTHS, QUERIES = [400, 9, 175], [70, 1, 30]


@pytest.fixture
def attend(target, config):
    if target.chip != "sm_90":
        pytest.skip("only sm_90 has such products")
    return lambda batch: target.attend(target.program(config, OPTION), batch)


@pytest.mark.configs(BYTE_CONFIGS)
@pytest.mark.parametrize("spread", [0.25, 1, 8])
def test_the_error_is_within_its_bound(attend, config, spread):
    batch = random_batch(config, LENGTHS, query_lengths=QUERIES)
    scale(batch["query"], spread)
    # The bound is of the rows as they are multiplied, whose norms random ones would inflate.
    for name, neutral in (("key_scale", 1), ("key_mean", 0)):
        if name in batch:
            scale(batch[name], 0.01, offset=neutral)
    fill_cache(config, batch)
    bound = reference.byte_product_bound(spread)
    assert_within(attend(batch), expected_attention(config, batch), bound)


@pytest.mark.configs([PREFILL])
@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_a_query_that_is_not_finite_makes_its_own_head_nan(attend, config, number):
    batch = filled_batch(config, LENGTHS, query_lengths=QUERIES)
    batch["query"][5, 3, 7] = number
    is_nan = np.isnan(attend(batch).astype(np.float32)).any(axis=-1)
    assert np.argwhere(is_nan).tolist() == [[5, 3]]


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("layer", "gpu", "need"),
    [
        (PREFILL, "gfx942", "sm_90 or gfx950"),
        (PREFILL, "gfx950", "MXFP4 values"),
        (replace(PREFILL, preset="ultraquant_4bit", q_heads=64), "gfx950", "a decode of up to 16"),
        (Config("ultraquant_4bit", "soa", 512, 8, 2, 16), "gfx950", "the registers"),
        (replace(PREFILL, preset="ultraquant_4bit"), "sm_90", "keys of a fixed codebook"),
        (replace(PREFILL, head_dim=64), "sm_90", "keys of more than 64 channels"),
        (replace(PREFILL, max_query_len=None), "sm_90", "a prefill with producers"),
    ],
)
def test_a_layer_that_keeps_16_bits_is_named(layer, gpu, need):
    with pytest.warns(kvq.CompileWarning, match=f"keep 16 bits, as {OPTION} needs {need}"):
        kvq.emit(layer, gpu, "lowering", pipeline_options=OPTION)
