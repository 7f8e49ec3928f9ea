"""Teams whose waves share out a step's tokens, and then its channels.

sm_90 chooses that schedule for these layers. The other GPUs are given it, so that the emulator
checks the waves' exchanges for races.
"""

import re
from dataclasses import replace

import numpy as np
import pytest

import kvq
from e2e.batch_edits import scale
from e2e.harness import TEAM_CONFIGS, assert_within, expected_attention, fill_cache, filled_batch
from kvq import reference
from kvq.config import Config
from kvq.formats import QJL, Uniform
from kvq.workload import random_batch

TURBO = Config("turboquant_4bit_nc", "soa", 128, 16, 2, 16, max_query_len=3)
CONFIGS = [
    TURBO,
    replace(TURBO, layout="aos", head_dim=256, block_size=48, window=70, soft_cap=5, sinks=True),
    *TEAM_CONFIGS,
]
# Too many for the emulators in every run.
MORE_CONFIGS = [
    replace(TURBO, max_query_len=5, dtype="f16", alibi=True, splits=3),
    replace(TURBO, max_query_len=6, raw_chunk=True),
    replace(TURBO, preset="turboquant_3bit_nc", layout="aos", head_dim=96),
    replace(TURBO, preset="turboquant_3bit_nc", head_dim=512, max_query_len=2),
    replace(TURBO, preset="kvq_4bit", head_dim=512, q_heads=4, max_query_len=None),
    # Teams of two groups: one for a KV head, and two.
    replace(TURBO, head_dim=512, max_query_len=5, window=300),
    replace(TURBO, preset="ultraquant_4bit", head_dim=512, max_query_len=8, sinks=True),
    replace(TURBO, layout="aos", head_dim=384, max_query_len=9, soft_cap=5),
    replace(TURBO, preset="turboquant_k8v4", head_dim=192, value_dim=128),
    replace(TURBO, preset="octave_k3v4", layout="aos"),
    replace(TURBO, preset="kvq_4bit"),
    replace(TURBO, preset="kvq_3bit"),
    replace(TURBO, key=QJL(4), value=Uniform(2)),
    replace(TURBO, value=Uniform(8)),
    replace(TURBO, value=Uniform(4, group=32)),
]
pytestmark = pytest.mark.filterwarnings("ignore:.*spills:kvq.CompileWarning")


def with_channel_waves(target, config, workgroups=6):
    if target.chip == "cpu":
        pytest.skip("the cpu has no waves")
    if target.chip == "sm_90":
        return target.program(config, f"workgroups={workgroups // 3}")
    queries = config.q_heads // config.kv_heads * (config.max_query_len or 1)
    schedule = (
        f"schedule<wave_queries = {queries}, step_tokens = 64, waves = 4, "
        f"workgroups = {workgroups}, cooperative = true, split_cost = 1, channel_waves = 4>"
    )
    return target.program(
        re.sub("schedule<.*?>", schedule, kvq.emit(config, target.chip, "lowering"))
    )


def check(target, config):
    """Later keys are larger, so the shift keeps moving, and the offsets are cancelled twice."""
    most = config.max_query_len or 1
    queries = [most, 0, 1, most] if config.takes_query_starts else None
    batch = random_batch(config, [1100, 0, 65, most], query_lengths=queries)
    scale(batch["key"][:1100], np.linspace(0.1, 8, 1100)[:, None, None])
    scale(batch["value"], 1, offset=0.5)
    # A constant row is all offset, and its weight is too small for f16.
    batch["value"][1100:1110] = 3
    program = with_channel_waves(target, config)
    fill_cache(config, batch)
    expected = expected_attention(config, batch)
    assert_within(target.attend(program, batch), expected, reference.attention_bound())


@pytest.mark.configs(CONFIGS)
def test_attention(target, config):
    check(target, config)


@pytest.mark.configs(MORE_CONFIGS)
def test_more_formats(target, config):
    if target.chip != "sm_90":
        pytest.skip("only sm_90 chooses it")
    check(target, config)


@pytest.mark.configs([replace(TURBO, layout="aos")])
def test_key_norms_are_exact_enough_where_all_logits_are_large(target, config):
    """An error of a norm then moves one logit, where the query's rounding moves all alike."""
    batch = random_batch(config, [3, 8, 70], query_lengths=[3, 3, 3])
    common = np.sign(batch["key"][0, 0].astype(np.float32)) * (36 / config.head_dim**0.5) ** 0.5
    for name in ("key", "query"):
        scale(batch[name], 0.1, offset=common)
    program = with_channel_waves(target, config)
    fill_cache(config, batch)
    expected = expected_attention(config, batch)
    assert_within(target.attend(program, batch), expected, reference.attention_bound())


@pytest.mark.parametrize(
    "lengths",
    [[700], [320, 0, 321, 1], [640, 64, 64, 64, 64, 64], [0] * 70 + [130, 5]],
    ids=["one", "pieces", "too many pieces", "after many empty"],
)
def test_each_worker_takes_a_piece_if_six_are_enough(target, lengths):
    program = with_channel_waves(target, TURBO, workgroups=12)
    batch = filled_batch(TURBO, lengths, query_lengths=[min(length, 3) for length in lengths])
    expected = expected_attention(TURBO, batch)
    assert_within(target.attend(program, batch), expected, reference.attention_bound())
