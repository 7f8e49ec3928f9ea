"""Addresses, strides and indices that have broken other paged-attention kernels."""

import ctypes
import math
import mmap

import numpy as np
import pytest

from e2e.batch_edits import (
    padded,
    renumbered,
    sparse_zeros,
)
from e2e.harness import (
    assert_same_bits,
    check_attention,
    check_store,
)
from kvq import aligned_full
from kvq.workload import random_batch
from kvq_testing import aligned_copy, safetensors_header

GIB = 1 << 30
LENGTHS = [37, 50]


def stored_and_attended(target, config):
    """A plain batch after both kernels, with its output."""
    batch = random_batch(config, LENGTHS)
    check_store(target, config, batch)
    return batch, check_attention(target, config, batch)


def far_blocks(config, count):
    """Block numbers at the start, and on both sides of 2 GiB and of 4 GiB."""
    block_bytes = math.prod(config.cache_shape(1))
    lines = [2 * GIB // block_bytes, 4 * GIB // block_bytes]
    near_lines = [line + step for line in lines for step in (-1, 0, 1)]
    return np.array([0, *near_lines, *range(lines[1] + 2, lines[1] + count - 5)])


def test_blocks_past_2_and_4_gib(target, config):
    plain, expected = stored_and_attended(target, config)
    blocks = far_blocks(config, len(plain["cache"]))
    far = renumbered(config, plain, blocks)
    far["cache"] = sparse_zeros(config.cache_shape(blocks.max() + 1))
    assert_same_bits(target.store(config, far)[blocks], plain["cache"])
    assert_same_bits(target.attend(config, far), expected)


def test_kvq_run_maps_a_sparse_file_past_4_gib(target, config, tmp_path):
    plain, expected = stored_and_attended(target, config)
    blocks = far_blocks(config, len(plain["cache"]))
    far = renumbered(config, plain, blocks)
    header, data = {}, b""
    for name, dtype in (("query", "BF16"), ("block_table", "I32"), ("seq_lens", "I32")):
        offsets = [len(data), len(data) + far[name].nbytes]
        header[name] = {"dtype": dtype, "shape": far[name].shape, "data_offsets": offsets}
        data += far[name].tobytes()
    # An aligned cache is used in place, so the holes are never read.
    start = 1 << 16
    shape = config.cache_shape(int(blocks.max()) + 1)
    offsets = [start, start + math.prod(shape)]
    header["cache"] = {"dtype": "U8", "shape": shape, "data_offsets": offsets}
    prefix = safetensors_header(header)
    source = tmp_path / "sparse.safetensors"
    with source.open("wb") as file:
        file.write(prefix + data)
        for number, block in zip(blocks, plain["cache"], strict=True):
            file.seek(len(prefix) + start + number * block.nbytes)
            file.write(block.tobytes())
    assert_same_bits(target.run_file(config, "attention", source, tmp_path)["output"], expected)


def test_small_cache_across_a_4_gib_line(target, config):
    if target.on_gpu:
        pytest.skip("the driver chooses addresses; the 4 GiB cache crosses a line there")
    plain, expected = stored_and_attended(target, config)
    size = plain["cache"].nbytes
    arena = sparse_zeros([4 * GIB + 2 * size])
    # The line falls inside a block that is full.
    into_cache = int((plain["block_table"][0, 0] + 0.5) * plain["cache"][0].nbytes) // 256 * 256
    start = -(arena.ctypes.data + into_cache) % (4 * GIB)
    moved = plain | {"cache": arena[start : start + size].reshape(plain["cache"].shape)}
    assert_same_bits(target.store(config, moved), plain["cache"])
    assert_same_bits(target.attend(config, moved), expected)


def test_empty_sequences_read_no_cache(target, config):
    if target.on_gpu:
        pytest.skip("it needs a cache in host memory")
    batch = random_batch(config, [0, 0, 0])
    batch["block_table"][...] = 1
    cache = sparse_zeros(batch["cache"].shape)
    # From here, a read ends the process.
    address, size = ctypes.c_void_p(cache.ctypes.data), ctypes.c_size_t(cache.nbytes)
    assert ctypes.CDLL(None).mprotect(address, size, 0) == 0
    try:
        output = target.attend(config, batch | {"cache": cache})
    finally:
        ctypes.CDLL(None).mprotect(address, size, mmap.PROT_READ)
    assert not output.astype(np.float32).any()


def test_slices_of_a_fused_tensor(target, config):
    plain, expected = stored_and_attended(target, config)
    heads = [config.q_heads, config.kv_heads, config.kv_heads]
    fused = aligned_full((sum(LENGTHS), sum(heads), config.head_dim), expected.dtype, 0xFF)
    query, key, value = np.split(fused, np.cumsum(heads)[:-1], axis=1)
    query = query[: len(LENGTHS)]
    key, value = key[..., : plain["key"].shape[2]], value[..., : plain["value"].shape[2]]
    query[...], key[...], value[...] = plain["query"], plain["key"], plain["value"]
    sliced = plain | {"query": query, "key": key, "value": value}
    sliced["cache"] = aligned_full(plain["cache"].shape, np.uint8)
    assert_same_bits(target.store(config, sliced), plain["cache"])
    assert_same_bits(target.attend(config, sliced), expected)


def test_padded_heads_tables_and_blocks(target, config):
    plain, expected = stored_and_attended(target, config)
    batch = dict(plain)
    for name, extra in (("key", 8), ("value", 16), ("query", 24)):
        batch[name], _ = padded(plain[name], 2, extra)
    batch["block_table"], _ = padded(plain["block_table"], 1, 3)
    batch["output"], output_gap = padded(np.zeros_like(expected), 2, 32)
    batch["cache"], cache_gap = padded(np.zeros_like(plain["cache"]), 1, 8)
    assert_same_bits(target.store(config, batch), plain["cache"])
    assert_same_bits(target.attend(config, batch), expected)
    assert (cache_gap == 0xFF).all()
    assert (output_gap.copy().view(np.uint8) == 0xFF).all()


def test_head_major_order(target, config):
    plain, expected = stored_and_attended(target, config)
    batch = dict(plain)
    for name in ("key", "value", "query"):
        batch[name] = aligned_copy(plain[name].swapaxes(0, 1)).swapaxes(0, 1)
    batch["output"] = aligned_copy(np.zeros_like(expected).swapaxes(0, 1)).swapaxes(0, 1)
    batch["cache"] = aligned_full(plain["cache"].shape, np.uint8)
    # A soa block has an order of its own.
    if config.layout == "aos":
        batch["cache"] = aligned_copy(batch["cache"].swapaxes(1, 2)).swapaxes(1, 2)
    assert_same_bits(target.store(config, batch), plain["cache"])
    assert_same_bits(target.attend(config, batch), expected)


def test_the_manifests_alignment_is_enough(target, config):
    if target.on_gpu:
        pytest.skip("the driver chooses addresses")
    plain, expected = stored_and_attended(target, config)
    blank = plain | {"cache": np.zeros_like(plain["cache"]), "output": np.zeros_like(expected)}

    def barely_aligned(entry, arrays):
        shifted = {}
        for tensor in target.load(config)[entry].manifest["tensors"]:
            array, offset = arrays[tensor["name"]], tensor["alignment"]
            memory = aligned_full([offset + array.nbytes], np.uint8)[offset:]
            shifted[tensor["name"]] = memory.view(array.dtype).reshape(array.shape)
            shifted[tensor["name"]][...] = array
        return shifted

    assert_same_bits(target.store(config, barely_aligned("store", blank)), plain["cache"])
    assert_same_bits(target.attend(config, barely_aligned("attention", blank | plain)), expected)
