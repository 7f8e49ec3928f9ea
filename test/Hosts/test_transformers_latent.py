"""A tiny DeepSeek-V3 on a PagedCache of its latents."""

import copy

import pytest
import torch
from transformers import DynamicCache

from Hosts.paged_testing import (
    LENGTHS,
    ROUNDING,
    forced_logits,
    generate,
    on_kvq,
    prompts,
    small_deepseek,
    small_model,
    stock_logits,
    worst_error,
)
from kvq.formats import Format
from kvq.transformers import PagedCache
from latent_accuracy import measure


class DecodedCache(DynamicCache):
    """The stock cache, holding what a format's bytes decode to. A prompt sees itself as it is."""

    def __init__(self, config, cache_format):
        super().__init__(config=config)
        self.format = cache_format

    def update(self, latent, rope, *arguments, **named):
        batch, _, count, rank = latent.shape
        sizes, slots = (rank + rope.shape[3], rank), torch.arange(batch * count)
        blocks = torch.zeros(len(slots), 1, 1, self.format.slot_bytes(*sizes), dtype=torch.uint8)
        rows = (each.reshape(len(slots), 1, -1) for each in (rope, latent))
        torch.ops.kvq.store_(blocks, *rows, slots, str(self.format))
        decoded = torch.ops.kvq.load(blocks, slots, str(self.format), sizes[0], value_dim=rank)
        rows = (each.view(batch, 1, count, -1) for each in reversed(decoded))
        cached = super().update(*rows, *arguments, **named)
        return (latent, rope) if count > 1 else cached


@pytest.mark.parametrize("preset", ["turboquant_4bit_nc", "fp8_ds_mla", "nvfp4_ds_mla"])
def test_absorbed_attention_is_the_stock_attention_to_the_decoded_latents(preset):
    stock, cache_format = small_deepseek(), Format.preset(preset, "soa", latent=True)
    model = on_kvq(stock)
    logits, _, cache = forced_logits(model, prompts(), PagedCache(model.config, preset), 6)
    expected = forced_logits(stock, prompts(), DecodedCache(stock.config, cache_format), 6)[0]
    assert worst_error(logits, expected) <= ROUNDING / 4
    assert {layer.blocks.shape[2:] for layer in cache.layers} == {
        (1, cache_format.slot_bytes(128 + 32, 128))
    }


@pytest.mark.parametrize("raw_prefill", [True, False])
def test_a_prompt_may_come_in_chunks(raw_prefill):
    stock = small_deepseek()
    model = on_kvq(stock)
    cache = PagedCache(model.config, "bf16", raw_prefill=raw_prefill)
    sequences, logits = generate(model, cache, prompts(), 2, prefill_chunk_size=18)
    assert worst_error(logits, stock_logits(stock, sequences, LENGTHS, 2)) <= ROUNDING


def test_gpu_kernels_generate_the_stock_logits(gpu):
    stock = small_deepseek().half().float()
    model = on_kvq(stock, gpu, torch.float16)
    sequences, logits = generate(model, PagedCache(model.config, "bf16"), prompts(device=gpu), 3)
    assert worst_error(logits, stock_logits(stock, sequences, LENGTHS, 3)) <= 2 * ROUNDING


def test_raw_tokens_keep_a_short_text_unquantized():
    stock = small_deepseek()
    model, lengths = on_kvq(stock), [9, 3]
    sequences, logits = generate(model, PagedCache(model.config, "kvq_4bit"), prompts(lengths), 3)
    assert worst_error(logits, stock_logits(stock, sequences, lengths, 3)) <= ROUNDING


def test_the_study_of_projected_latents_ranks_formats_by_their_bits():
    model, windows = small_model(), prompts([40] * 4)["input_ids"]
    # At full rank the projection changes nothing.
    rows = measure(model, windows.repeat(1, 4), 256, ["fp8_ds_mla", "turboquant_3bit_nc"])
    original, exact, eight, three = (scores[0].divergence for _, _, scores in rows)
    assert abs(original) < 1e-4
    assert exact == 0 < 10 * eight < three


def test_another_attention_is_refused():
    stock = small_deepseek()
    with pytest.raises(ValueError, match="implementation 'kvq', got 'eager'"):
        generate(stock, PagedCache(stock.config, "bf16"), prompts(), 1)
    # This config says nothing of the model. A first pass needs no cache, and is right.
    cache = PagedCache(copy.deepcopy(on_kvq(stock).config), "bf16")
    with pytest.raises(ValueError, match="latents to reach the attention 'kvq', got another"):
        generate(stock, cache, prompts(), 2)


def test_heads_that_are_not_linear_in_the_latent_are_refused():
    model = on_kvq(small_deepseek())
    attention = model.model.layers[1].self_attn
    attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj, torch.nn.Tanh())
    with pytest.raises(ValueError, match="linear in the cached latent"):
        generate(model, PagedCache(model.config, "bf16"), prompts(), 1)
