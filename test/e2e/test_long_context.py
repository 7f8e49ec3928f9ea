"""A context of over 2²⁰ tokens, whose table repeats a few blocks.

Each sixteenth of it marks its values in a channel of its own, and so does each of a few single
tokens that one head seeks. So no range can be dropped, wrapped or read twice unseen.
"""

from dataclasses import replace

import numpy as np
import pytest

from batch_checks import assert_within, fill_cache
from kvq import reference
from kvq.config import Config
from kvq.workload import random_batch
from kvq_testing import aligned_copy

DECODE = Config("turboquant_4bit_nc", "soa", 64, 3, 1, 64)
LENGTH = 2**20 + 101
REGIONS = 16
NEEDLES = [0, 2**16, 2**19 - 1, 2**20, LENGTH - 1]
MARK = 16


def long_batch(config, rows):
    size = config.block_size
    batch = random_batch(config, [(REGIONS + len(NEEDLES)) * size], query_lengths=[rows])
    keys, values = (batch[name].reshape(-1, size, config.head_dim) for name in ("key", "value"))
    # The first head seeks the needles, and the second has no favourite. The third gives them so
    # much weight that, in f32, adding another token's to theirs changes nothing.
    direction = np.where(np.arange(config.head_dim) % 3 == 0, -1, 1)
    batch["query"][:, 0] = direction / 2
    batch["query"][:, 2] = direction * 0.66
    entries = -(-LENGTH // size)
    table = np.arange(entries) * REGIONS // entries
    for region in range(REGIONS):
        values[region, :, region] = MARK
    for block, token in enumerate(NEEDLES, REGIONS):
        table[token // size] = block
        keys[block, token % size] = direction * (3.5 if token == 0 else 2.75)
        values[block, token % size, block] = MARK
    batch["block_table"] = aligned_copy(batch["block_table"][:, table])
    batch["seq_lens"][0] = LENGTH
    return fill_cache(config, batch)


def attend_to(config, batch, query, tokens):
    """The f64 reference, with each slot decoded once and weighted by how often it is read."""
    block, position = np.divmod(tokens, config.block_size)
    counts = np.bincount(batch["block_table"][0, block] * config.block_size + position)
    slots = np.flatnonzero(counts)
    key, value = reference.load(config.format, config.head_dim, batch["cache"], slots)
    logits = query.astype(np.float64) @ key[:, 0].T / np.sqrt(config.head_dim)
    weights = counts[slots] * np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights @ value[:, 0] / weights.sum(axis=1, keepdims=True)


def check_long_context(target, config, rows=1):
    batch = long_batch(config, rows)
    output = target.attend(config, batch)
    for row, end in enumerate(range(LENGTH - rows + 1, LENGTH + 1)):
        tokens = np.arange(max(end - (config.window or end), 0), end)
        expected = attend_to(config, batch, batch["query"][row], tokens)
        assert_within(output[row], expected)


@pytest.mark.configs([DECODE], on_every_chip=True)
def test_decode(target, config):
    check_long_context(target, config)


@pytest.mark.configs([replace(DECODE, preset="ultraquant_4bit", layout="aos", splits=1)])
def test_one_wave_walks_it_all(target, config):
    """The longest run that a sum, or a workgroup under the emulator's step limit, can meet."""
    check_long_context(target, config)


@pytest.mark.configs([replace(DECODE, max_query_len=32, window=2000)], start=1)
def test_prefill_at_its_end(target, config):
    check_long_context(target, config, rows=20)


def test_the_data_shows_a_lost_token_or_range():
    batch = long_batch(DECODE, 1)
    query, tokens = batch["query"][0], np.arange(LENGTH)
    expected = attend_to(DECODE, batch, query, tokens)
    for lost in [*NEEDLES, np.s_[:4096], np.s_[300_000:304_096], np.s_[-4096:]]:
        without = attend_to(DECODE, batch, query, np.delete(tokens, lost))
        assert max(map(reference.relative_error, without, expected)) > reference.attention_bound()
