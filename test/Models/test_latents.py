"""Models with multi-head latent attention, dense and sparse."""

import math

import pytest

from batch_checks import assert_within, fill_cache
from kvq import Bundle, CompileError, reference
from kvq.models import plan
from kvq.workload import random_batch
from Models.geometries import LLAMA_3_1_8B, TURBOQUANT, heads

YARN = {"type": "yarn", "factor": 40, "mscale_all_dim": 1.0}
DEEPSEEK_V3 = heads("deepseek_v3", 61, 128, 128, rope_scaling=YARN)
GLM_5 = heads("glm_moe_dsa", 78, 64, 64, index_topk=2048)


def test_deepseek_has_one_row_for_all_heads():
    planned = plan(DEEPSEEK_V3, TURBOQUANT, tp=8)
    assert not any(layer.skipped for layer in planned.layers)
    decode, fresh = planned.layers[0].decode, planned.layers[0].fresh
    assert (decode.q_heads, decode.kv_heads, decode.head_dim, decode.value_dim) == (16, 1, 576, 512)
    assert (fresh.q_heads, fresh.kv_heads, fresh.head_dim, fresh.value_dim) == (16, 16, 192, 128)
    assert decode.scale == fresh.scale == pytest.approx((1 + math.log(40) / 10) ** 2 / 192**0.5)
    sizes = [each.bytes_per_token for each in (planned.capacity, planned.fp8, planned.bf16)]
    assert sizes == [61 * size for size in (256 + 2 + 128, 576, 1152)]
    assert "16 query heads on a latent of 512 and 64 RoPE channels" in str(planned)


def test_one_sparse_bundle_serves_decode_and_prefill():
    planned = plan(GLM_5, "fp8_ds_mla", layout="aos")
    (config,) = planned.bundles.values()
    assert (config.sparse, config.slot_bytes, config.scale) == (True, 656, 1 / 16)
    assert {(each.decode, each.prefill, each.fresh) for each in planned.layers} == {
        (config, config, None)
    }


def test_kimi_linear_counts_its_layers_from_one():
    linear = {"full_attn_layers": [4, 6], "kda_layers": [1, 2, 3, 5]}
    planned = plan(heads("kimi_linear", 6, 32, 32, linear_attn_config=linear), TURBOQUANT)
    assert [index for index, layer in enumerate(planned.layers) if layer.decode] == [3, 5]


@pytest.mark.parametrize(
    ("config", "preset", "message"),
    [
        (LLAMA_3_1_8B, "fp8_ds_mla", "as llama has no latent attention, but got 'fp8_ds_mla'"),
        (DEEPSEEK_V3, '#kvq.format<preset = "bf16", layout = soa>', "latent = true"),
        (DEEPSEEK_V3 | {"index_topk": 8}, TURBOQUANT, "sparse attention only in the types"),
        (DEEPSEEK_V3 | {"kv_lora_rank": None}, TURBOQUANT, "kv_lora_rank to be an integer"),
        (DEEPSEEK_V3 | {"rope_scaling": YARN | {"factor": None}}, TURBOQUANT, "factor to be"),
        (heads("kimi_k2", 61, 64, 64), TURBOQUANT, "kv_lora_rank to be given"),
    ],
)
def test_refusals(config, preset, message):
    with pytest.raises(CompileError, match=message):
        plan(config, preset)


def test_a_planned_models_bundles_run(tmp_path):
    sizes = {"kv_lora_rank": 128, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 16}
    planned = plan(DEEPSEEK_V3 | sizes, TURBOQUANT, tp=32, max_query_len=20)
    folders = planned.compile("gfx950", cache=tmp_path)
    assert len(folders) == 3
    for config, folder in folders.items():
        counts = [20, 3] if config.max_query_len else [1, 1]
        lengths = counts if config == planned.layers[0].fresh else [50, 9]
        batch = fill_cache(config, random_batch(config, lengths, query_lengths=counts))
        output = Bundle(folder, emulate=True)["attention"].run(batch)["output"]
        assert_within(output, reference.attention_of(config, batch))
