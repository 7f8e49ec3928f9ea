"""The compiled entries of one attention layer."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

import kvq
from kvq.config import Config
from kvq.torch import programs
from kvq.torch.launch import chip_of
from kvq.torch.programs import TensorType


class LayerKernels:
    """Compiles and loads everything at once, so that a launch only enqueues.

    `config` describes the prefill. Decodes have up to `max_decode_len` query tokens.
    """

    def __init__(
        self, config: Config, scale: float, max_decode_len: int, device: torch.device
    ) -> None:
        self._device = device

        def load(op: str, program: str) -> kvq.Entry:
            return _load(op, program, chip_of(device), device)

        def attention(variant: Config) -> kvq.Entry:
            return load("paged_attention", _attention_program(variant, scale))

        self.store = load("store", _store_program(config))
        self.prefill = attention(config)
        from_cache = replace(config, raw_chunk=False)
        self.decode = attention(replace(from_cache, max_query_len=1))
        self.verify = attention(replace(from_cache, max_query_len=max_decode_len))

    def scratch_bytes(self, rows: int) -> int:
        """Enough for any entry, with up to `rows` tokens in as many requests."""
        entries = (self.store, self.decode, self.verify, self.prefill)
        formulas = [entry.manifest["scratch_bytes"] for entry in entries]
        return max(_evaluate(formula, rows + 1) for formula in formulas)

    def launch(self, entry: kvq.Entry, tensors: Mapping[str, Any], scratch: torch.Tensor) -> None:
        stream = torch.cuda.current_stream(self._device) if entry.bundle.on_gpu else None
        entry.launch(tensors, scratch, stream)


def _evaluate(formula: Mapping[str, Any], every_extent: int) -> int:
    total = formula["constant"] + every_extent * sum(formula["factors"].values())
    return int(-(-total // formula["divisor"]))


@functools.cache
def _load(op: str, program: str, chip: str, device: torch.device) -> kvq.Entry:
    """Layers share entries, which stay loaded because a captured graph may hold their kernels."""
    on_gpu = device.type == "cuda"
    with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
        return kvq.Bundle(kvq.compile(program, chip), emulate=not on_gpu and chip != "cpu")[op]


def _rows(config: Config, heads: int) -> TensorType:
    return TensorType((None, heads, config.head_dim), config.dtype)


def _cache(config: Config) -> TensorType:
    return TensorType((None, *config.cache_shape(0)[1:]), "i8")


def _store_program(config: Config) -> str:
    arguments = {
        "cache": _cache(config),
        "key": _rows(config, config.kv_heads),
        "value": _rows(config, config.kv_heads),
        "slot_mapping": TensorType((None,), "i64"),
        "format": str(config.format),
        "rotate_key": True,
        "rotate_value": True,
    }
    return programs.function("store", arguments, [_cache(config)])


def _attention_program(config: Config, scale: float) -> str:
    """Written as IR because a Config has no scale, and models choose their own."""
    query, lengths = _rows(config, config.q_heads), TensorType((None,), "i32")
    chunk = _rows(config, config.kv_heads) if config.raw_chunk else None
    arguments = {
        "query": query,
        "cache": _cache(config),
        "block_table": TensorType((None, None), "i32"),
        "seq_lens": lengths,
        "format": str(config.format),
        "query_start_loc": lengths if config.takes_query_starts else None,
        "sinks": TensorType((config.q_heads,), "f32") if config.sinks else None,
        "chunk_key": chunk,
        "chunk_value": chunk,
        "max_query_len": config.max_query_len if config.takes_query_starts else None,
        "scale": scale,
        "window": config.window,
        "soft_cap": config.soft_cap,
        "rotate_query": True,
        "unrotate_output": True,
    }
    return programs.function("paged_attention", arguments, [query])
