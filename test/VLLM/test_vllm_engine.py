"""A whole engine generates, and the reference judges each step of its quantized layer."""

import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import LLM, SamplingParams

import kvq.torch
from kvq.formats import Format
from VLLM import vllm_testing as testing

PRESET, DRAFTS, NEW_TOKENS = "turboquant_4bit_nc", 2, 3
FORMAT = Format.preset(PRESET, "soa")


@pytest.fixture
def engine(tmp_path, monkeypatch, triton_on_the_cpu):
    monkeypatch.setenv("KVQ_VLLM_LAYOUT", FORMAT.layout)
    testing.load_plugins_as_on_an_mi355x()
    options = testing.engine_options(
        tmp_path,
        layers=3,
        kv_cache_dtype=PRESET,
        # Triton's interpreter has no bfloat16 arithmetic.
        dtype="float16",
        max_num_batched_tokens=32,
        # vLLM hands the kernels each of these as three blocks of 16.
        block_size=48,
        speculative_config={
            "method": "ngram",
            "num_speculative_tokens": DRAFTS,
            "prompt_lookup_max": 1,
        },
    )
    with kvq.torch.emulate("gfx950"):
        yield LLM(**options)


def test_an_engine_generates_with_chunked_prefill_and_speculation(engine):
    config = engine.llm_engine.vllm_config
    layers = list(config.compilation_config.static_forward_context.values())
    served = [type(layer.impl).__module__.startswith("kvq.") for layer in layers]
    assert served == [False, True, False], "vLLM keeps its boundary layers unquantized"

    assert layers[1].impl.settled.format == FORMAT

    torch.manual_seed(0)
    for weight in engine.apply_model(lambda model: list(model.parameters()))[0]:
        # vLLM's random weights are so small that every softmax would be flat.
        weight.data.normal_(*((1, 0.1) if weight.dim() == 1 else (0, 0.15)))

    # Whichever token follows has been seen before, so there is always a draft.
    prompts = [{"prompt_token_ids": tokens} for tokens in ([*range(8)], [*range(8)][::-1] * 5)]
    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, allowed_token_ids=[*range(8)], detokenize=False
    )
    with testing.judging(layers[1], DRAFTS) as judged:
        results = engine.generate(prompts, sampling, use_tqdm=False)
    steps = [list(map(len, runs)) for runs in judged]

    assert [len(result.outputs[0].token_ids) for result in results] == [NEW_TOKENS] * 2
    assert steps[0] == [8, 24]
    assert any(min(counts) <= DRAFTS + 1 < max(counts) for counts in steps), steps
    assert any(max(counts) == DRAFTS + 1 for counts in steps), steps


def test_a_checkpoint_with_a_large_key_bias_keeps_that_layer_unquantized(
    tmp_path, triton_on_the_cpu
):
    testing.load_plugins_as_on_an_mi355x()
    choices = {"kv_cache_dtype": PRESET, "dtype": "float16", "load_format": "auto"}
    options = testing.engine_options(tmp_path, layers=6, config={"attention_bias": True}, **choices)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(tmp_path, initializer_range=0.05)
    stock = AutoModelForCausalLM.from_config(config).eval()
    attention = stock.model.layers[2].self_attn
    # The rotary embedding barely turns these channels.
    attention.k_proj.bias.data.view(-1, 64)[:, [31, 63]] = 100
    attention.q_proj.bias.data.view(-1, 64)[:, :16] = 1
    stock.save_pretrained(tmp_path)

    engine = LLM(**options)
    layers = engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    assert [layer.kv_cache_dtype for layer in layers] == ["auto"] * 3 + [PRESET] + ["auto"] * 2
    prompt = [*range(3, 23)]
    sampling = SamplingParams(temperature=0, max_tokens=2, logprobs=5, detokenize=False)
    (result,) = engine.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    (output,) = result.outputs
    expected = stock(torch.tensor([[*prompt, output.token_ids[0]]])).logits[0, -1].log_softmax(0)
    for token, decoded in output.logprobs[1].items():
        assert decoded.logprob == pytest.approx(expected[token].item(), abs=0.02)


S, F = "sliding_attention", "full_attention"


@pytest.mark.parametrize(
    "layer_types",
    [[S, F] * 4, [S, S, S, F] * 2, [S] * 5 + [F] + [S] * 2],
    ids=["gpt-oss and gemma 2", "olmo 3", "gemma 3 27b"],
)
def test_a_model_with_sliding_layers_starts_and_generates(tmp_path, triton_on_the_cpu, layer_types):
    testing.load_plugins_as_on_an_mi355x()
    config = testing.GRANITE | {"layer_types": layer_types, "sliding_window": 16}
    choices = {"kv_cache_dtype": PRESET, "dtype": "float16", "kv_cache_memory_bytes": 1 << 22}
    options = testing.engine_options(tmp_path, 8, config, **choices)
    del options["block_size"]
    engine = LLM(**options)
    settled = engine.llm_engine.vllm_config
    layers = settled.compilation_config.static_forward_context.values()
    assert [layer.kv_cache_dtype for layer in layers] == ["auto"] * 2 + [PRESET] * 4 + ["auto"] * 2
    assert settled.cache_config.kv_cache_layout == "BLNHC"
    sampling = SamplingParams(temperature=0, max_tokens=2, logprobs=1, detokenize=False)
    (result,) = engine.generate({"prompt_token_ids": [*range(20)]}, sampling, use_tqdm=False)
    assert math.isfinite(result.outputs[0].cumulative_logprob)
