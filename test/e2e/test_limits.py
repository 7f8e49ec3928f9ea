"""Kernels at each limit of docs/limits.md, and launches just beyond those that run time sets."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from batch_checks import assert_within, expected_attention
from e2e.chips import EMULATED_GPUS
from e2e.harness import check_attention, check_store, filled_batch
from kvq import KvqError, aligned_full
from kvq.config import Config
from kvq.formats import QJL, Orthogonal
from kvq.reference.seeded import gaussian_matrix
from kvq.workload import random_batch
from kvq_testing import aligned_copy

SMALL = Config("turboquant_k8v4", "aos", 16, 2, 1, 16)
LARGEST_BLOCKS = replace(SMALL, block_size=2**16, window=100)
PREFILL = replace(LARGEST_BLOCKS, max_query_len=2**20, raw_chunk=True)


def check_both(target, config, lengths):
    batch = random_batch(config, lengths)
    check_store(target, config, batch)
    check_attention(target, config, batch)


@pytest.mark.configs(
    [
        Config("turboquant_4bit_nc", "soa", 512, 4, 1, 16),
        Config("turboquant_k8v4", "aos", 320, 4, 1, 32, max_query_len=2),
        Config("bf16", "aos", 512, 4, 1, 16),
    ],
    start=1,
)
def test_head_sizes_up_to_the_largest_on_a_gpu(target, config):
    check_both(target, config, [70, 3])


@pytest.mark.configs([replace(SMALL, head_dim=512, key=QJL(2, "gaussian"))], start=2)
def test_a_query_along_a_row_of_the_largest_sketch(target, config):
    """Its projection is as large as any can be, and must still fit f16."""
    batch = filled_batch(config, [40])
    batch["query"][0] = np.sign(gaussian_matrix(0, config.head_dim)[:2]) * 0.99
    check_attention(target, config, batch)


@pytest.mark.parametrize(
    "layer",
    [replace(SMALL, head_dim=2**16), replace(SMALL, head_dim=1024, value_rotation=Orthogonal(1))],
    ids=str,
)
def test_the_largest_head_sizes_on_the_cpu(target_for, layer):
    check_both(target_for("cpu"), layer, [3])


@pytest.mark.configs([replace(SMALL, q_heads=2**16, kv_heads=kv_heads) for kv_heads in (1, 2**16)])
def test_the_most_heads(target, config):
    if target.chip in EMULATED_GPUS:
        # The emulator would take minutes for that many waves.
        target.compile(config)
        config = replace(config, q_heads=1024, kv_heads=min(config.kv_heads, 1024))
    check_both(target, config, [2])


@pytest.mark.configs([replace(LARGEST_BLOCKS, layout="soa")])
def test_the_largest_block(target, config):
    batch = filled_batch(config, [2**16 + 40])
    check_attention(target, config, batch)
    last = {name: aligned_copy(batch[name][-80:]) for name in ("key", "value", "slot_mapping")}
    check_store(target, config, last | {"cache": aligned_full(batch["cache"].shape, np.uint8)})


@pytest.mark.configs([replace(SMALL, splits=4096)], start=1)
def test_the_most_splits(target, config):
    check_attention(target, config, filled_batch(config, [4096 * 16 + 1]))


def longest_sequences(config, count, rows):
    """Sequences of 2³⁰ tokens, and short ones whose windows hold the same tokens."""
    short = filled_batch(config, [config.block_size], query_lengths=[rows])
    for name in short.keys() & {"query", "chunk_key", "chunk_value", "block_table", "seq_lens"}:
        short[name] = aligned_copy(np.concatenate([short[name]] * count))
    short["query_start_loc"] = aligned_copy(np.arange(count + 1, dtype=np.int32) * rows)
    table = aligned_full([count, 2**30 // config.block_size], np.int32, 0xFF)
    table[:, -1:] = short["block_table"]
    lengths = aligned_copy(np.full(count, 2**30, np.int32))
    return short | {"block_table": table, "seq_lens": lengths}, short


@pytest.mark.configs([LARGEST_BLOCKS, PREFILL])
def test_the_longest_sequences_and_the_most_of_them(target, config):
    count, rows = (2, 20) if config.raw_chunk else (63, 1)
    batch, short = longest_sequences(config, count, rows)
    output = target.attend(config, batch)
    assert_within(output, expected_attention(config, short))


def refusal_of(target, config, sequences, rows, width):
    """What a launch says of these extents. No memory lies behind them, so none may be read."""
    batch = random_batch(config, [1])
    batch["output"] = aligned_copy(batch["query"])
    leading = dict.fromkeys(["query", "output", "chunk_key", "chunk_value"], rows)
    leading |= {"seq_lens": sequences, "query_start_loc": sequences + 1}
    for name in batch.keys() & leading.keys():
        batch[name] = as_strided(batch[name], (leading[name], *batch[name].shape[1:]))
    batch["block_table"] = as_strided(batch["block_table"], (sequences, width), (0, 4))
    with pytest.raises(KvqError) as refusal:
        target.load(config)["attention"].scratch_bytes(batch)
    return str(refusal.value)


@pytest.mark.configs([LARGEST_BLOCKS])
def test_a_table_that_spans_too_much_is_refused(target, config):
    message = refusal_of(target, config, 1, 1, 2**14 + 1)
    assert f"'block_table': expected rows that span at most {2**30} tokens" in message
    assert f"got {2**14 + 1} blocks of {2**16}" in message
    message = refusal_of(target, config, 64, 64, 2**14)
    assert f"at most {2**36 - 1} tokens, got 64 segments of {2**30}" in message


@pytest.mark.configs([PREFILL], start=1)
def test_a_prefill_that_may_read_too_much_is_refused(target, config):
    message = refusal_of(target, config, 1, 2**20, 1)
    assert f"got {2**16 + 1} segments of {2**20 + 2**16}" in message
