"""Attention over a list of slots for each query row."""

from dataclasses import replace

import numpy as np
import pytest

from e2e.harness import (
    INT32_MAX,
    STANDARD_CONFIGS,
    assert_within,
    check_attention,
    filled_batch,
    run_unchecked,
)
from kvq import KvqError, reference
from kvq.config import Config
from kvq.workload import random_batch

HEADS = Config("turboquant_4bit_nc", "soa", 64, 8, 2, 16, sparse=True)
LATENT = Config("fp8_ds_mla", "aos", 576, 64, 1, 64, value_dim=512, sparse=True)
LENGTHS = [150, 1, 0, 70]
pytestmark = pytest.mark.filterwarnings("ignore:.*spills:kvq.CompileWarning")


@pytest.mark.configs(
    [
        *(replace(config, sparse=True) for config in STANDARD_CONFIGS),
        LATENT,
        replace(LATENT, preset="kvq_4bit", layout="soa", latent=True, q_heads=16),
        replace(LATENT, preset="mxfp4_mla", head_dim=512, q_heads=128),
        replace(HEADS, q_heads=96, sinks=True, soft_cap=5),
    ]
)
def test_rows_see_their_slots(target, config):
    batch = random_batch(config, LENGTHS)
    batch["cache"][...] = 0xFF
    reference.store_of(config, batch)
    check_attention(target, config, batch)


@pytest.mark.configs([replace(HEADS, sinks=True), replace(LATENT, q_heads=16)])
def test_a_split_with_a_whole_list_finishes_its_row(target, config):
    """Three workgroups cut some of the rows, which are left to the merge."""
    batch = filled_batch(config, [150, 1, 0, 70] * 8)
    expected = reference.attention_of(config, batch)
    options = "" if target.chip == "cpu" else "workgroups=3"
    assert_within(target.attend(target.program(config, options), batch), expected)


def test_a_whole_list_gives_what_the_block_table_does(target):
    batch = filled_batch(HEADS, [2100, 5])
    dense = reference.attention_of(replace(HEADS, sparse=False), batch)
    assert_within(target.attend(HEADS, batch), dense)


def test_a_slot_may_repeat_and_any_negative_one_is_padding(target):
    batch = filled_batch(HEADS, [40, 40])
    batch["slots"][0, :9] = batch["slots"][1].max()
    batch["slots"][1, ::3] = [-INT32_MAX - 1, -2] * 7
    check_attention(target, HEADS, batch)


def test_an_empty_list_gives_zeros(target):
    batch = filled_batch(HEADS, [3, 3])
    batch["slots"] = batch["slots"][:, :0]
    assert not target.attend(HEADS, batch).astype(float).any()


@pytest.mark.parametrize("config_name", ["heads", "one split", "latent"])
@pytest.mark.parametrize("beyond", [0, INT32_MAX])
def test_a_slot_past_the_cache_is_refused_or_makes_its_row_nan(target, config_name, beyond):
    config = {"heads": HEADS, "one split": replace(HEADS, splits=1), "latent": LATENT}[config_name]
    batch = filled_batch(config, [90, 90, 90])
    expected = reference.attention_of(config, batch)
    batch["slots"][1, 77] = beyond or len(batch["cache"]) * config.block_size
    entry = target.load(config)["attention"]
    if not target.on_gpu:
        with pytest.raises(KvqError, match=r"'slots'.* at \[1, 77\], expected a slot"):
            entry.run(batch)
    assert run_unchecked(entry, batch) is None
    assert np.isnan(batch["output"][1].astype(float)).all()
    assert_within(batch["output"][::2], expected[::2])
