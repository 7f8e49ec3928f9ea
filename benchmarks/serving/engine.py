"""Starts vLLM's engine in this process."""

import os
from collections.abc import Mapping
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.llm_engine import LLMEngine

from serving.caches import Cache

_DEFAULTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "enable_prefix_caching": True,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    # vLLM's default for Llama is Transformers' code, which counts on torch.compile for its speed.
    "model_class_overrides": {
        "LlamaForCausalLM": "vllm.model_executor.models.llama:LlamaForCausalLM"
    },
    # The workloads warm up what they use.
    "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
}


def start(cache: Cache, options: Mapping[str, Any]) -> Any:
    """`options` are those of `EngineArgs`."""
    os.environ["VLLM_PLUGINS"] = "kvq" if cache.uses_kvq else ""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ["KVQ_SCHEDULES"] = "none"
    arguments = EngineArgs(**{**_DEFAULTS, **options, "kv_cache_dtype": cache.dtype})
    config = arguments.create_engine_config()
    if not cache.uses_kvq:
        # vLLM would hold stock TurboQuant to FlashAttention 2. It gets the same as the others.
        config.attention_config.flash_attn_version = arguments.attention_config.flash_attn_version
    engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
    is_ours = all(engine.apply_model(_has_kvq_layers))
    if is_ours != cache.uses_kvq:
        raise RuntimeError(f"expected kvq to serve only its own engine; see {cache.title}'s log")
    return engine


def _has_kvq_layers(model: Any) -> bool:
    impls = (getattr(module, "impl", None) for module in model.modules())
    return any(type(impl).__module__.startswith("kvq.") for impl in impls)
