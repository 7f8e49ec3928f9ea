"""A prompt that the stock model reads once, and that each case then finds in its cache."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer

from kvq.accuracy.cases import Case
from kvq.formats import resolve_for_any_head
from kvq.torch.weights import AttentionWeights
from kvq.transformers import PagedCache
from kvq.transformers.attention import IMPLEMENTATION
from kvq.transformers.layer import PagedLayer
from kvq.transformers.observing import ObservedCache, observing

# A pass keeps only its own end raw, so a row sees up to this many fewer raw tokens than a decode.
_TOKENS_BESIDE_RAW = 8
# Keys and values.
Sides = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class LayerRows:
    """Each is `[1, heads, tokens, D]`."""

    weights: AttentionWeights
    key: torch.Tensor
    value: torch.Tensor


class Prompt:
    """As in a server, its tokens see each other unquantized. It may be empty."""

    def __init__(self, model: PreTrainedModel, tokens: torch.Tensor) -> None:
        self.model, self.length = model, len(tokens)
        self.rows: dict[int, LayerRows] = {}
        # The queries of the latest `stock_logits`, by layer.
        self.queries: dict[int, torch.Tensor] = {}
        self._stock = ObservedCache(config=model.config)
        if self.length:
            with observing(model, self._record_rows):
                model.base_model(tokens[None].to(model.device), cache=self._stock, use_cache=True)

    def _record_rows(self, index: int, module: Any, *rows: torch.Tensor) -> None:
        query, key, value = rows
        sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
        self.rows[index] = LayerRows(AttentionWeights(module, *sizes), key, value)

    def _record_query(self, index: int, _: Any, *rows: torch.Tensor) -> None:
        self.queries[index] = rows[0]

    def stock_logits(
        self, tokens: torch.Tensor, replaced: Mapping[int, Sides] = MappingProxyType({})
    ) -> torch.Tensor:
        """For tokens that follow the prompt, with other keys and values in some of its layers."""
        cache = copy.deepcopy(self._stock)
        for index, sides in replaced.items():
            cache.layers[index].keys, cache.layers[index].values = sides
        with observing(self.model, self._record_query):
            return self._forward(tokens, cache)

    def cached_as(self, case: Case) -> PagedCache:
        cache = PagedCache(
            self.model.config,
            case.format,
            calibration=case.calibration,
            boundary_layers=case.boundary_layers,
            raw_prefill=False,
        )
        for index, layer in enumerate(cache.layers if self.length else ()):
            if isinstance(layer, LinearAttentionLayer):
                for state in vars(LinearAttentionLayer()):
                    setattr(layer, state, copy.deepcopy(getattr(self._stock.layers[index], state)))
            if isinstance(layer, PagedLayer):
                if (rows := self.rows.get(index)) is None:
                    raise ValueError(f"expected the prompt's keys in layer {index}, got none")
                layer.start(rows.weights, rows.key)
                step = layer.allocator.step(np.ones((1, self.length), bool), 0, rows.key.device)
                layer.store(rows.key, rows.value, step)
        return cache

    def logits(self, tokens: torch.Tensor, cache: PagedCache) -> torch.Tensor:
        """Every token reads every key and value from the cache, its own included."""
        self.model.set_attn_implementation(IMPLEMENTATION)
        given = [each.format for each in cache.layers if isinstance(each, PagedLayer)]
        keeps_last = any(resolve_for_any_head(each).raw_last for each in given if each)
        size = _TOKENS_BESIDE_RAW if keeps_last else len(tokens)
        return torch.cat([self._forward(some, cache) for some in tokens.split(size)])

    def _forward(self, tokens: torch.Tensor, cache: Cache) -> torch.Tensor:
        return self.model(tokens[None].to(self.model.device), cache=cache, use_cache=True).logits[0]
