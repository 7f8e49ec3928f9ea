"""Means, learned matrices and centroids, raw tokens, groups of uniform codes, and Octave."""

from dataclasses import replace

import numpy as np
import pytest

import kvq
from e2e.harness import (
    assert_same_bits,
    assert_within,
    check_attention,
    check_load,
    check_store,
    filled_batch,
    run_unchecked,
)
from kvq import KvqError, reference
from kvq.config import Config
from kvq.formats import MXFP4, Codebook, Float, Format, Hadamard, Octave, Part, Parts, Uniform
from kvq.workload import random_batch
from kvq_testing import aligned_copy

TURBO = Format.preset("turboquant_4bit_nc", "soa")
KVQ = Config("kvq_4bit", "soa", 64, 8, 2, 16)
LEARNED = Codebook(4, learned=True)
TWO_PARTS = Parts([Part(32, MXFP4()), Part(64, Float("f8E4M3FN"))])


def turbo(head_dim=64, **fields):
    cache_format = replace(TURBO, **fields)
    return Config(cache_format, cache_format.layout, head_dim, 8, 2, 16)


CONFIGS = {
    "kvq_4bit": replace(KVQ, head_dim=128),
    "kvq_3bit": replace(KVQ, preset="kvq_3bit", layout="aos", dtype="f16", block_size=48),
    "fixed means": turbo(80, key_mean=True, value_mean=True),
    "some neighbours turn": turbo(96, key_mean=True, rope="neighbours", rope_channels=48),
    "halves of 48 turn": turbo(96, key_mean=True, rope="halves"),
    "parts turn": Config(
        Format(TWO_PARTS, Uniform(4), "aos", key_mean=True, rope="halves", rope_channels=64),
        *("aos", 96, 8, 2, 16),
    ),
    "first raw": turbo(raw_first=19),
    "last raw": replace(turbo(raw_last=70), value_dim=48),
    "matrices": turbo(48, key_matrix=True, value_matrix=True),
    "centroids": turbo(key=LEARNED, value=Codebook(3, "corrected", learned=True)),
    "groups": turbo(96, key=Uniform(4, 32), value=Uniform(3, 16)),
    "8 bits": turbo(key=Uniform(8), value=Uniform(8), layout="aos"),
    "8 bits in groups": turbo(128, key=Uniform(8, 64), value=Uniform(8, 8)),
    "wide ultraquant": replace(KVQ, preset="ultraquant_4bit_wide"),
    "octave_k3v4": Config("octave_k3v4", "aos", 256, 8, 2, 16, rope_channels=64),
    "octave_k3v3": Config("octave_k3v3", "aos", 64, 8, 2, 16),
    "octave_k3v3_compact": Config("octave_k3v3_compact", "aos", 128, 8, 2, 16),
    "planes out of line": turbo(
        key=Octave(3), value=Octave(3), key_rotation=Hadamard(), layout="aos"
    ),
}
LENGTHS = [150, 1, 37, 70, 0, 36, 5]
pytestmark = pytest.mark.filterwarnings("ignore:.*spills:kvq.CompileWarning")


@pytest.mark.parametrize("name", CONFIGS)
def test_store_and_decode(target, name):
    config = CONFIGS[name]
    check_store(target, config, random_batch(config, LENGTHS))
    check_attention(target, config, filled_batch(config, LENGTHS))


@pytest.mark.parametrize("heads", [1, 3, 8])
def test_each_head_has_its_own_learned_rotation(target, heads):
    """The rows of one product share a matrix. The last product has few."""
    config = replace(CONFIGS["matrices"], q_heads=heads, kv_heads=heads)
    check_store(target, config, random_batch(config, [35]))
    check_attention(target, config, filled_batch(config, [35]))


@pytest.mark.parametrize("name", CONFIGS)
def test_load(target, name):
    check_load(target, CONFIGS[name], filled_batch(CONFIGS[name], LENGTHS))


@pytest.mark.parametrize("name", ["kvq_4bit", "centroids", "groups", "8 bits", "octave_k3v3"])
def test_prefill(target, name):
    config = replace(CONFIGS[name], max_query_len=70)
    check_attention(target, config, filled_batch(config, LENGTHS, 1, [60, 1, 37, 3, 0, 20, 9]))


@pytest.mark.parametrize(
    ("options", "queries"),
    [
        ({"max_query_len": 9, "sinks": True, "window": 33}, [9, 1, 4, 7, 0, 9, 5]),
        ({"max_query_len": 9, "tree_mask": True, "soft_cap": 3}, [9, 1, 4, 7, 0, 9, 5]),
        ({"max_query_len": 60, "raw_chunk": True, "alibi": True}, [60, 1, 37, 5, 0, 33, 2]),
        ({"max_query_len": 60, "window": 40, "lookahead": 5}, [60, 1, 37, 50, 0, 2, 8]),
    ],
    ids=["window", "tree and cap", "chunk and alibi", "lookahead"],
)
def test_raw_tokens_and_means_beside_each_variant(target, options, queries):
    config = replace(KVQ, **options)
    check_attention(target, config, filled_batch(config, LENGTHS, query_lengths=queries))


@pytest.mark.parametrize(
    ("options", "pipeline_options", "queries"),
    [
        ({"head_dim": 128}, "workgroups=1", None),
        ({"window": 700}, "splits=2 step-tokens=32", None),
        ({"head_dim": 128, "q_heads": 16, "max_query_len": 4}, "workgroups=1", [4, 2]),
        ({"max_query_len": 70}, "workgroups=1", [70, 40]),
    ],
    ids=["decode", "from within a span", "verification", "prefill"],
)
def test_a_turning_mean_over_several_spans(target, options, pipeline_options, queries):
    """A wave scores the mean once for 16 or 32 periods. Each period's row differs here."""
    config = replace(KVQ, **options)
    batch = random_batch(config, [2100, 530], query_lengths=queries)
    batch["rope_table"][:] = np.random.default_rng(0).uniform(-1, 1, batch["rope_table"].shape)
    reference.store_of(config, batch)
    program = target.program(config, "" if target.chip == "cpu" else pipeline_options)
    assert_within(target.attend(program, batch), reference.attention_of(config, batch))


def test_the_store_also_fills_the_raw_cache(target):
    batch, expected = random_batch(KVQ, LENGTHS), filled_batch(KVQ, LENGTHS)
    entry = target.load(KVQ)["store"]
    stored = entry.run({spec["name"]: batch[spec["name"]] for spec in entry.manifest["tensors"]})
    assert expected["raw_cache"].any()
    assert_same_bits((batch | stored)["raw_cache"], expected["raw_cache"])


def test_raw_tokens_are_not_read_from_the_cache(target):
    batch = filled_batch(KVQ, [100])
    expected = reference.attention_of(KVQ, batch)
    batch["key"][:4] = batch["value"][-32:] = np.nan
    with np.errstate(invalid="ignore"):
        reference.store_of(KVQ, batch | {"raw_cache": aligned_copy(batch["raw_cache"])})
    assert_within(target.attend(KVQ, batch), expected)


def test_a_bias_of_norm_900_costs_nothing(target):
    config = replace(KVQ, dtype="f16")
    batch = random_batch(config, [3000])
    batch["key_scale"][:] = batch["value_scale"][:] = 1
    batch["key_mean"][:] = batch["value_mean"][:] = 0
    batch["query"] /= 4
    plain_key = batch["key"].astype(float)

    def error(norm):
        batch["key_mean"][:, [31, 63]] = norm / 2**0.5
        turned = norm * np.exp(1j * (np.pi / 4 + 1e-6 * np.arange(3000)))[:, None]
        key = plain_key.copy()
        key[..., 31] += turned.real
        key[..., 63] += turned.imag
        batch["key"][:] = key
        batch["rope_table"][:] = kvq.rope_table("halves", np.full(32, 1e-6), 3000)
        reference.store_of(config, batch)
        exact = reference.attend(batch["query"][0], batch["key"], batch["value"])
        return reference.relative_error(target.attend(config, batch)[0], exact)

    assert error(900) <= 1.2 * error(0)


def test_a_position_beyond_the_rope_table_is_nan(target):
    batch = filled_batch(KVQ, [100, 64])
    expected = reference.attention_of(KVQ, batch)
    batch["rope_table"] = aligned_copy(batch["rope_table"][:2])
    output = target.attend(KVQ, batch)
    assert np.isnan(output[0].astype(float)).all()
    assert_within(output[1:], expected[1:])
    batch["positions"][0] = -1
    with np.errstate(invalid="ignore"):
        check_store(target, KVQ, batch)


@pytest.mark.parametrize("slot", [-1, 1000])
def test_a_raw_slot_outside_the_raw_cache_is_nan(target, slot):
    batch = filled_batch(KVQ, [100, 64])
    expected = reference.attention_of(KVQ, batch)
    batch["raw_slots"][0, 7] = slot
    assert run_unchecked(target.load(KVQ)["attention"], batch) is None
    assert np.isnan(batch["output"][0].astype(float)).all()
    assert_within(batch["output"][1:], expected[1:])


def test_the_runtime_names_a_raw_slot_past_the_raw_cache(target):
    batch = filled_batch(KVQ, [100])
    batch["raw_slots"][0, 7] = 1000
    with pytest.raises(KvqError, match=r"at \[0, 7\], expected a slot from -1 to 37.*got 1000"):
        target.attend(KVQ, batch)
