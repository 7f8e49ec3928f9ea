"""What the tests of kvq.transformers share."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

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


def small_model(kind="llama", **changes):
    torch.manual_seed(0)
    fields = SIZES | FEATURES.get(kind, {}) | changes
    if kind in ("falcon", "gpt_neox"):
        del fields["head_dim"]
    config = AutoConfig.for_model(kind, **fields)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.uniform_(parameter, 1, 4)
    return model.eval()


def small_deepseek(latent=128, rope_channels=32):
    """With MLA and YaRN, and no experts."""
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0}
    rope |= {"mscale_all_dim": 1.0, "original_max_position_embeddings": 64}
    return small_model(
        "deepseek_v3",
        kv_lora_rank=latent,
        qk_rope_head_dim=rope_channels,
        head_dim=rope_channels,
        qk_nope_head_dim=32,
        v_head_dim=32,
        q_lora_rank=32,
        num_key_value_heads=4,
        rope_parameters=rope,
        max_position_embeddings=256,
    )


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


def forced_logits(model, inputs, cache, new_tokens=3, **options):
    """Generates one token again and again, so that two models see the same text.

    Gives the logits, the text so far as the next turn's inputs, and the cache that the model used.
    """
    output = model.generate(
        **inputs,
        **({} if cache is None else {"cache": cache}),
        max_new_tokens=new_tokens,
        do_sample=False,
        sequence_bias=[[[7], 1e4]],
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, new_tokens), value=1)
    text = {"input_ids": output.sequences, "attention_mask": mask}
    return torch.stack(output.logits, dim=1), text, output.cache
