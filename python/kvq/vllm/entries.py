"""The entries that the routes launch, beyond the two that a `Config` describes."""

from typing import Any

import numpy as np
import torch

import kvq
from kvq._compiling.call import Call, TensorType
from kvq.config import Config
from kvq.tensors import NUMPY_DTYPES
from kvq.torch.devices import load_bundle


def _rows(heads: int, config: Config) -> TensorType:
    return TensorType((None, heads, config.head_dim), config.dtype)


def _lse(config: Config) -> TensorType:
    return TensorType((None, config.q_heads), "f32")


def _cache(config: Config) -> TensorType:
    return TensorType((None, *config.cache_shape(0)[1:]), "i8")


def _parameters(config: Config) -> dict[str, TensorType]:
    shapes = config.format.parameter_shapes(config.kv_heads, config.head_dim, config.value_dim)
    types = {name: TensorType(shape, "f32") for name, shape in shapes.items()}
    if config.format.rope != "none":
        channels = config.format.rope_channels or config.head_dim
        types["rope_table"] = TensorType((None, channels), "f16")
    return types


def _entry(
    op: str,
    arguments: dict[str, Any],
    results: list[TensorType],
    device: torch.device,
    splits: int | None = None,
) -> kvq.Entry:
    call = Call.of(op, arguments, results)
    return load_bundle(call, device, splits)[call.op]


def load_entry(config: Config, device: torch.device) -> kvq.Entry:
    slots = TensorType((None,), "i64")
    arguments = {"cache": _cache(config), "slot_mapping": slots, "format": str(config.format)}
    arguments |= _parameters(config)
    if config.format.rope != "none":
        arguments["positions"] = TensorType((None,), "i32")
    channels = config.format.channels(config.head_dim, config.value_dim)
    results = [TensorType((None, config.kv_heads, each), config.dtype) for each in channels]
    return _entry("load", arguments, results, device)


def merge_entry(config: Config, device: torch.device) -> kvq.Entry:
    part = [_rows(config.q_heads, config), _lse(config)]
    arguments = dict(zip(("lhs", "lhs_lse", "rhs", "rhs_lse"), part * 2, strict=True))
    return _entry("merge_attention", arguments, part, device)


def decode_entry_with_lse(config: Config, device: torch.device) -> kvq.Entry:
    """It has no sinks, and its output is float32."""
    arguments = {
        "query": _rows(config.q_heads, config),
        "cache": _cache(config),
        "block_table": TensorType((None, None), "i32"),
        "seq_lens": TensorType((None,), "i32"),
        "format": str(config.format),
        **{name: getattr(config, name) for name in ("scale", "window", "soft_cap")},
        "alibi_slopes": TensorType((config.q_heads,), "f32") if config.alibi else None,
        **_parameters(config),
    }
    if config.format.raw_tokens:
        arguments["raw_cache"] = TensorType((None, *config.new_raw_cache(1).shape[1:]), "i8")
        arguments["raw_slots"] = TensorType((None, config.format.raw_tokens), "i32")
    output = TensorType((None, config.q_heads, config.value_dim or config.head_dim), "f32")
    results = [output, _lse(config)]
    return _entry("paged_attention_with_lse", arguments, results, device, config.splits)


def most_scratch_bytes(entry: kvq.Entry, rows: int, requests: int) -> int:
    """Enough for an attention entry on up to that many rows and requests."""
    leading = {"query": rows, "seq_lens": requests, "query_start_loc": requests + 1}
    specs = {spec["name"]: spec for spec in entry.manifest["tensors"]}
    extents = {specs[name]["shape"][0]: most for name, most in leading.items() if name in specs}
    # The runtime reads only the shapes, so these need no memory.
    return entry.scratch_bytes(
        {
            name: np.broadcast_to(
                np.zeros((), NUMPY_DTYPES[spec["dtype"]]),
                [extents.get(each, 1) if isinstance(each, str) else each for each in spec["shape"]],
            )
            for name, spec in specs.items()
        }
    )
