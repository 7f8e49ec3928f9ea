"""Makes vLLM's kernel files importable without the rest of vLLM."""

import sys
from enum import IntEnum
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import Mock

import triton
import triton.language

from peers.isolation import PACKAGES

# Their own __init__ files import most of vLLM.
_BARE_PACKAGES = (
    "vllm",
    "vllm.v1",
    "vllm.v1.attention",
    "vllm.v1.attention.ops",
    "vllm.model_executor",
    "vllm.model_executor.layers",
    "vllm.model_executor.layers.quantization",
    "vllm.model_executor.layers.quantization.turboquant",
)


class _KVQuantMode(IntEnum):
    """Its kernels compare these as numbers."""

    NONE, FP8_PER_TENSOR, INT8_PER_TOKEN_HEAD, FP8_PER_TOKEN_HEAD, INT4_PER_TOKEN_HEAD = range(5)


def _define(name: str, **members: Any) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)


def install(chip: str, fp8_dtype: object) -> None:
    for name in _BARE_PACKAGES:
        _define(name, __path__=[str(PACKAGES.joinpath(*name.split(".")))])
    platform = SimpleNamespace(
        is_rocm=lambda: chip.startswith("gfx"),
        is_cuda_alike=lambda: True,
        is_xpu=lambda: False,
        fp8_dtype=lambda: fp8_dtype,
    )
    _define("vllm.platforms", current_platform=platform)
    _define(
        "vllm.platforms.rocm",
        on_gfx950=lambda: chip == "gfx950",
        on_gfx1100=lambda: False,
        on_gfx1201=lambda: False,
    )
    _define(
        "vllm.triton_utils",
        triton=triton,
        tl=triton.language,
        tensor_descriptor_compatible=None,
        use_tensor_descriptor=None,
    )
    _define("vllm.envs", VLLM_BATCH_INVARIANT=False)
    _define("vllm.v1.kv_cache_interface", KVQuantMode=_KVQuantMode)
    # A warning says why a launcher gives up, so it joins the traceback.
    logger = Mock(warning_once=lambda text, *values: print(text % values))
    _define("vllm.logger", init_logger=lambda name: logger)
    # The launchers size their scratch for the largest captured batch.
    compilation = SimpleNamespace(cudagraph_capture_sizes=[1])
    config = SimpleNamespace(compilation_config=compilation)
    _define("vllm.config", get_current_vllm_config=lambda: config)
    _define("vllm.v1.attention.backend", max_decode_query_len=lambda config: 1)
    _define("vllm.model_executor.warmup.jit_warmup", WarmupChoices=Any)
    _define(
        "vllm.model_executor.warmup.jit_warmup_triton_helper",
        DispatchSpec=Any,
        TritonWarmupTensor=Any,
        triton_kernel_dispatcher_with_warmup=lambda **options: lambda launcher: launcher,
    )
