"""The reference against vLLM's files, and proof that its store comparison notices faults."""

import numpy as np
import pytest

from harness import expected_attention
from kvq import reference
from kvq.config import Config
from kvq.reference.turboquant import centroids
from kvq.workload import random_batch
from kvq_testing import VECTOR_NAMES, load_vector


def codec_of(config):
    return reference.CacheCodec(config.format, config.head_dim)


def mismatches(config, batch, after):
    inputs = batch["key"], batch["value"], batch["slot_mapping"]
    before = np.zeros_like(after)
    return reference.store_mismatches(config.format, *inputs, before=before, after=after)


def stored(config, batch):
    cache = np.zeros_like(batch["cache"])
    reference.store(config.format, batch["key"], batch["value"], batch["slot_mapping"], cache)
    return cache


@pytest.mark.parametrize("name", VECTOR_NAMES)
def test_store_agrees_with_vllm(name):
    _, config, tensors = load_vector(name)
    assert mismatches(config, tensors, tensors["cache"]) == []
    ours, theirs = (codec_of(config).fields(c) for c in (stored(config, tensors), tensors["cache"]))
    # vLLM's own division breaks exact ties between value codes differently.
    ties = {"v_codes"} if "centroids" in tensors else set()
    for field in ours.keys() - ties:
        np.testing.assert_array_equal(ours[field], theirs[field], field)
    if "centroids" in tensors:
        np.testing.assert_array_equal(centroids(config.head_dim), tensors["centroids"])


@pytest.mark.parametrize("name", VECTOR_NAMES)
def test_attention_agrees_with_the_files(name):
    _, config, tensors = load_vector(name)
    output = expected_attention(config, tensors)
    assert reference.relative_error(output, tensors["reference"]) < 1e-6


@pytest.mark.parametrize("layout", ["aos", "soa"])
@pytest.mark.parametrize("preset", ["turboquant_4bit_nc", "ultraquant_4bit"])
def test_comparison_notices_a_fault_in_any_field(preset, layout):
    config = Config(preset, layout, 64, 2, 2, 16)
    batch = random_batch(config, [20])
    assert mismatches(config, batch, stored(config, batch)) == []
    block, position = divmod(batch["slot_mapping"][7], config.block_size)
    for field in codec_of(config).codec.field_bytes:
        cache = stored(config, batch)
        # One step of a code or an exponent, and two ulps of an f16.
        step = 2 if field in ("norm", "scale", "zero") else 1
        codec_of(config).fields(cache)[field][block, position, 1, 0] ^= step
        first = mismatches(config, batch, cache)[0]
        assert first.startswith(f"{field}: 1 of")
        assert "token 7, head 1" in first

    cache = stored(config, batch)
    cache[batch["block_table"][0, 1], -1, -1, -1] = 1
    assert mismatches(config, batch, cache)[0].startswith("1 bytes outside the slots")


def test_ultraquant_soa_puts_scales_after_the_codes():
    aos, soa = (Config("ultraquant_4bit", layout, 64, 2, 2, 16) for layout in ("aos", "soa"))
    batch = random_batch(aos, [16])
    block = batch["block_table"][0, 0]
    sides = stored(aos, batch)[block].reshape(16, 2, 2, 34)
    codes, scales = sides[..., :32], sides[..., 32:].transpose(1, 2, 0, 3)
    assert stored(soa, batch)[block].tobytes() == codes.tobytes() + scales.tobytes()


def test_nan_is_never_within_a_bound():
    assert reference.relative_error(np.array([np.nan, 1]), np.ones(2)) == np.inf
    assert reference.relative_error(np.array([1e-30]), np.zeros(1)) == np.inf
