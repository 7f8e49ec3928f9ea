"""Tiny Transformers models with random weights on a PagedCache, on the cpu and on one GPU."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from kvq.formats import Format
from kvq.transformers import PagedCache

SIZES = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    # Large enough that attention is far from uniform.
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
WINDOW = 12
FEATURES = {
    "llama": {},
    "gpt2": {"num_attention_heads": 2, "scale_attn_by_inverse_layer_idx": True},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 1, "num_experts_per_tok": 1},
    "mistral": {"sliding_window": WINDOW},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_only_layers": [0, 1],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    },
}
LENGTHS = [37, 5, 16]
# BF16 rounds a key or a value by up to 2^-8 of itself.
ROUNDING = 2**-7


def tiny_model(kind="llama", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | FEATURES.get(kind, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.uniform_(parameter, 1, 4)
    return model.eval()


def on_kvq(model, device="cpu", dtype=torch.float32):
    model = copy.deepcopy(model).to(device, dtype)
    model.set_attn_implementation("kvq")
    return model


def prompts(lengths=LENGTHS, device="cpu"):
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, 128, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.long().to(device)}


def generate(model, cache, inputs, new_tokens, **options):
    output = model.generate(
        **inputs,
        cache=cache,
        max_new_tokens=new_tokens,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return output.sequences.cpu(), torch.stack(output.logits, dim=1).cpu()


def stock_logits(model, sequences, lengths, new_tokens):
    """For each generated token, from its sequence alone and with no cache."""
    alone = (
        row[None, -length - new_tokens : -1] for row, length in zip(sequences, lengths, strict=True)
    )
    return torch.cat([model(row, use_cache=False).logits[:, -new_tokens:] for row in alone])


def worst_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


class RoundedCache(DynamicCache):
    """The stock cache, holding BF16. A prompt sees its own rows unrounded."""

    def update(self, key, value, *arguments, **named):
        rounded = (rows.bfloat16().float() for rows in (key, value))
        cached = super().update(*rounded, *arguments, **named)
        return (key, value) if key.shape[2] > 1 else cached


@pytest.mark.parametrize("kind", FEATURES)
def test_bf16_generates_the_stock_logits_for_a_padded_batch(kind):
    stock = tiny_model(kind)
    model = on_kvq(stock)
    sequences, logits = generate(model, PagedCache(model.config, "bf16"), prompts(), 20)
    expected_sequences, expected = generate(stock, RoundedCache(config=stock.config), prompts(), 20)
    assert torch.equal(sequences, expected_sequences)
    # Here and there, f32's last bit decides which way a number rounds.
    assert worst_error(logits, expected) <= ROUNDING / 4


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("raw_prefill", [True, False])
def test_a_prompt_may_come_in_chunks(kind, raw_prefill, monkeypatch):
    # Padding and the blocks that a window has freed are no fault.
    monkeypatch.setenv("KVQ_CHECKED", "1")
    stock = tiny_model(kind)
    model = on_kvq(stock)
    cache = PagedCache(model.config, "bf16", raw_prefill=raw_prefill)
    sequences, logits = generate(model, cache, prompts(), 2, prefill_chunk_size=18)
    assert worst_error(logits, stock_logits(stock, sequences, LENGTHS, 2)) <= ROUNDING


@pytest.mark.filterwarnings("ignore:.*spills:kvq.CompileWarning")
@pytest.mark.parametrize(("kind", "layers"), [("gemma2", "sliding"), ("gpt_oss", "full")])
def test_gpu_kernels_generate_the_stock_logits(kind, layers, gpu):
    """The model is in f16, whose own rounding is less than the cache's."""
    stock = tiny_model(kind, layer_types=[f"{layers}_attention"] * 2).half().float()
    model = on_kvq(stock, gpu, torch.float16)
    sequences, logits = generate(model, PagedCache(model.config, "bf16"), prompts(device=gpu), 3)
    assert worst_error(logits, stock_logits(stock, sequences, LENGTHS, 3)) <= 2 * ROUNDING


def test_padding_may_be_anywhere_without_a_window():
    stock = tiny_model()
    model, inputs = on_kvq(stock), prompts([20, 20])
    inputs["attention_mask"][0, 15:] = inputs["attention_mask"][1, 3:9] = 0
    real = inputs["attention_mask"].bool()
    logits = model(**inputs, cache=PagedCache(model.config, "bf16")).logits
    assert worst_error(logits[real], stock(**inputs).logits[real]) <= ROUNDING


def test_only_a_raw_prefill_escapes_quantization():
    stock = tiny_model()
    model, inputs = on_kvq(stock), prompts([20])
    raw, cached = (
        model(**inputs, cache=PagedCache(model.config, "ultraquant_4bit", raw_prefill=raw)).logits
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
    model = on_kvq(tiny_model(num_hidden_layers=3))
    cache = PagedCache(model.config, "ultraquant_4bit", boundary_layers=1)
    generate(model, cache, prompts(), 2)
    # 38, 6 and 17 tokens take 3, 1 and 2 blocks.
    assert [layer.blocks.shape for layer in cache.layers] == [(6, 16, 2, n) for n in (256, 68, 256)]
    assert cache.layers[1].format == Format.preset("ultraquant_4bit", "soa")
    held = tensors_in(cache, set())
    assert not any(tensor.is_floating_point() for tensor in held)
    assert 0 < sum(t.untyped_storage().nbytes() for t in held) - cache.nbytes < 256


def test_a_sliding_layer_reuses_its_blocks():
    model = on_kvq(tiny_model("gemma2"))
    cache = PagedCache(model.config, "bf16")
    generate(model, cache, prompts([70]), 40)
    assert [len(layer.blocks) for layer in cache.layers] == [2, 7]


def test_a_cache_can_be_continued_copied_and_reset():
    model = on_kvq(tiny_model())
    cache = PagedCache(model.config, "ultraquant_4bit")
    sequences, whole = generate(model, cache, prompts(), 6)
    cache.reset()
    assert cache.nbytes == 0
    start, _ = generate(model, cache, prompts(), 3)
    mask = torch.nn.functional.pad(prompts()["attention_mask"], (0, 3), value=1)
    for each in (copy.deepcopy(cache), cache):
        continued, rest = generate(model, each, {"input_ids": start, "attention_mask": mask}, 3)
        assert torch.equal(continued, sequences)
        assert torch.equal(rest, whole[:, 3:])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_beams": 2}, NotImplementedError, "does not support beam search"),
        ({"prompt_lookup_num_tokens": 2}, ValueError, "a cache that can be cropped"),
        ({"output_attentions": True}, ValueError, "expected output_attentions=False"),
    ],
)
def test_refusals_of_ways_to_generate(options, error, message):
    model = on_kvq(tiny_model())
    with pytest.raises(error, match=message):
        generate(model, PagedCache(model.config, "bf16"), prompts([20]), 3, **options)


@pytest.mark.parametrize("method", ["crop", "batch_repeat_interleave", "batch_select_indices"])
def test_refusals_of_edits(method):
    with pytest.raises(NotImplementedError, match="a PagedCache cannot"):
        getattr(PagedCache(AutoConfig.for_model("llama"), "bf16"), method)(1)


def test_refusals_of_one_half_without_the_other():
    stock = tiny_model()
    with pytest.raises(ValueError, match="implementation 'kvq', got 'eager'"):
        generate(stock, PagedCache(stock.config, "bf16"), prompts(), 1)
    with pytest.raises(ValueError, match="Pass cache=PagedCache"):
        generate(on_kvq(stock), None, prompts(), 1)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("deepseek_v3", {}, r"got latent attention \(MLA\)"),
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
    ("mask", "message"),
    [
        (torch.ones(1, 1, 1, 21), r"\[batch, positions\], got torch.Size\(\[1, 1, 1, 21\]\)"),
        (torch.ones(1, 5), r"shape \(1, 21\), got \(1, 5\)"),
        (torch.ones(2, 21), "batch of 1, got 2"),
        (torch.tensor([[0] * 3 + [1] * 18]), r"keep the \[20\] cached tokens, got \[17\]"),
        (torch.tensor([[1] * 20 + [0]]), "got only padding"),
    ],
)
def test_refusals_of_masks(mask, message):
    model = on_kvq(tiny_model())
    cache = PagedCache(model.config, "bf16")
    model(**prompts([20]), cache=cache)
    with pytest.raises(ValueError, match=message):
        model(torch.ones(len(mask), 1, dtype=torch.long), attention_mask=mask, cache=cache)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("mistral", {}, "no padding between tokens under a sliding window"),
        ("diffllama", {}, "A model that changes them after caching"),
        ("llama", {"is_causal": False}, "expected a causal mask"),
        ("llama", {"attention_dropout": 0.5}, "no attention dropout, got 0.5"),
    ],
)
def test_refusals_of_other_attention(kind, changes, message):
    model, inputs = on_kvq(tiny_model(kind, **changes)).train(), prompts([20])
    inputs["attention_mask"][0, 4] = 0
    with pytest.raises(ValueError, match=message):
        model(**inputs, cache=PagedCache(model.config, "bf16"))
