"""Calls vLLM's own launchers, with the arguments that its attention backends give them."""

import importlib
from typing import Any

import numpy as np

from kvq.reference.common import hadamard
from peers.child import flydsl_driver, triton_driver, vllm_modules
from peers.child.numpy_torch import Tensor, arange, tensor
from peers.emulator import Array

triton_driver.activate()
vllm_modules.install()

_BITS = 4


def _ops(name: str) -> Any:
    return importlib.import_module(f"vllm.v1.attention.ops.{name}")


def _hadamard(size: int) -> Tensor:
    return tensor(hadamard(size), np.float32)


def centroids(head_dim: int) -> Array:
    solver = importlib.import_module("vllm.model_executor.layers.quantization.turboquant.centroids")
    return np.asarray(solver.get_centroids(head_dim, _BITS))


def _turboquant_options(head_dim: int) -> dict[str, Any]:
    return {
        "PiT": _hadamard(head_dim),
        "mse_bits": _BITS,
        "value_quant_bits": _BITS,
        "key_packed_size": head_dim // 2 + 2,
    }


def store(preset: str, layout: str, inputs: dict[str, Array]) -> Array:
    tensors = [tensor(inputs[name]) for name in ("key", "value", "cache", "slot_mapping")]
    head_dim = inputs["key"].shape[-1]
    if preset == "ultraquant_4bit":
        _ops("ultraquant.triton_store").ultraquant_store(*tensors)
        return inputs["cache"]
    levels = tensor(centroids(head_dim))
    options = _turboquant_options(head_dim) | {"midpoints": (levels[:-1] + levels[1:]) / 2}
    module = "triton_turboquant_store"
    if layout == "soa":
        module = f"turboquant_soa.{module}"
        options |= {"centroids": levels, "norm_correction": True}
    _ops(module).triton_turboquant_store(*tensors, **options)
    return inputs["cache"]


def _flydsl(module: str) -> Any:
    launchers = _ops(f"{module}_decode")
    launchers._run_compiled = flydsl_driver.run_compiled
    return getattr(launchers, f"{module}_decode_attention")


def decode(peer: str, preset: str, layout: str, inputs: dict[str, Array], splits: int) -> Array:
    tensors = [tensor(inputs[name]) for name in ("query", "cache", "block_table", "seq_lens")]
    batch, _, head_dim = inputs["query"].shape
    options: dict[str, Any] = {"scale": head_dim**-0.5, "PiT": _hadamard(head_dim)}
    if preset == "ultraquant_4bit" and peer == "triton":
        launcher = _ops("ultraquant.triton_unified_attention").ultraquant_unified_attention
        starts = arange(batch + 1, np.int32)
        return np.asarray(launcher(*tensors, starts, num_kv_splits=splits, **options))
    options["max_num_kv_splits"] = splits
    if preset == "ultraquant_4bit":
        return np.asarray(_flydsl("flydsl_ultraquant")(*tensors, **options))

    options |= _turboquant_options(head_dim)
    options |= {
        "Pi": options["PiT"],
        "centroids": tensor(centroids(head_dim)),
        "norm_correction": True,
    }
    if layout == "aos":
        launcher = _ops("triton_turboquant_decode").triton_turboquant_decode_attention
        return np.asarray(launcher(*tensors, **options))
    if peer == "flydsl":
        launcher = _flydsl("flydsl_turboquant")
    else:
        module = _ops("turboquant_soa.triton_turboquant_unified_attention")
        launcher = module.triton_turboquant_decode_attention_soa
    return np.asarray(launcher(*tensors, value_packed_size=head_dim // 2 + 4, **options))
