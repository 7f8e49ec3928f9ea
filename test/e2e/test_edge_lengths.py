"""Lengths, block tables and slots that have broken other paged-attention kernels."""

from dataclasses import replace

import numpy as np
import pytest

from e2e.harness import (
    INT32_MAX,
    STANDARD_CONFIGS,
    assert_same_bits,
    check_attention,
    check_launches_of_one_shape,
    check_store,
    fill_cache,
    filled_batch,
)
from kvq.benchmark import FOUR_BIT_PRESETS
from kvq.config import Config
from kvq.workload import random_batch


def test_lengths_around_a_block(target, config):
    size = config.block_size
    check_attention(target, config, filled_batch(config, [1, size - 1, size, size + 1]))


def test_one_long_sequence_among_short_ones(target, config):
    check_attention(target, config, filled_batch(config, [3, 20, 4100, 1, 9]))


def test_more_sequences_than_lanes(target, config):
    lengths = np.random.default_rng(0).integers(0, 20, 150).tolist()
    check_attention(target, config, filled_batch(config, lengths))


@pytest.mark.configs([replace(config, splits=16) for config in STANDARD_CONFIGS[::3]])
def test_more_splits_than_blocks(target, config):
    check_attention(target, config, filled_batch(config, [1, 0, 40, 300]))


def test_empty_sequences_give_zeros(target, config):
    output = check_attention(target, config, filled_batch(config, [0, 21, 0, 0, 5, 0]))
    assert not output[[0, 2, 3, 5]].astype(np.float32).any()


def test_empty_batch_does_nothing(target, config):
    batch = random_batch(config, [])
    assert not target.store(config, batch).any()
    assert target.attend(config, batch).shape == (0, config.q_heads, batch["value"].shape[2])


def test_unwritten_slots_may_hold_nan(target, config):
    lengths = [1, 19, 47]
    dirty = random_batch(config, lengths)
    dirty["cache"][...] = 0xFF
    expected = check_attention(target, config, filled_batch(config, lengths))
    assert_same_bits(target.attend(config, fill_cache(config, dirty)), expected)


@pytest.mark.parametrize("padding", [-1, INT32_MAX])
def test_table_entries_past_the_end_are_not_followed(target, config, padding):
    batch = filled_batch(config, [16, 70, 1, 32])
    table = batch["block_table"]
    assert table.shape[1] % 2 == 1
    unused = table < 0
    table[unused] = 0
    expected = check_attention(target, config, batch)
    table[unused] = padding
    assert_same_bits(target.attend(config, batch), expected)


def test_skipped_and_neighbouring_slots_change_no_other_byte(target, config):
    batch = random_batch(config, [8])
    batch["slot_mapping"][:] = [-1, 5, 4, -1, 15, 16, -(2**40), 47]
    batch["cache"][...] = np.random.default_rng(0).integers(0, 256, batch["cache"].shape)
    check_store(target, config, batch)


def test_one_launch_shape_serves_every_length(target, config):
    lengths = ([1, 1, 1], [200, 17, 133], [0, 200, 2], [5, 0, 0])
    steps = [(step, [1, 1, 1]) for step in lengths]
    check_launches_of_one_shape(target, config, filled_batch(config, [200, 200, 200]), steps)


@pytest.mark.configs(
    [Config(preset, "soa", 64, 4, 1, 32, splits=1) for preset in FOUR_BIT_PRESETS],
    on_every_chip=True,
)
def test_one_part_of_64k_tokens(target, config):
    """Rounding that leans one way adds up over a wave's steps, while the output shrinks."""
    check_attention(target, config, filled_batch(config, [1 << 16]))
