"""Values that have broken other paged-attention kernels."""

from dataclasses import replace

import numpy as np
import pytest

from e2e.batch_edits import (
    scale,
)
from e2e.harness import (
    assert_same_bits,
    check_attention,
    check_store,
    decoded,
    fill_cache,
    filled_batch,
)
from kvq import KvqError, reference
from kvq.config import Config
from kvq.formats import Float, Hadamard
from kvq.workload import random_batch

LENGTHS = [150, 37]


def check_both(target, config, batch, largest_logit=0):
    check_store(target, config, batch)
    check_attention(target, config, batch, largest_logit)


def logit_ranges(config, batch):
    """The largest logit, by magnitude, of each sequence and query head."""
    cache = fill_cache(config, batch | {"cache": np.zeros_like(batch["cache"])})["cache"]
    keys, _ = decoded(config, cache, batch["slot_mapping"])
    keys = np.repeat(keys, config.q_heads // config.kv_heads, axis=1)
    sequences = zip(batch["query"], np.split(keys, np.cumsum(batch["seq_lens"])[:-1]), strict=True)
    logits = (np.einsum("hd,thd->th", query.astype(np.float64), key) for query, key in sequences)
    return np.stack([np.abs(rows).max(axis=0) for rows in logits]) / np.sqrt(config.head_dim)


def test_huge_value_saturates(target, config):
    batch = random_batch(config, LENGTHS)
    batch["value"][3, 0, 5] = -125_000
    batch["value"][160, 1, :2] = [125_000, -125_000]
    check_both(target, config, batch)


def test_huge_key_norm_saturates(target, config):
    batch = random_batch(config, LENGTHS)
    scale(batch["key"][::7], 20_000)
    # This keeps the logits in the range where the bound applies.
    scale(batch["query"], 1e-4)
    assert logit_ranges(config, batch).max() <= 40
    check_both(target, config, batch)


def test_small_queries_against_large_keys(target, config):
    batch = random_batch(config, LENGTHS)
    scale(batch["query"], 0.01)
    scale(batch["key"], 200)
    assert logit_ranges(config, batch).max() <= 40
    check_both(target, config, batch)


@pytest.mark.parametrize(
    ("spread", "centre"), [(1e-4, 0), (1e-5, 1e-4), (1.2e4, 0), (2e3, 3e4)], ids=str
)
def test_extreme_values_throughout(target, config, spread, centre):
    batch = random_batch(config, LENGTHS)
    scale(batch["value"], spread, centre)
    check_both(target, config, batch)


def check_logits_up_to(target, config, largest, lengths=LENGTHS):
    batch = random_batch(config, lengths)
    scale(batch["query"], 0.99 * largest / logit_ranges(config, batch)[..., None])
    check_attention(target, config, fill_cache(config, batch), largest)


@pytest.mark.parametrize("largest", [40, 200])
def test_large_logits(target, config, largest):
    check_logits_up_to(target, config, largest)


@pytest.mark.configs(
    [
        Config("bf16", "aos", 64, 4, 2, 16, "f16"),
        Config("bf16", "aos", 64, 4, 2, 16, key_rotation=Hadamard()),
    ],
    on_every_chip=True,
)
def test_a_query_keeps_its_precision_against_bf16_keys(target, config):
    check_logits_up_to(target, config, 40, [60] * 16)


@pytest.mark.parametrize("token", [0, 149], ids=["early", "late"])
def test_one_token_far_above_the_rest(target, config, token):
    batch = random_batch(config, LENGTHS)
    # The first query head of each group finds its own direction in that token's key.
    key = batch["query"][0, :: config.q_heads // config.kv_heads].copy()
    scale(key, 30.5 / np.sqrt(config.head_dim))
    if config.latent:
        batch["value"][token], key = np.split(key, [config.value_dim], axis=-1)
    batch["key"][token] = key
    assert 25 <= logit_ranges(config, batch).max() <= 40
    check_attention(target, config, fill_cache(config, batch))


def test_zero_key_and_constant_value(target, config):
    batch = random_batch(config, [20, 1, 1, 1])
    batch["key"][[2, 20]] = 0
    batch["value"][[3, 21]] = 0
    batch["value"][[4, 22]] = -1.25
    batch["query"][0, 1] = 0
    check_both(target, config, batch)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("tensor", ["key", "value", "query"])
def test_nan_or_infinity_stays_in_its_sequence(target, config, tensor, poison):
    batch = random_batch(config, [21, 40, 19])
    target.store(config, batch)
    clean = check_attention(target, config, batch)
    batch[tensor][1 if tensor == "query" else [21, 30, 60], :, 3] = poison
    target.store(config, batch)
    assert_same_bits(target.attend(config, batch)[[0, 2]], clean[[0, 2]])


def test_f16_is_not_taken_for_bf16(target, config):
    batch = random_batch(replace(config, dtype="f16"), [5])
    for launch in (target.store, target.attend):
        with pytest.raises(KvqError, match="expected dtype bf16, got f16"):
            launch(config, batch)


def test_every_code_decodes(target, config):
    """Random rows leave some out, and a store never writes MXFP4's −0."""
    batch = filled_batch(config, LENGTHS)
    fields = reference.CacheCodec(config.format, config.head_dim, config.value_dim).fields(
        batch["cache"]
    )
    rng = np.random.default_rng(0)
    for side, name in (("key", "k_codes"), ("value", "v_codes")):
        codes, channels = fields[name], batch[side].shape[-1]
        # Random 16-bit floats would hold NaN.
        if codes.shape[-1] <= channels:
            codes[...] = rng.integers(0, 256, codes.shape)
        if codes.shape[-1] == channels:
            codes[np.isin(codes, (0x7F, 0xFF))] = 0
    keys, _ = decoded(config, batch["cache"], batch["slot_mapping"])
    scale(batch["query"], 2 / keys.std())
    check_attention(target, config, batch)


@pytest.mark.configs(
    [
        Config("fp8", "aos", 128, 2, 2, 16, value=Float("f16")),
        Config("bf16", "soa", 128, 2, 2, 16, "f16", key=Float("f8E4M3FN", 0.3)),
        Config("fp8_fnuz", "aos", 128, 2, 2, 16, value=Float("f8E4M3FNUZ", 3)),
    ],
    on_every_chip=True,
)
def test_plain_caches_round_and_saturate_every_input(target, config):
    batch = random_batch(config, [256])
    numbers = np.arange(1 << 16, dtype=np.uint16).view(batch["key"].dtype)
    batch["key"][...] = batch["value"][...] = numbers.reshape(batch["key"].shape)
    with np.errstate(invalid="ignore"):
        check_store(target, config, batch)


@pytest.mark.configs(
    [Config(preset, "aos", 64, 4, 2, 16) for preset in ("fp8", "fp8_fnuz")], on_every_chip=True
)
def test_every_fp8_code_decodes(target, config):
    """Each sequence has one token, so its output is that token's value."""
    batch = filled_batch(config, [1] * 256)
    block, position = np.divmod(batch["slot_mapping"], config.block_size)
    batch["cache"][block, position, :, 64:] = np.arange(256)[:, None, None]
    output = target.attend(config, batch).astype(np.float64)
    _, values = reference.load(config.format, 64, batch["cache"], batch["slot_mapping"])
    np.testing.assert_array_equal(output, np.repeat(values, 2, axis=1))
