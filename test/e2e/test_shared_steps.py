"""Prefills on sm_90, whose workgroups decode a prefix once for all of them."""

from dataclasses import replace

import numpy as np
import pytest

from e2e.batch_edits import scale
from e2e.chips import with_options
from e2e.harness import (
    assert_same_bits,
    assert_within,
    check_launches_of_one_shape,
    expected_attention,
    fill_cache,
    filled_batch,
    run_unchecked,
)
from kvq import reference
from kvq.config import Config
from kvq.formats import QJL, Uniform
from kvq.workload import random_batch

TURBO = Config("turboquant_4bit_nc", "soa", 128, 24, 2, 16, max_query_len=530, raw_chunk=True)
CONFIGS = [
    TURBO,
    replace(TURBO, layout="aos", head_dim=96, block_size=48, raw_chunk=False, sinks=True),
    replace(TURBO, preset="ultraquant_4bit", head_dim=256, soft_cap=5, alibi=True),
    replace(TURBO, preset="fp8", layout="aos", raw_chunk=False, dtype="f16"),
    replace(TURBO, preset="bf16", raw_chunk=False),
    replace(TURBO, preset="kvq_4bit"),
    replace(TURBO, preset="octave_k3v4", layout="aos"),
    replace(TURBO, key=QJL(4), value=Uniform(4, group=32), splits=3),
    replace(TURBO, head_dim=576, value_dim=512, latent=True, q_heads=16, kv_heads=1),
]
# The second and the last have too few rows to share anything.
LENGTHS, QUERIES = [1150, 9, 2700, 540], [530, 1, 515, 20]


@pytest.fixture(autouse=True)
def needs_producers(target):
    if target.chip != "sm_90":
        pytest.skip("only sm_90 has producers")


@pytest.mark.configs(CONFIGS)
def test_sharing_changes_no_bit(target, config):
    # That is room for all of the first prefix, and for a part of the third.
    shared, unshared = (with_options(config, f"shared-tokens={count}") for count in (2, 0))
    target.compile(unshared)
    batch = random_batch(config, LENGTHS, query_lengths=QUERIES)
    # These values need a unit, so their steps take a second try. A latent is a key too.
    scale(batch["value"][300:310], 1e-4 if config.latent else 200)
    fill_cache(config, batch)
    output = target.attend(shared, batch)
    assert_same_bits(output, target.attend(unshared, batch))
    assert_within(output, expected_attention(config, batch), reference.attention_bound())


@pytest.mark.parametrize("workgroups", [2, 1000], ids=["few", "more than the chip holds"])
def test_each_launch_decodes_afresh(target, workgroups):
    program = with_options(TURBO, f"workgroups={workgroups}")
    batch = filled_batch(TURBO, LENGTHS, query_lengths=QUERIES)
    steps = [(LENGTHS, QUERIES), ([1100, 9, 900, 540], [520, 1, 525, 20]), (LENGTHS, QUERIES)]
    check_launches_of_one_shape(target, TURBO, batch, steps, program)


def test_a_bad_block_spoils_only_its_own_sequence(target):
    batch = filled_batch(TURBO, LENGTHS, query_lengths=QUERIES)
    expected = expected_attention(TURBO, batch)
    batch["block_table"][0, 20] = len(batch["cache"])
    run_unchecked(target.load(TURBO)["attention"], batch)
    spoilt = QUERIES[0]
    assert np.isnan(batch["output"][:spoilt].astype(np.float32)).all()
    assert_within(batch["output"][spoilt:], expected[spoilt:], reference.attention_bound())


def test_bad_rows_leave_no_sequence_with_stale_counters(target):
    """Out of order, they hide the first segments of the last sequence from the search."""
    batch = filled_batch(TURBO, [1150, 9, 9, 1150], query_lengths=[530, 1, 1, 530])
    expected = expected_attention(TURBO, batch)[:530]
    batch["query_start_loc"][2] = 700
    assert run_unchecked(target.load(TURBO)["attention"], batch)
    assert_within(batch["output"][:530], expected, reference.attention_bound())
