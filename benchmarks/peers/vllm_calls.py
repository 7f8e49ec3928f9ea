"""vLLM's own launchers, with the arguments that its attention backends give them."""

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from kvq.reference.rotations import hadamard_matrix
from kvq.tensors import Array

_BITS = 4
# What vLLM's backends allow.
MAX_SPLITS = 32

Tensors = Mapping[str, Any]
Upload = Callable[[Array], Any]


def ops(name: str) -> Any:
    return importlib.import_module(f"vllm.v1.attention.ops.{name}")


def centroids(head_dim: int) -> Array:
    solver = importlib.import_module("vllm.model_executor.layers.quantization.turboquant.centroids")
    return np.asarray(solver.get_centroids(head_dim, _BITS))


def _rotation(head_dim: int, upload: Upload) -> Any:
    return upload(hadamard_matrix(head_dim).astype(np.float32))


def _turboquant_options(head_dim: int, upload: Upload) -> dict[str, Any]:
    return {
        "PiT": _rotation(head_dim, upload),
        "mse_bits": _BITS,
        "value_quant_bits": _BITS,
        "key_packed_size": head_dim // 2 + 2,
    }


def store(preset: str, layout: str, inputs: Tensors, upload: Upload) -> Callable[[], Any]:
    tensors = [inputs[name] for name in ("key", "value", "cache", "slot_mapping")]
    head_dim = inputs["key"].shape[-1]
    if preset == "ultraquant_4bit":
        return partial(ops("ultraquant.triton_store").ultraquant_store, *tensors)
    levels = centroids(head_dim)
    options = _turboquant_options(head_dim, upload)
    options["midpoints"] = upload((levels[:-1] + levels[1:]) / 2)
    module = "triton_turboquant_store"
    if layout == "soa":
        module = f"turboquant_soa.{module}"
        options |= {"centroids": upload(levels), "norm_correction": True}
    return partial(ops(module).triton_turboquant_store, *tensors, **options)


def decode(
    peer: str, preset: str, layout: str, inputs: Tensors, splits: int, upload: Upload
) -> Callable[[], Any]:
    """The call returns the output."""
    tensors = [inputs[name] for name in ("query", "cache", "block_table", "seq_lens")]
    batch, _, head_dim = inputs["query"].shape
    options: dict[str, Any] = {"scale": head_dim**-0.5, "PiT": _rotation(head_dim, upload)}
    if preset == "ultraquant_4bit" and peer == "triton":
        launcher = ops("ultraquant.triton_unified_attention").ultraquant_unified_attention
        starts = upload(np.arange(batch + 1, dtype=np.int32))
        return partial(launcher, *tensors, starts, num_kv_splits=splits, **options)
    options["max_num_kv_splits"] = splits
    if preset == "ultraquant_4bit":
        launcher = ops("flydsl_ultraquant_decode").flydsl_ultraquant_decode_attention
        return partial(launcher, *tensors, **options)

    options |= _turboquant_options(head_dim, upload)
    options |= {
        "Pi": options["PiT"],
        "centroids": upload(centroids(head_dim)),
        "norm_correction": True,
    }
    if layout == "aos":
        launcher = ops("triton_turboquant_decode").triton_turboquant_decode_attention
        return partial(launcher, *tensors, **options)
    if peer == "flydsl":
        launcher = ops("flydsl_turboquant_decode").flydsl_turboquant_decode_attention
    else:
        module = ops("turboquant_soa.triton_turboquant_unified_attention")
        launcher = module.triton_turboquant_decode_attention_soa
    return partial(launcher, *tensors, value_packed_size=head_dim // 2 + 4, **options)
