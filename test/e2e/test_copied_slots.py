"""Unaligned slots that reach sm_90's waves through LDS."""

import re
from dataclasses import replace

import pytest

import kvq
from e2e.harness import assert_within, expected_attention, filled_batch
from kvq import reference
from kvq.config import Config
from kvq.formats import MXFP4, Float, Uniform
from kvq_testing import aligned_copy

TURBO = Config("turboquant_4bit_nc", "aos", 128, 16, 8, 16)
CONFIGS = {
    "turboquant": TURBO,
    "rows off by different amounts": replace(TURBO, q_heads=6, kv_heads=3, block_size=48),
    "ultraquant": replace(TURBO, preset="ultraquant_4bit", head_dim=256, kv_heads=2, window=70),
    "padded packets of three bytes": replace(TURBO, preset="turboquant_3bit_nc", head_dim=96),
    "odd slots": replace(TURBO, key=MXFP4(), value=Uniform(4), head_dim=32, kv_heads=1, q_heads=4),
    "floats after a norm": replace(TURBO, value=Float("bf16"), head_dim=80, splits=3),
    "parts": replace(TURBO, preset="octave_k3v4", max_query_len=2),
    "calibrated": replace(TURBO, preset="kvq_4bit", head_dim=64),
    "channel waves": replace(TURBO, q_heads=64, max_query_len=4),
}


def copying(target, config, options=""):
    """The chosen schedule, with copies in its decode whether they pay or not."""
    if target.chip != "sm_90":
        pytest.skip("other chips load from any address")
    text = kvq.emit(config, target.chip, "lowering", pipeline_options=options)
    text = re.sub(r"(, copy_slots = true)", "", text)
    text, count = re.subn(
        r"(schedule<[^>]*(workgroups|splits = 3)[^>]*)>", r"\1, copy_slots = true>", text
    )
    assert count == 1
    return target.program(text, options)


def check(target, program, config, is_head_major):
    most = config.max_query_len or 1
    queries = [most, 0, 1, most] if config.takes_query_starts else None
    batch = filled_batch(config, [700, 0, 33, most], query_lengths=queries)
    expected = expected_attention(config, batch)
    if is_head_major:
        batch["cache"] = aligned_copy(batch["cache"].swapaxes(1, 2)).swapaxes(1, 2)
    assert_within(target.attend(program, batch), expected, reference.attention_bound())


@pytest.mark.parametrize("is_head_major", [False, True], ids=["by token", "by head"])
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.usefixtures("compiler")
def test_attention(target, name, is_head_major):
    check(target, copying(target, CONFIGS[name]), CONFIGS[name], is_head_major)


@pytest.mark.parametrize("options", ["workgroups=1", "workgroups=2 prefetch=false"])
@pytest.mark.usefixtures("compiler")
def test_long_splits(target, options):
    check(target, copying(target, TURBO, options), TURBO, is_head_major=False)
