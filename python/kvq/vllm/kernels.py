"""Chooses a layer's route for each kind of request."""

import functools
from dataclasses import dataclass, replace

import torch

from kvq.config import Config
from kvq.torch.devices import chip_of, load_bundle
from kvq.vllm.flash import FlashRoute
from kvq.vllm.plugin import logger
from kvq.vllm.routes import DirectRoute, Route, RowRoute, ShortChunkRoute, SpanRoute
from kvq.vllm.shard import Shard
from kvq.vllm.trial import Mismatch, Trial

# Enough splits for one long sequence to fill most of a chip.
_FIXED_SPLITS = 32
# Up to this many queries for a KV head, kvq's prefill beats flash attention on a decoded prefix.
# Only chips on which both have been timed are listed.
FASTER_THAN_FLASH = {"sm_90": 512}


@dataclass(frozen=True)
class LayerKind:
    """All that decides a layer's kernels. `config` describes its prefill."""

    config: Config
    max_requests: int
    # The most tokens of one decode, and of a batch of them with its padding.
    max_decode_len: int
    max_decode_rows: int
    is_batch_invariant: bool
    is_bidirectional: bool
    shard: Shard
    device: torch.device


class LayerKernels:
    """Raises `CompileError`, `KvqError` or `Mismatch` if kvq cannot serve such a layer here."""

    decode: Route
    verify: Route
    prefill: Route
    bidirectional: Route | None = None

    def __init__(self, kind: LayerKind) -> None:
        config, device = kind.config, kind.device
        self.config = config
        one_token = replace(config, raw_chunk=False, max_query_len=1)
        self.store = load_bundle(one_token, device)["store"]
        Trial(one_token, device).try_store(self.store)
        if kind.is_batch_invariant:
            fixed = replace(config, splits=_FIXED_SPLITS)
            self.decode = self.verify = self.prefill = RowRoute(fixed, kind.shard, device)
        elif kind.shard.ranks > 1:
            self.decode = self.verify = RowRoute(config, kind.shard, device)
            self.prefill = _flash_route(kind) or self.decode
        else:
            most = kind.max_decode_rows, kind.max_requests, device
            self.decode = self.verify = DirectRoute(one_token, *most)
            if kind.max_decode_len > 1:
                self.verify = DirectRoute(
                    replace(one_token, max_query_len=kind.max_decode_len), *most
                )
            self.prefill = _prefill_route(kind)
        if kind.is_bidirectional:
            rows = max(config.max_query_len or 1, kind.max_decode_rows)
            self.bidirectional = SpanRoute(config, rows, kind.max_requests, device)
        routes = filter(None, (self.decode, self.verify, self.prefill, self.bidirectional))
        # vLLM's workspace cannot give an empty view.
        self.workspace_bytes = max(1, *(route.workspace_bytes for route in routes))


def kernels_for(kind: LayerKind) -> LayerKernels:
    """Layers of one kind share them."""
    return _kernels_on(chip_of(kind.device), kind)


@functools.cache
def _kernels_on(chip: str, kind: LayerKind) -> LayerKernels:
    return LayerKernels(kind)


def _prefill_route(kind: LayerKind) -> Route:
    config, rows = kind.config, kind.config.max_query_len or 1
    if not (flash := _flash_route(kind)):
        return DirectRoute(config, rows, kind.max_requests, kind.device)
    queries = FASTER_THAN_FLASH.get(chip_of(kind.device), 0)
    longest = min(queries * config.kv_heads // config.q_heads, rows)
    if longest <= kind.max_decode_len:
        return flash
    return ShortChunkRoute(config, longest, kind.max_requests, kind.device, flash)


def _flash_route(kind: LayerKind) -> Route | None:
    try:
        return FlashRoute(kind.config, kind.shard, kind.device)
    except (ImportError, Mismatch) as reason:
        logger.info("kvq prefills with its own kernels alone: %s", reason)
        return None
