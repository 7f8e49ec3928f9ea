"""Two ranks of an engine, and two engines with a connector, in vLLM's own classes."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig
from vllm import LLM, SamplingParams
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.utils.network_utils import get_open_port

import kvq.torch
from kvq.calibration import Calibration, LayerStatistics, Rope, SideStatistics
from kvq.vllm.shard import Shard
from VLLM import vllm_testing as testing

PROMPTS = [[(7 * i + i // 5) % 128 for i in range(length)] for length in (45, 1, 9)]
FULL, SLIDING = "full_attention", "sliding_attention"
# Ranks add their parts in float16.
TOLERANCE = 0.01


@pytest.fixture(autouse=True)
def every_layer_on_the_emulator(monkeypatch, triton_on_the_cpu, flash):
    boundary = "vllm.model_executor.layers.quantization.turboquant.config.TurboQuantConfig"
    monkeypatch.setattr(f"{boundary}.get_boundary_skip_layers", lambda _: [])
    testing.load_plugins_as_on_an_mi355x()
    # The ranks are forked, and make groups of their own.
    destroy_model_parallel()
    destroy_distributed_environment()
    with kvq.torch.emulate("gfx950"):
        yield


def checkpoint(folder, kv_heads, layer_type):
    """The options of an engine for a Granite with sinks, whose second layer is of that type.

    The first adds nothing, so the second stores the same codes however the ranks round.
    """
    config = {"layer_types": [FULL, layer_type], "sliding_window": 16}
    granite = testing.GRANITE | {"attention_sinks": True, "num_key_value_heads": kv_heads}
    choices = {"kv_cache_dtype": "turboquant_4bit_nc", "dtype": "float16", "load_format": "auto"}
    options = testing.engine_options(folder, 2, granite | config, **choices)
    layer = {
        **{f"self_attn.{name}_proj.weight": (64 * kv_heads, 64) for name in "kv"},
        **{f"mlp.{name}_proj.weight": (64, 64) for name in ("gate", "up", "down")},
        **{f"{name}_layernorm.weight": (64,) for name in ("input", "post_attention")},
        "self_attn.q_proj.weight": (256, 64),
        "self_attn.o_proj.weight": (64, 256),
        "self_attn.sinks": (4,),
    }
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (128, 64), "lm_head.weight": (128, 64)}
    torch.manual_seed(0)
    weights = {
        name: torch.randn(shape) / shape[-1] ** 0.5 + (len(shape) == 1)
        for name, shape in (shapes | {"model.norm.weight": (64,)}).items()
    }
    for name in ("self_attn.o", "mlp.down"):
        weights[f"model.layers.0.{name}_proj.weight"].zero_()
    save_file(weights, folder / "model.safetensors")
    return options | {"max_num_batched_tokens": 32, "max_logprobs": -1}


def generate(options, environment, prompts):
    """All log-probabilities of four forced tokens, and how many prompt tokens were cached."""
    os.environ.update(environment)
    sampling = SamplingParams(
        temperature=0, max_tokens=4, allowed_token_ids=[7], logprobs=-1, detokenize=False
    )
    engine = LLM(**options)
    results = engine.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    steps = [step for result in results for step in result.outputs[0].logprobs]
    rows = np.array([[step[token].logprob for token in range(128)] for step in steps])
    return rows, sum(result.num_cached_tokens for result in results)


def on_ranks(ranks, options, prompts=PROMPTS):
    options = options | {"tensor_parallel_size": ranks}
    options["distributed_executor_backend"] = "external_launcher"
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(get_open_port())}
    environments = [
        shared | {"WORLD_SIZE": str(ranks), "RANK": str(rank), "LOCAL_RANK": str(rank)}
        for rank in range(ranks)
    ]
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("fork")) as pool:
        return next(pool.map(generate, [options] * ranks, environments, [prompts] * ranks))


def assert_alike(actual, expected):
    assert np.sqrt(((actual[0] - expected[0]) ** 2).mean(axis=1)).max() < TOLERANCE


def test_tensor_parallelism(tmp_path):
    options = checkpoint(tmp_path, 2, SLIDING)
    assert_alike(on_ranks(2, options), on_ranks(1, options))


@pytest.mark.parametrize(("layer_type", "interleave"), [(FULL, 1), (SLIDING, 4)])
def test_decode_context_parallelism_with_sinks_a_window_and_drafts(
    tmp_path, layer_type, interleave
):
    options = checkpoint(tmp_path, 1, layer_type)
    # vLLM cannot yet give a sliding layer's blocks back while it divides them.
    options["disable_hybrid_kv_cache_manager"] = True
    if interleave > 1:
        drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}
        options["speculative_config"] = drafts
    divided = {"decode_context_parallel_size": 2, "cp_kv_cache_interleave_size": interleave}
    assert_alike(on_ranks(2, options | divided), on_ranks(1, options))


def test_a_window_that_ranks_cannot_share_evenly_is_refused():
    with pytest.raises(ValueError, match=r"a multiple of 8, .* got 20"):
        Shard(ranks=2, interleave=4).own_window(20)


def test_an_engine_continues_from_the_blocks_of_another(tmp_path):
    options = checkpoint(tmp_path, 2, FULL)
    options["kv_transfer_config"] = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "blocks")},
    }
    # The connector keeps what a prompt's first step stored.
    sent = on_ranks(1, options | {"max_num_batched_tokens": 64}, PROMPTS[:1])
    received = on_ranks(1, options, PROMPTS[:1])
    assert (sent[1], received[1]) == (0, 32)
    assert len(list(Path(tmp_path, "blocks").glob("*/*"))) == 2
    # Alone, a first chunk of 32 tokens leaves the same blocks.
    assert_alike(received, on_ranks(1, options | {"kv_transfer_config": None}, PROMPTS[:1]))


def calibrated(folder, kv_heads):
    """Each head has its own statistics, so a rank that took another's would store other codes."""
    rng = np.random.default_rng(0)
    options = checkpoint(folder, kv_heads, FULL)
    key, value = (SideStatistics(*rng.uniform(0.2, 2, (3, kv_heads, 64))) for _ in "kv")
    layer = LayerStatistics(key, value, Rope("halves", tuple(1e4 ** (-np.arange(32) / 32))))
    model = Calibration.identify(AutoConfig.from_pretrained(folder))
    Calibration(model, {0: layer, 1: layer}).save(folder / "calibration")
    kvq_options = {"kvq": {"calibration": str(folder / "calibration")}}
    choices = {"kv_cache_dtype": "kvq_4bit", "block_size": 128, "additional_config": kvq_options}
    return options | choices


def test_each_rank_takes_its_own_heads_of_a_calibration(tmp_path):
    options = calibrated(tmp_path, 2)
    assert_alike(on_ranks(2, options), on_ranks(1, options))


def test_each_rank_of_a_divided_context_keeps_its_first_token_raw(tmp_path):
    options = calibrated(tmp_path, 1) | {"max_num_batched_tokens": 8}
    stock = on_ranks(1, options | {"kv_cache_dtype": "auto"}, PROMPTS[1:])
    fine = "#kvq.uniform<bits = 8>"
    given = f"#kvq.format<preset = kvq_4bit, key = {fine}, value = {fine}, layout = soa>"
    options["additional_config"]["kvq"]["formats"] = given
    options |= {"kv_cache_dtype": "kvq_custom", "decode_context_parallel_size": 2}
    errors = np.sqrt(((on_ranks(2, options, PROMPTS[1:])[0] - stock[0]) ** 2).mean(axis=1))
    # In the first two steps, each rank has at most one token.
    assert errors[:2].max() < TOLERANCE / 4
    assert errors.max() < 4 * TOLERANCE


def test_a_raw_token_is_sent_with_its_block(tmp_path, monkeypatch):
    options = calibrated(tmp_path, 2) | {"max_num_batched_tokens": 128}
    (tmp_path / "config.json").write_text(
        (tmp_path / "config.json").read_text().replace('embeddings": 128', 'embeddings": 256')
    )
    transfer = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "blocks")},
    }
    prompts = [PROMPTS[0] * 3]
    monkeypatch.setenv("KVQ_VLLM_LAYOUT", "soa")
    on_ranks(1, options | {"kv_transfer_config": transfer, "max_num_batched_tokens": 256}, prompts)
    received = on_ranks(1, options | {"kv_transfer_config": transfer}, prompts)
    assert received[1] == 128
    np.testing.assert_allclose(received[0], on_ranks(1, options, prompts)[0], atol=1e-4)
