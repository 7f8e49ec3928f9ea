"""The fields that shape each model's attention, spelled as its family's configs spell them."""

import json

from kvq.paths import ROOT

TURBOQUANT = "turboquant_4bit_nc"


def heads(model_type, layers, query, kv, **others):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "num_attention_heads": query,
        "num_key_value_heads": kv,
        **others,
    }


def every_fourth(layers):
    return (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)


LLAMA_3_1_8B = heads(
    "llama", 32, 32, 8, hidden_size=4096, max_position_embeddings=131072, torch_dtype="bfloat16"
)
MINIMAX_M2_5 = heads(
    "minimax_m2", 62, 48, 8, hidden_size=3072, head_dim=128, attn_type_list=[1] * 62
)
QWEN2_5_72B = heads(
    "qwen2",
    80,
    64,
    8,
    hidden_size=8192,
    sliding_window=131072,
    use_sliding_window=False,
    max_window_layers=70,
)
QWEN3_5_397B = {
    "model_type": "qwen3_5_moe",
    "text_config": heads(
        "qwen3_5_moe_text", 60, 32, 2, head_dim=256, dtype="bfloat16", layer_types=every_fourth(60)
    ),
    "vision_config": {"hidden_size": 1152, "num_heads": 16},
}
QWEN3_8 = heads(
    "qwen3_5_moe_text", 92, 64, 4, hidden_size=8192, head_dim=256, full_attention_interval=4
)
GPT_OSS_120B = json.loads((ROOT / "examples" / "gpt_oss_120b.json").read_text())
