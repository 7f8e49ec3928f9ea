"""Prefill by flash attention over a decoded prefix, with a stand-in for its kernels."""

import pytest
import torch
from vllm.v1.attention.backends import fa_utils

import kvq
from kvq.vllm.flash import FlashRoute
from kvq.vllm.shard import Shard
from VLLM import vllm_testing as testing
from VLLM.layer_runner import Q_HEADS, converse

F16 = {"dtype": torch.float16}
SMALL_STEPS = {"drafts": 0, "engine": {"max_num_batched_tokens": 32}, **F16}


@pytest.fixture
def little_room(monkeypatch):
    """The workspace holds no more tokens than one chunk and its window."""
    monkeypatch.setattr("kvq.vllm.flash.DECODED_BYTES", 0)


@pytest.mark.parametrize(("chip", "layout"), [("gfx950", "soa"), ("gfx942", "aos")])
def test_prefills_go_to_flash_attention(runner, flash, chip, layout):
    running = runner(chip, layout, **F16).start()
    flash.clear()
    converse(running)
    assert flash == [21 + 5 + 33, (38 + 30) + 19 + 1]


def test_short_chunks_after_a_prefix_go_to_kvqs_own_kernels(runner, flash, monkeypatch):
    """That is for chunks of 24 tokens, as a KV head has two query heads."""
    monkeypatch.setattr("kvq.vllm.kernels.FASTER_THAN_FLASH", {"gfx950": 48})
    running = runner("gfx950", **F16).start()
    flash.clear()
    running.step([21, 5, 9], raw=[0, 1, 2])
    running.step([1, 24, 7], raw=[1, 2])
    assert flash == [21 + 5 + 9]
    running.step([1, 25, 7], raw=[1, 2])
    assert flash[1:] == [(29 + 25) + (16 + 7)]


def test_rocms_flash_attention_serves_too(runner, flash, monkeypatch):
    monkeypatch.setattr("vllm.platforms.interface.Platform.is_rocm", lambda _: True)
    monkeypatch.setattr(fa_utils, "get_flash_attn_version", None)
    config = kvq.Config("ultraquant_4bit", "aos", 64, 4, 2, 16, max_query_len=64, raw_chunk=True)
    FlashRoute(kvq.Config(**vars(config) | {"scale": 0.125}), Shard(), torch.device("cpu"))
    assert len(flash) > 3


@pytest.mark.parametrize("overestimate", [0, 40])
@pytest.mark.parametrize(
    "options",
    [{}, {"sinks": torch.tensor([3.0, 1, -2, 4]), "logits_soft_cap": 2.5, "scale": 0.3}],
    ids=["plain", "sinks"],
)
def test_a_long_prefix_is_decoded_in_pieces(runner, flash, little_room, options, overestimate):
    running = runner("gfx950", **SMALL_STEPS, **options).start()
    running.overestimate = overestimate
    flash.clear()
    for counts in ([20, 12], [30, 2], [9, 20], [31, 1]):
        running.step(counts, raw=[0, 1])
    assert max(flash) == 32
    if not overestimate:
        assert flash == [32, *(32, 18, 14), *(32, 27, 32, 2), *(32, 32, 26, 32, 3)]


def test_only_the_window_is_decoded(runner, flash, little_room):
    options = {"per_layer_sliding_window": 18, "sinks": torch.ones(Q_HEADS)}
    running = runner(**SMALL_STEPS, **options).start()
    running.step([32], raw=[0])
    running.step([30], raw=[0])
    # vLLM takes back the blocks that have left the window.
    running.table[0, :2] = running.table[1, 0]
    flash.clear()
    running.step([10, 5], raw=[0, 1])
    assert flash == [(17 + 10) + 5]


def test_a_layer_that_shares_a_cache_decodes_its_chunk_too(runner, flash):
    running = runner(**F16)
    sharer = running.add_layer("layers.1.attn", kv_sharing_target_layer_name="layers.0.attn")
    batch = running.start().step([20], raw=[0])
    running.qkv.normal_()
    output = running.forward(sharer, running.builder.build(0, batch), 20)
    testing.assert_attended(running.format, sharer, batch, *running.inputs(20), output, raw=())


@pytest.mark.parametrize("block", [-1, 36])
def test_a_bad_block_is_reported_and_never_read(runner, flash, block):
    running = runner("gfx950", **F16).start()
    running.step([20], raw=[0])
    running.table[0, 0] = block
    with pytest.raises(kvq.KvqError, match="slot_mapping"):
        running.step([20], raw=[0])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda output, lse: (output.zero_(), lse), "differs from the reference"),
        (lambda output, lse: (output, lse * 0), "differs from the reference"),
        (lambda output, lse: output[99], "flash attention failed: IndexError"),
    ],
)
def test_kvqs_own_kernels_replace_a_faulty_one(runner, flash, monkeypatch, log, fault, reason):
    varlen = fa_utils.flash_attn_varlen_func
    monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", lambda **o: fault(*varlen(**o)))
    running = runner().start()
    assert reason in log[-1]
    running.step([21, 5], raw=[0, 1])


def test_the_workspace_for_8192_tokens_of_24_heads_is_bounded(flash):
    sizes = {"max_query_len": 8192, "raw_chunk": True, "scale": 0.1}
    config = kvq.Config("turboquant_4bit_nc", "soa", 128, 24, 4, 16, **sizes)
    assert FlashRoute(config, Shard(), torch.device("cpu")).workspace_bytes <= 200 << 20
