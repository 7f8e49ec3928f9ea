"""Tiny Transformers models with random weights on a PagedCache, on the cpu and on one GPU."""

import copy

import pytest
import torch
from transformers import AutoConfig, DynamicCache

from Hosts.paged_testing import (
    FEATURES,
    LENGTHS,
    ROUNDING,
    generate,
    on_kvq,
    prompts,
    small_model,
    stock_logits,
    worst_error,
)
from kvq.formats import Format
from kvq.transformers import PagedCache


class RoundedCache(DynamicCache):
    """The stock cache, holding BF16. A prompt sees its own rows unrounded."""

    def update(self, key, value, *arguments, **named):
        rounded = (rows.bfloat16().float() for rows in (key, value))
        cached = super().update(*rounded, *arguments, **named)
        return (key, value) if key.shape[2] > 1 else cached


@pytest.mark.parametrize("kind", FEATURES)
def test_bf16_generates_the_stock_logits_for_a_padded_batch(kind):
    stock = small_model(kind)
    model = on_kvq(stock)
    sequences, logits = generate(model, PagedCache(model.config, "bf16"), prompts(), 20)
    expected_sequences, expected = generate(stock, RoundedCache(config=stock.config), prompts(), 20)
    assert torch.equal(sequences, expected_sequences)
    # Here and there, f32's last bit decides which way a number rounds.
    assert worst_error(logits, expected) <= ROUNDING / 4


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("raw_prefill", [True, False])
def test_a_prompt_may_come_in_chunks(kind, raw_prefill):
    stock = small_model(kind)
    model = on_kvq(stock)
    cache = PagedCache(model.config, "bf16", raw_prefill=raw_prefill)
    sequences, logits = generate(model, cache, prompts(), 2, prefill_chunk_size=18)
    assert worst_error(logits, stock_logits(stock, sequences, LENGTHS, 2)) <= ROUNDING


@pytest.mark.filterwarnings("ignore:.*spills:kvq.CompileWarning")
@pytest.mark.parametrize(("kind", "layers"), [("gemma2", "sliding"), ("gpt_oss", "full")])
def test_gpu_kernels_generate_the_stock_logits(kind, layers, gpu):
    """The model is in f16, whose own rounding is less than the cache's."""
    stock = small_model(kind, layer_types=[f"{layers}_attention"] * 2).half().float()
    model = on_kvq(stock, gpu, torch.float16)
    sequences, logits = generate(model, PagedCache(model.config, "bf16"), prompts(device=gpu), 3)
    assert worst_error(logits, stock_logits(stock, sequences, LENGTHS, 3)) <= 2 * ROUNDING


def test_only_a_raw_prefill_escapes_quantization():
    stock = small_model()
    model, inputs = on_kvq(stock), prompts([20])
    raw, cached = (
        model(
            **inputs,
            cache=PagedCache(model.config, "ultraquant_4bit", boundary_layers=0, raw_prefill=raw),
        ).logits
        for raw in (True, False)
    )
    expected = stock(**inputs).logits
    assert worst_error(raw, expected) <= 1e-5
    assert worst_error(cached, expected) > 10 * ROUNDING


def tensors_in(value, seen):
    if isinstance(value, torch.Tensor):
        return [value]
    if id(value) in seen:
        return []
    seen.add(id(value))
    if isinstance(value, list | tuple):
        members = value
    else:
        members = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return [tensor for member in members for tensor in tensors_in(member, seen)]


def test_the_cache_holds_only_packed_bytes_and_no_padding():
    model = on_kvq(small_model(num_hidden_layers=3))
    cache = PagedCache(model.config, "ultraquant_4bit", boundary_layers=1)
    generate(model, cache, prompts(), 2)
    # 38, 6 and 17 tokens take 3, 1 and 2 blocks.
    assert [layer.blocks.shape for layer in cache.layers] == [(6, 16, 2, n) for n in (256, 68, 256)]
    assert cache.layers[1].format == Format.preset("ultraquant_4bit", "soa")
    held = tensors_in(cache, set())
    assert not any(tensor.is_floating_point() for tensor in held)
    assert 0 < sum(t.untyped_storage().nbytes() for t in held) - cache.nbytes < 256


def test_a_sliding_layer_reuses_its_blocks():
    model = on_kvq(small_model("gemma2"))
    cache = PagedCache(model.config, "bf16")
    generate(model, cache, prompts([70]), 40)
    assert [len(layer.blocks) for layer in cache.layers] == [2, 7]


def test_a_cache_can_be_continued_copied_and_reset():
    model = on_kvq(small_model())
    cache = PagedCache(model.config, "ultraquant_4bit", boundary_layers=0)
    sequences, whole = generate(model, cache, prompts(), 6)
    cache.reset()
    assert cache.nbytes == 0
    start, _ = generate(model, cache, prompts(), 3)
    mask = torch.nn.functional.pad(prompts()["attention_mask"], (0, 3), value=1)
    for each in (copy.deepcopy(cache), cache):
        continued, rest = generate(model, each, {"input_ids": start, "attention_mask": mask}, 3)
        assert torch.equal(continued, sequences)
        assert torch.equal(rest, whole[:, 3:])


def test_refusal_of_attention_weights():
    model = on_kvq(small_model())
    with pytest.raises(ValueError, match="expected output_attentions=False"):
        generate(model, PagedCache(model.config, "bf16"), prompts([20]), 3, output_attentions=True)


def test_refusal_of_a_model_on_another_attention():
    stock = small_model()
    with pytest.raises(ValueError, match="implementation 'kvq', got 'eager'"):
        generate(stock, PagedCache(stock.config, "bf16"), prompts(), 1)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("deepseek_v32", {}, "got 'indexed_attention'"),
        ("deepseek_v3", {"calibration": "unread"}, r"no calibration with latent attention"),
        ("llama", {"format": "fp8_ds_mla"}, "got a latent's, fp8_ds_mla"),
        ("llama4_text", {}, "got 'chunked_attention'"),
        ("t5", {}, "expected a decoder-only model, got t5"),
        ("llama", {"format": "q4"}, "got 'q4'"),
        ("llama", {"block_size": 0}, "at least 1, got 0"),
        ("llama", {"boundary_layers": -1}, "at least 0, got -1"),
    ],
)
def test_refusals_of_configurations(kind, options, message):
    with pytest.raises(ValueError, match=message):
        PagedCache(AutoConfig.for_model(kind), **{"format": "bf16"} | options)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("diffllama", {}, "got a call of chunk .* own code reads them after caching"),
        ("llama", {"is_causal": False}, "got a bidirectional LlamaAttention"),
        ("gemma", {"use_bidirectional_attention": True}, "got a bidirectional GemmaAttention"),
        ("llama", {"attention_dropout": 0.5}, "no attention dropout, got 0.5"),
    ],
)
def test_refusals_of_other_attention(kind, changes, message):
    model, inputs = on_kvq(small_model(kind, **changes)).train(), prompts([20])
    with pytest.raises(ValueError, match=message):
        model(**inputs, cache=PagedCache(model.config, "bf16"))
