"""product-bits=8 on gfx950, where UltraQuant's values reach the scaled MFMA as they are stored."""

from dataclasses import replace

import numpy as np
import pytest

import kvq
from e2e.harness import assert_within, expected_attention, fill_cache, filled_batch
from kvq import reference
from kvq.config import Config
from kvq.workload import random_batch

DECODE = Config("ultraquant_4bit", "soa", 128, 8, 2, 16)
LAYERS = [
    DECODE,
    replace(DECODE, layout="aos", head_dim=64, q_heads=32, window=200, soft_cap=30),
    replace(DECODE, layout="aos", max_query_len=3),
]
LENGTHS = [700, 3, 128, 129]
pytestmark = pytest.mark.usefixtures("compiler")


@pytest.fixture
def attend(tmp_path):
    def run(layer, batch):
        folder = kvq.compile(layer, "gfx950", cache=tmp_path, pipeline_options="product-bits=8")
        bundle = kvq.Bundle(folder, emulate=True)
        output = bundle["attention"].run(batch)["output"]
        executed = bundle.take_emulator_stats()["instructions"]
        assert "ds_read_b64_tr_b4" in executed
        assert "v_cvt_scalef32_pk_f16_fp4" not in executed
        return output

    return run


def make_batch(layer):
    return random_batch(layer, LENGTHS, query_lengths=[layer.max_query_len or 1] * len(LENGTHS))


@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.parametrize("spread", [0.25, 8])
def test_the_error_is_within_its_bound(attend, layer, spread):
    batch = make_batch(layer)
    batch["query"] *= batch["query"].dtype.type(spread)
    # Each group of channels gets a scale of its own, which the weights must take.
    groups = (*batch["value"].shape[:2], layer.head_dim // 32)
    sizes = np.exp2(np.random.default_rng(0).integers(-3, 4, groups)).repeat(32, -1)
    batch["value"] *= sizes.astype(batch["value"].dtype)
    fill_cache(layer, batch)
    expected = expected_attention(layer, batch)
    assert_within(attend(layer, batch), expected, reference.fp4_value_bound())


def test_equal_values_come_out_as_they_are(attend):
    """However the weights are rounded, they still sum to one."""
    batch = make_batch(DECODE)
    batch["value"][:] = batch["value"][0]
    fill_cache(DECODE, batch)
    assert_within(attend(DECODE, batch), expected_attention(DECODE, batch))


def test_many_small_weights_count_beside_a_large_one(attend):
    """Each of these is about 2⁻¹⁹ of the first token's, which is beyond E4M3's range."""
    batch = random_batch(DECODE, [4096])
    batch["query"][:], batch["key"][:], batch["value"][:] = 1, 0, 1
    batch["key"][0], batch["value"][0] = 19 * np.log(2) / np.sqrt(128), 0
    fill_cache(DECODE, batch)
    expected = expected_attention(DECODE, batch)
    assert 0 < expected.min() < 4096 * 2**-17
    assert_within(attend(DECODE, batch), expected, reference.fp4_value_bound())


def test_a_token_that_is_not_finite_reaches_only_those_who_see_it(attend):
    layer = replace(DECODE, max_query_len=3)
    batch = filled_batch(layer, [200], query_lengths=[3])
    batch["value"][-1, 0, 5] = np.nan
    fill_cache(layer, batch)
    is_nan = np.isnan(attend(layer, batch).astype(np.float32)).any(axis=-1)
    assert np.argwhere(is_nan).tolist() == [[2, head] for head in range(4)]
