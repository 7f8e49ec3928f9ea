"""Engines with a calibrated cache, with Octave, and with their user's formats."""

import contextlib
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import LLM, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.attention.ops import rocm_octave

import kvq.torch
from kvq.calibrate import calibrate
from kvq.formats import Format
from kvq.vllm.options import Options
from VLLM import vllm_testing as testing
from VLLM.layer_runner import converse

OCTAVES = ("octave_k3v4", "octave_k3v3", "octave_k3v3_compact")
MODEL = {"attention_bias": True, "max_position_embeddings": 256}
DRAFTS = 2


def checkpoint(folder, layers, bias=0, **choices):
    """Gives an engine's options, and the stock model."""
    testing.load_plugins_as_on_an_mi355x()
    choices = {"dtype": "float16", "load_format": "auto", "kv_cache_dtype": "kvq_4bit"} | choices
    options = testing.engine_options(folder, layers, MODEL, **choices)
    del options["block_size"]
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder, initializer_range=0.1)
    stock = AutoModelForCausalLM.from_config(config).eval()
    stock.model.layers[0].self_attn.k_proj.bias.data.view(-1, 64)[:, [28, 60]] = bias
    stock.save_pretrained(folder)
    return options, stock


def with_calibration(options, stock, folder):
    calibrate(stock, torch.randint(128, (4, 128))).save(folder / "calibration")
    return options | {"additional_config": {"kvq": {"calibration": str(folder / "calibration")}}}


def layers_of(engine):
    return list(engine.llm_engine.vllm_config.compilation_config.static_forward_context.values())


def generate(engine, prompts, tokens):
    sampling = SamplingParams(
        temperature=0, max_tokens=tokens, allowed_token_ids=[*range(8)], detokenize=False
    )
    return engine.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)


SPECULATION = {"method": "ngram", "num_speculative_tokens": DRAFTS, "prompt_lookup_max": 1}


@pytest.mark.parametrize("chip", ["gfx950", "cpu"])
def test_raw_tokens_survive_prefix_caching_rollback_and_preemption(
    tmp_path, request, triton_on_the_cpu, chip
):
    if chip == "cpu":
        request.getfixturevalue("flash")
    # One block is vLLM's null block. The other three cannot hold two sequences of two.
    choices = {"speculative_config": SPECULATION, "num_gpu_blocks_override": 4}
    options, stock = checkpoint(tmp_path, 1, bias=30, enable_prefix_caching=True, **choices)
    with contextlib.nullcontext() if chip == "cpu" else kvq.torch.emulate(chip):
        engine = LLM(**with_calibration(options, stock, tmp_path))
        (layer,) = layers_of(engine)
        assert layer.impl.settled.format.rope == "halves"
        assert layer.kv_cache.shape[1:] == (2, 128, 72)
        long = [*range(8)] * 17
        with testing.judging(layer, DRAFTS) as steps:
            generate(engine, [long], 2)
            (again,) = generate(engine, [long], 2)
            assert again.num_cached_tokens == 128
            scheduler = engine.llm_engine.engine_core.engine_core.scheduler
            with mock.patch.object(
                scheduler, "_preempt_request", wraps=scheduler._preempt_request
            ) as preempt:
                generate(engine, [long[1:121], long[2:122]], 50)
    runs = [run for step in steps for run in step]
    assert any(len(run) == DRAFTS + 1 for run in runs), "nothing was drafted"
    assert preempt.called


@pytest.mark.parametrize("first", ["auto", "kvq_4bit"])
def test_a_large_key_bias_needs_a_calibration(tmp_path, triton_on_the_cpu, first):
    options, stock = checkpoint(tmp_path, 2, bias=100, max_logprobs=-1)
    engine = LLM(**options if first == "auto" else with_calibration(options, stock, tmp_path))
    assert [layer.kv_cache_dtype for layer in layers_of(engine)] == [first, "kvq_4bit"]
    prompt = [(7 * i + i // 5) % 128 for i in range(100)]
    sampling = SamplingParams(
        temperature=0, max_tokens=2, allowed_token_ids=[7], logprobs=-1, detokenize=False
    )
    (result,) = engine.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    actual = torch.tensor([result.outputs[0].logprobs[1][token].logprob for token in range(128)])
    expected = stock(torch.tensor([[*prompt, 7]])).logits[0, -1].log_softmax(0)
    assert (expected.exp() * (expected - actual)).sum() < 0.01


def test_each_layer_has_its_own_format_and_page(tmp_path, triton_on_the_cpu):
    wide = "#kvq.format<key = #kvq.uniform<bits = 8>, value = #kvq.uniform<bits = 4>, layout = aos>"
    formats = {"kvq": {"formats": [wide, None, "kvq_3bit", "octave_k3v3"]}}
    choices = {"kv_cache_dtype": "kvq_custom", "additional_config": formats}
    options, _ = checkpoint(tmp_path, 4, kv_cache_memory_bytes=1 << 21, **choices)
    engine = LLM(**options)
    layers = layers_of(engine)
    assert layers.pop(1).kv_cache_dtype == "auto"
    assert [layer.kv_cache.shape[3] for layer in layers] == [104, 54, 60]
    with (
        testing.judging(layers[0], DRAFTS),
        testing.judging(layers[1], DRAFTS),
        testing.judging(layers[2], DRAFTS) as steps,
    ):
        generate(engine, [[*range(70)], [*range(5)]], 2)
    assert len(steps) > 2


def test_the_calibration_of_another_model_is_refused(tmp_path):
    options, stock = checkpoint(tmp_path, 1)
    stock.model.layers[0].self_attn.k_proj.weight.data *= 1.1
    with pytest.raises(ValueError, match="is for another model: expected layer 0's key weights"):
        LLM(**with_calibration(options, stock, tmp_path))


@pytest.mark.parametrize(
    ("cache_type", "given", "message"),
    [
        ("kvq_4bit", {"format": "fp8"}, "expected an object with keys among"),
        ("kvq_4bit", {"formats": "fp8"}, "expected --kv-cache-dtype kvq_custom with formats"),
        ("kvq_4bit", {"calibration": "missing"}, "No such file.*missing"),
        ("kvq_custom", {}, "expected formats for kvq_custom.* got null"),
        ("kvq_custom", {"formats": ["fp8"]}, "for each of 2 layers, got 1"),
        ("kvq_custom", {"formats": ["fp8", "fp9"]}, "format 1: .*fp9"),
    ],
)
def test_bad_options_are_refused(tmp_path, cache_type, given, message):
    testing.load_plugins_as_on_an_mi355x()
    options = testing.engine_options(tmp_path, 2, additional_config={"kvq": given})
    with pytest.raises(ValueError, match=message):
        Options.of(EngineArgs(**options).create_engine_config(), cache_type)


@pytest.mark.parametrize(
    ("given", "written"), [({}, "ultraquant_4bit_wide"), ({"formats": "ultraquant_4bit"}, None)]
)
def test_ultraquant_is_written_with_the_wider_scale(runner, given, written):
    layer = runner(preset="ultraquant_4bit", engine={"additional_config": {"kvq": given}})
    assert layer.format == Format.preset(written or "ultraquant_4bit", "aos")


@pytest.mark.parametrize("preset", OCTAVES)
def test_octave_in_a_layer(runner, preset):
    layer = runner("gfx942", preset=preset, head_size=128).start()
    converse(layer)
    with set_current_vllm_config(layer.config):
        theirs = rocm_octave.OctaveFormat.from_cache_dtype(preset, 128, 128)
    assert layer.spec.state_content_bytes == theirs.slot_bytes


@pytest.mark.parametrize("chip", ["cpu", "gfx942", "gfx950"])
@pytest.mark.parametrize(("head_dim", "rope_channels"), [(256, 64), (128, 128)])
@pytest.mark.parametrize("preset", OCTAVES)
def test_octave_has_the_bytes_of_vllms_reference(preset, head_dim, rope_channels, chip):
    torch.manual_seed(0)
    key, value = (torch.randn(2, 32, 2, head_dim) * torch.rand(2, 32, 2, 1) * 9).bfloat16()
    key[3], value[5] = 0, 0
    theirs = rocm_octave.OctaveFormat.from_cache_dtype(preset, head_dim, rope_channels)
    expected = rocm_octave.reference_quantize(key, value, theirs)
    text = str(Format.preset(preset, "aos", head_dim, rope_channels))
    cache, slots = torch.zeros(2, 16, *expected.shape[1:], dtype=torch.uint8), torch.arange(32)
    with contextlib.nullcontext() if chip == "cpu" else kvq.torch.emulate(chip):
        torch.ops.kvq.store_(cache, key, value, slots, text)
        decoded = torch.ops.kvq.load(expected.view_as(cache), slots, text, head_dim)
    # A scale is a float32 sum, whose order PyTorch leaves open, rounded to 16 bits.
    (codes, scales), (their_codes, their_scales) = (
        each.tensor_split([theirs.off_scales], dim=2) for each in (cache.flatten(0, 1), expected)
    )
    assert torch.equal(codes, their_codes)
    steps = scales.contiguous().view(torch.int16) - their_scales.contiguous().view(torch.int16)
    assert steps.abs().sum() <= 1
    for own, other in zip(decoded, rocm_octave.reference_dequantize(expected, theirs), strict=True):
        torch.testing.assert_close(own, other, atol=1e-4, rtol=1e-4)
