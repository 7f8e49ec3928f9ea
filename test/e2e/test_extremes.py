"""Finite inputs at which the kernels' own arithmetic is at risk, with results known by hand."""

from dataclasses import replace

import numpy as np
import pytest

from e2e.batch_edits import scale
from e2e.harness import check_attention, check_store, decoded, expected_attention, fill_cache
from kvq import reference
from kvq.config import Config
from kvq.formats import Codebook, Float, NoRotation
from kvq.workload import random_batch

ONE_HEAD = Config("bf16", "soa", 128, 1, 1, 16)
ODD_CODEBOOKS = [
    Codebook(2, "corrected", [-1, -0.5, 0, 0.5]),
    Codebook(2, "folded", [-1, -0.5, 0, 0.5]),
    Codebook(2, "corrected", [-0.9, -3e-7, 1e-7, 0.5]),
    Codebook(2, "plain", [-3e-7, -1e-7, 1e-7, 3e-7]),
]


def on_every_chip(*configs):
    return pytest.mark.configs(configs, on_every_chip=True)


def blank_batch(config, length):
    batch = random_batch(config, [length])
    for name in ("query", "key", "value"):
        batch[name][...] = 0
    return batch


@on_every_chip(*(replace(ONE_HEAD, value=codebook) for codebook in ODD_CODEBOOKS[:2]))
@pytest.mark.parametrize("size", [1, 2**-12])
def test_a_row_of_zero_centroids_does_not_erase_the_others(target, config, size):
    batch = blank_batch(config, 2)
    batch["value"][0] = 4
    batch["value"][1, 0, 0] = size
    check_store(target, config, batch)
    assert float(target.attend(config, batch)[0, 0, 0]) == pytest.approx(size / 2, rel=6e-3)


@pytest.mark.configs([replace(ONE_HEAD, key=book, value=book) for book in ODD_CODEBOOKS])
def test_odd_codebooks_on_random_rows(target, config):
    batch = random_batch(config, [150, 37])
    check_store(target, config, batch)
    check_attention(target, config, batch)


@pytest.mark.configs(
    [replace(ONE_HEAD, scale=1.0, soft_cap=cap) for cap in (1e-38, 300.0, 1e7, 3e38)],
)
def test_soft_caps_of_any_size(target, config):
    batch = blank_batch(config, 2)
    batch["query"][..., 0] = 1
    batch["key"][1, 0, 0] = 4
    batch["value"][1] = 1
    output = target.attend(config, fill_cache(config, batch))
    expected = 1 / (1 + np.exp(-config.soft_cap * np.tanh(4 / config.soft_cap)))
    np.testing.assert_allclose(output.astype(np.float32), expected, rtol=4e-3)

    # These logits lie on both sides of where a cap of 300 changes its formula.
    batch = random_batch(config, [200])
    scale(batch["query"], 0.5)
    check_attention(target, config, fill_cache(config, batch))


@on_every_chip(Config("turboquant_4bit_nc", "soa", 64, 1, 1, 16, "f16"))
def test_f16s_largest_values_stay_finite(target, config):
    batch = blank_batch(config, 3)
    batch["value"][..., :2] = [65504, -65504]
    check_store(target, config, batch)
    assert target.attend(config, batch)[0, 0, :2].tolist() == [65504, -65504]


def check_within_largest_value(target, config, batch):
    fill_cache(config, batch)
    _, values = decoded(config, batch["cache"], batch["slot_mapping"])
    expected = expected_attention(config, batch)
    allowance = reference.cancellation_allowance(values, config.q_heads // config.kv_heads)
    error = reference.relative_error(target.attend(config, batch), expected, allowance)
    assert error <= reference.attention_bound()


@pytest.mark.configs([replace(ONE_HEAD, preset=name, scale=1.0) for name in ("fp8", "f16")])
@pytest.mark.parametrize("lead", [8, 14, 22])
def test_a_token_of_zero_value_far_above_the_rest(target, config, lead):
    batch = blank_batch(config, 4000)
    batch["query"][..., 0] = 1
    batch["key"][0, 0, 0] = lead
    batch["value"][1:] = 1
    check_within_largest_value(target, config, batch)


@on_every_chip(
    Config("turboquant_4bit_nc", "soa", 128, 8, 1, 16),
    Config("ultraquant_4bit", "soa", 128, 32, 1, 16),
    Config("turboquant_4bit_nc", "aos", 128, 8, 1, 16, max_query_len=40),
)
@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_one_query_far_from_the_usual_size(target, config, factor):
    """Only its wave applies the queries' own units. The keys make up for its size."""
    batch = random_batch(config, [200], query_lengths=[config.max_query_len or 1])
    scale(batch["query"][-1, -1], factor)
    scale(batch["key"], min(1 / factor, 1))
    check_attention(target, config, fill_cache(config, batch))


def test_large_offsets_that_cancel_between_tokens(target, config):
    batch = random_batch(config, [200])
    scale(batch["query"], 0.01)
    scale(batch["value"], 1, 300 * (-1) ** np.arange(200)[:, None, None])
    check_within_largest_value(target, config, batch)


@on_every_chip(
    *(
        Config("ultraquant_4bit", "aos", size, 20, 1, 16, key_rotation=NoRotation())
        for size in (64, 256)
    )
)
@pytest.mark.parametrize("ratio", [1e2, 1e4, 1e6])
def test_key_groups_far_apart_in_scale(target, config, ratio):
    batch = random_batch(config, [100])
    scale(batch["key"][..., 32:64], ratio)
    scale(batch["query"][..., 32:64], 1 / ratio)
    check_attention(target, config, fill_cache(config, batch))


@on_every_chip(Config("fp8_fnuz", "aos", 64, 1, 1, 16, value=Float("f8E4M3FNUZ", 0.5)))
def test_an_fnuz_cache_is_read_as_the_mi300_wrote_it(target, config):
    batch = blank_batch(config, 1)
    block, position = divmod(batch["slot_mapping"][0], config.block_size)
    batch["cache"][block, position, 0, 64:68] = [0x40, 0x7F, 0xFF, 0x01]
    assert target.attend(config, batch)[0, 0, :4].tolist() == [0.5, 120, -120, 2**-11]
