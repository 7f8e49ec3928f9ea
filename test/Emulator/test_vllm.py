"""vLLM's kernels, from its wheel, give on the emulator what they gave on an H100."""

import numpy as np
import pytest

from batch_checks import assert_stored, expected_attention, fill_cache
from Emulator.toolchain import CHIPS
from kvq import reference
from kvq.config import Config
from kvq.reference.encodings.centroids import default_centroids
from kvq.workload import random_batch
from peers import isolation, vllm_kernels
from vllm_vectors import load_vector

TURBOQUANT_AOS = "turboquant_4bit_nc-aos-d128-q12-kv2-b16"
TURBOQUANT_SOA = "turboquant_4bit_nc-soa-d128-q12-kv2-b16"
ULTRAQUANT = "ultraquant_4bit-aos-d256-q8-kv1-b64"
VECTORS = (TURBOQUANT_AOS, TURBOQUANT_SOA, ULTRAQUANT)


def expected_output(config, tensors):
    query = vllm_kernels.query_as_seen(config, tensors["query"])
    return expected_attention(config, tensors | {"query": query})


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", VECTORS)
def test_store_writes_the_documented_bytes(name, chip):
    _, config, tensors = load_vector(name)
    empty = np.zeros_like(tensors["cache"])
    cache, _ = vllm_kernels.store(chip, config, tensors | {"cache": empty})
    assert_stored(config, tensors, empty, cache)
    if name == ULTRAQUANT:
        np.testing.assert_array_equal(cache, tensors["cache"])


@pytest.mark.parametrize(
    ("peer", "name", "chip"),
    [
        *(("triton", name, chip) for name in VECTORS for chip in CHIPS),
        ("flydsl", TURBOQUANT_SOA, "gfx950"),
        ("flydsl", ULTRAQUANT, "gfx950"),
    ],
)
def test_decode_gives_the_recorded_output(peer, name, chip):
    _, config, tensors = load_vector(name)
    output, _ = vllm_kernels.decode(peer, chip, config, tensors)
    error = reference.relative_error(output, expected_output(config, tensors))
    assert error <= reference.attention_bound()
    if "output" in tensors:
        assert reference.relative_error(output, tensors["output"]) <= 1e-4


@pytest.mark.parametrize("peer", vllm_kernels.PEERS)
def test_decode_merges_the_splits_of_long_sequences(peer):
    config = Config("ultraquant_4bit", "aos", 256, 8, 1, 32)
    batch = fill_cache(config, random_batch(config, [1100, 300]))
    output, stats = vllm_kernels.decode(peer, "gfx950", config, batch)
    error = reference.relative_error(output, expected_output(config, batch))
    assert error <= reference.attention_bound()
    assert len(stats["launches"]) == 2
    assert stats["buffers"]["cache"]["bytes_read"] >= 1400 * config.slot_bytes


@pytest.mark.parametrize("chip", CHIPS)
def test_the_bf16_prefill_reads_a_cache_of_kvq(chip):
    config = Config("bf16", "aos", 128, 12, 2, 32, max_query_len=40)
    batch = fill_cache(config, random_batch(config, [100, 70], 0, [40, 9]))
    output, _ = vllm_kernels.bf16_prefill(chip, batch)
    error = reference.relative_error(output, expected_attention(config, batch))
    assert error <= reference.attention_bound()


def test_the_wheel_solves_for_the_documented_centroids():
    actual, _ = isolation.call("gfx950", "peers.child.vllm_launchers:centroids", 256)
    np.testing.assert_array_equal(actual, default_centroids(4, 256))


def test_a_kernel_that_vllm_lacks_is_refused():
    config = Config("ultraquant_4bit", "aos", 128, 8, 1, 32)
    with pytest.raises(ValueError, match=r"expected a head size among \(256,\), got 128"):
        vllm_kernels.count_decode("flydsl", "gfx950", config, 64)
