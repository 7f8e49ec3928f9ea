"""A NaN or an infinity reaches the rows that see it, and no others."""

import numpy as np
import pytest

from e2e.harness import STANDARD_CONFIGS, assert_same_bits, check_attention, check_store
from kvq.config import Config
from kvq.formats import MXFP4, Float
from kvq.workload import chunk_tokens, random_batch

FLOAT_CONFIGS = [Config(preset, "aos", 64, 4, 2, 16) for preset in ("fp8", "fp8_fnuz", "f16")]
every_encoding = pytest.mark.configs(
    [*STANDARD_CONFIGS, *FLOAT_CONFIGS, Config("ultraquant_4bit", "aos", 32, 4, 2, 16)],
    on_every_chip=True,
)
RAW_CONFIGS = [
    Config("ultraquant_4bit", "aos", 64, 4, 2, 16, max_query_len=150, raw_chunk=True),
    Config("fp8", "aos", 64, 4, 2, 16, "f16", max_query_len=16, raw_chunk=True),
]
STORED_CONFIGS = [
    Config(preset, "aos", 64, 4, 2, 16, max_query_len=16, window=20)
    for preset in ("bf16", "fp8", "fp8_fnuz", "turboquant_4bit_nc", "ultraquant_4bit")
]


def nan_heads(output):
    return np.isnan(output.astype(np.float32)).any(axis=-1)


@every_encoding
@pytest.mark.parametrize("tensor", ["key", "value"])
def test_a_stored_nan_makes_its_heads_nan(target, config, tensor):
    batch = random_batch(config, [21, 40, 19])
    target.store(config, batch)
    clean = check_attention(target, config, batch)
    batch[tensor][30, 1, 3] = np.nan
    check_store(target, config, batch)
    output = target.attend(config, batch)
    expected = np.zeros(output.shape[:2], bool)
    expected[1, config.q_heads // 2 :] = True
    np.testing.assert_array_equal(nan_heads(output), expected)
    assert_same_bits(output[~expected], clean[~expected])


@pytest.mark.configs(
    [
        Config("turboquant_k8v4", "aos", 80, 4, 2, 16),
        Config("turboquant_k8v4", "aos", 96, 4, 2, 16, max_query_len=4),
        Config("turboquant_4bit_nc", "aos", 48, 4, 2, 16, value=Float("f8E4M3FN"), max_query_len=4),
    ]
)
def test_a_neighbours_bytes_never_fill_a_heads_padding(target, config):
    """These rows are not aligned, and the bytes before each sequence's first are FP8's NaN."""
    batch = random_batch(config, [21, 40, 19], query_lengths=[config.max_query_len or 1] * 3)
    batch["cache"][...] = 0xFF
    check_store(target, config, batch)
    check_attention(target, config, batch)


def test_a_nan_query_makes_its_own_head_nan(target, config):
    batch = random_batch(config, [21, 40])
    target.store(config, batch)
    batch["query"][1, 2, 40] = np.nan
    assert np.argwhere(nan_heads(target.attend(config, batch))).tolist() == [[1, 2]]


@pytest.mark.configs([STANDARD_CONFIGS[2], STANDARD_CONFIGS[8]], on_every_chip=True)
@pytest.mark.parametrize("huge", [np.inf, 1e38])
@pytest.mark.parametrize("tensor", ["key", "value"])
def test_a_row_too_large_for_its_scale_is_nan(target, config, tensor, huge):
    batch = random_batch(config, [40])
    batch["query"][...] = 0
    batch["value"][...] = 0.75
    batch[tensor][7, :, 3] = huge
    check_store(target, config, batch)
    assert nan_heads(target.attend(config, batch)).all()


def check_only_rows_that_see(target, config, spoil, token, seen_by):
    """One sequence of 30 cached tokens and 16 query tokens."""
    batch = random_batch(config, [46], 0, [16])
    target.store(config, batch)
    clean = check_attention(target, config, batch)
    spoil(batch, token)
    if config.raw_chunk:
        for name in ("key", "value"):
            batch[f"chunk_{name}"][...] = batch[name][chunk_tokens([46], [16])]
    target.store(config, batch)
    output = target.attend(config, batch)
    sees = np.isin(np.arange(16), seen_by)
    is_finite = np.isfinite(output.astype(np.float32)).all(axis=-1)
    assert not is_finite[sees].any()
    assert_same_bits(output[~sees], clean[~sees])


def spoiling(tensor, poison):
    def spoil(batch, token):
        batch[tensor][token, :, 3] = poison

    return spoil


@pytest.mark.configs(RAW_CONFIGS, on_every_chip=True)
@pytest.mark.parametrize(
    ("tensor", "poison"), [("value", np.inf), ("value", np.nan), ("key", np.nan)]
)
def test_a_later_raw_token_does_not_reach_earlier_rows(target, config, tensor, poison):
    check_only_rows_that_see(target, config, spoiling(tensor, poison), 39, range(9, 16))


@pytest.mark.configs(STORED_CONFIGS)
@pytest.mark.parametrize("tensor", ["key", "value"])
@pytest.mark.parametrize(
    ("token", "seen_by"), [(39, range(9, 16)), (15, range(5))], ids=["later", "leaves-window"]
)
def test_a_stored_nan_reaches_only_rows_that_see_it(target, config, tensor, token, seen_by):
    check_only_rows_that_see(target, config, spoiling(tensor, np.nan), token, seen_by)


@pytest.mark.configs(
    [Config(None, "aos", 64, 2, 1, 16, sinks=True, key=MXFP4(), value=Float("f16"))],
    on_every_chip=True,
)
def test_a_nan_sink_makes_its_head_nan(target, config):
    batch = random_batch(config, [20])
    target.store(config, batch)
    batch["sinks"][1] = np.nan
    assert nan_heads(target.attend(config, batch)).tolist() == [[False, True]]
