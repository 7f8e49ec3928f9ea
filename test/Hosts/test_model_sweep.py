"""kvq-compile --model on each type of Transformers, against what that type's own classes do.

This runs a sample, and scripts/sweep-models every type.
"""

import copy
import re

import pytest
import torch

from Hosts.observed_attention import TOKENS, has_key_bias, observe
from Hosts.tiny_models import CAUSAL_TYPES, WINDOW, tiny_fields, tiny_model
from kvq import CompileError
from kvq.models import plan

SAMPLE = [
    "deepseek_v3",
    "gemma2",
    "gemma3n_text",
    "gpt2",
    "jetmoe",
    "mimo_v2_flash",
    "nemotron_h",
    "qwen2",
]
DECODERS_OF_MULTIMODAL = ["glm4v_moe_text", "glm4v_text", "qwen2_5_vl_text", "qwen2_vl_text"]
DECODERS_OF_MULTIMODAL += ["qwen3_vl_moe_text", "qwen3_vl_text", "step3p5"]
TYPES = CAUSAL_TYPES + DECODERS_OF_MULTIMODAL

pytestmark = pytest.mark.filterwarnings("ignore::kvq.CompileWarning")

# These scale the query before the product. With kvq, a host passes it as it was.
SCALE_THE_QUERY = ("opt", "xglm")
# These have a window that only their cache applies, or that their released models leave unset.
NO_WINDOW = {"minimax": None, "moshi": 512, "nemotron_h": None}

ALTERNATING = ["sliding_attention", "full_attention"] * 3
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "mscale_all_dim": 0.7}
# Each goes to every type, whether its class reads those keys or not.
PROBES = [
    {"head_dim": 64},
    {"num_key_value_heads": 1},
    {"num_attention_heads": 2},
    {"sliding_window": WINDOW - 5, "use_sliding_window": True, "max_window_layers": 3},
    {"sliding_window": WINDOW, "use_sliding_window": True, "layer_types": ALTERNATING},
    {"sliding_window": None},
    {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 20},
    {"query_pre_attn_scalar": 20},
    {"attention_multiplier": 0.3},
    {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    {"num_kv_shared_layers": 2, "layer_types": ALTERNATING},
    {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    {"attention_other_setting": {"num_attention_heads": 6}},
    {"num_attention_heads_per_layer": [4, 6, 8, 4, 4, 2]},
    {"multi_query": False, "new_decoder_architecture": True, "num_kv_heads": 2},
    {"attention_chunk_size": None},
    {"kv_lora_rank": 64, "qk_nope_head_dim": 16, "rope_parameters": YARN},
    *(
        dict.fromkeys(("attention_bias", "qkv_bias", "use_qkv_bias", "use_bias", "bias"), is_on)
        for is_on in (False, True)
    ),
]


def planned(fields):
    return plan(fields, "bf16", dtype="bf16", max_query_len=1)


def refusal_of(fields):
    try:
        planned(fields)
    except CompileError as error:
        return error.diagnostics[0].message
    return None


def weights_of(products, window=None, scale=1.0, soft_cap=None):
    logits = products.double() * scale
    if soft_cap:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    distance = torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)
    is_seen = (distance >= 0) & (distance < (window or TOKENS))
    return logits.masked_fill(~is_seen, -torch.inf).softmax(-1)


def without_sinks(weights):
    return weights.double() / weights.sum(-1, keepdim=True)


def reads_heads_in_groups(seen):
    group = len(seen.key_of_each_query_head) // len(seen.key)
    # One KV head may be broadcast instead.
    return torch.equal(seen.key.repeat_interleave(group, 0), seen.key_of_each_query_head)


def assert_plan_is_true(fields, model, observed):
    model_type = fields["model_type"]
    layers = planned(fields).layers
    if "mlp" in fields.get("layer_types", ()) and model_type == "dory":
        # Its saved config counts each layer's MLP as a layer.
        layers = layers[::2]
    assert [i for i, layer in enumerate(layers) if layer.decode] == sorted(observed)
    parameters = [name for name, _ in model.named_parameters()]
    for index, seen in observed.items():
        layer, config = layers[index], layers[index].decode
        sizes = config.format.channels(config.head_dim, config.value_dim)
        # With MLA, Transformers caches the latent as its key, and the RoPE part as its value.
        cached = (seen.value, seen.key) if config.latent else (seen.key, seen.value)
        assert [(config.kv_heads, TOKENS, size) for size in sizes] == [x.shape for x in cached]
        assert config.q_heads == len(seen.weights)
        assert config.latent or reads_heads_in_groups(seen)
        assert config.sparse == (config.latent and has_field(model, "^index_topk"))
        owner = min(i for i, other in observed.items() if torch.equal(other.key, seen.key))
        assert layer.cache_of == (None if owner == index else owner)
        assert config.sinks == any(re.search(rf"\.{index}\..*sinks$", f".{n}") for n in parameters)
        assert config.sinks or torch.allclose(seen.weights.sum(-1), torch.ones(()))
        scale = 1 if model_type in SCALE_THE_QUERY else config.scale or config.head_dim**-0.5
        expected = weights_of(seen.products, config.window, scale, config.soft_cap)
        torch.testing.assert_close(without_sinks(seen.weights), expected, rtol=1e-3, atol=1e-5)

    guarded = plan(fields, "fp8", dtype="bf16", max_query_len=1).layers
    assert {layer.skipped for layer in guarded if layer.decode} == {has_key_bias(model)}


def has_weight(model, pattern):
    return any(re.search(pattern, name) for name, _ in model.named_modules())


def has_field(model, pattern):
    fields = model.config.get_text_config().to_dict()
    return any(value and re.search(pattern, f"{key}={value}") for key, value in fields.items())


def is_not_causal(model):
    return any(seen.weights.triu(1).any() for seen in observe(model).values())


# A phrase of each refusal, and what shows it to be true of a model.
REASONS = {
    "sliding latent": lambda model: has_field(model, "kv_lora") and has_field(model, "sliding_at"),
    "cross-attention": lambda model: (
        has_weight(model, "encoder_attn|cross_attn") or has_field(model, "cross_attention_layers")
    ),
    "no KV cache": lambda model: not observe(model),
    "not causal": lambda model: has_field(model, "prefix_lm|attn_type=bi") or is_not_causal(model),
    "bias to its logits": lambda model: (
        hasattr(model.base_model, "build_alibi_tensor")
        or has_field(model, "'alibi': True|position_bias|rel_extent|keep_window_size")
    ),
    "sparse or compressed": lambda model: has_field(model, "index|block_sparse|lsh_"),
    "fixed chunks": lambda model: has_field(model, "chunked_attention"),
    "differential": lambda model: has_field(model, "lambda_std_dev"),
    "in turn": lambda model: not all(map(reads_heads_in_groups, observe(model).values())),
}


def assert_refused_truly(message, model):
    reasons = [is_true for phrase, is_true in REASONS.items() if phrase in message]
    assert len(reasons) == 1, message
    assert reasons[0](model), message


def test_a_tiny_model_is_planned_as_it_runs_or_is_refused_truly(model_type):
    changes = {"sliding_window": NO_WINDOW[model_type]} if model_type in NO_WINDOW else {}
    fields, model = tiny_fields(model_type, **changes), tiny_model(model_type, **changes)
    if message := refusal_of(fields):
        assert_refused_truly(message, model)
        assert_refused_truly(refusal_of(model.config.to_dict()), model)
        return
    observed = observe(model)
    assert_plan_is_true(fields, model, observed)
    assert_plan_is_true(model.config.to_dict(), model, observed)


def test_no_key_is_misread(model_type):
    base = {"sliding_window": NO_WINDOW[model_type]} if model_type in NO_WINDOW else {}
    for probe in PROBES:
        changes = copy.deepcopy(base | probe)
        fields = copy.deepcopy(tiny_fields(model_type, **changes))
        if refusal_of(fields) or (model_type == "moshi" and "sliding_window" in probe):
            continue
        # Transformers makes this swap when it loads a file.
        is_ministral = model_type == "mistral" and "layer_types" in probe
        try:
            model = tiny_model("ministral" if is_ministral else model_type, **changes)
            observed = observe(model)
        except Exception:  # Transformers has no such model, and says so in many ways.
            continue
        try:
            assert_plan_is_true(fields, model, observed)
            assert_plan_is_true(model.config.to_dict(), model, observed)
        except (AssertionError, CompileError) as error:
            error.add_note(f"with {probe}")
            raise
