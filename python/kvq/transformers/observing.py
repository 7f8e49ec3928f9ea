"""Shows a caller the queries, keys and values of a model's own attention."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from kvq.transformers.attention import attend_raw
from kvq.transformers.masks import describe_mask

# It gets the layer's index, its attention module, and rows of `[batch, heads, positions, D]`.
Observer = Callable[[int, torch.nn.Module, torch.Tensor, torch.Tensor, torch.Tensor], None]
_IMPLEMENTATION = "kvq_observed"
_observer: ContextVar[Observer] = ContextVar("observer")
_updated_layer: ContextVar[int | None] = ContextVar("updated_layer", default=None)


class ObservedCache(DynamicCache):  # type: ignore[misc]
    """One attention module may serve several layers, so only the cache is told which one runs."""

    def update(
        self, key: torch.Tensor, value: torch.Tensor, layer_idx: int, *rest: Any, **options: Any
    ) -> Any:
        _updated_layer.set(layer_idx)
        return super().update(key, value, layer_idx, *rest, **options)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    **options: Any,
) -> Any:
    # A layer that shares another's keys caches none.
    if (index := _updated_layer.get()) is not None:
        _updated_layer.set(None)
        _observer.get()(index, module, query, key, value)
    given = {name: option for name, option in options.items() if option is not None}
    return attend_raw(module, query, key, value, attention_mask, given)


@contextlib.contextmanager
def observing(model: PreTrainedModel, observer: Observer) -> Iterator[None]:
    """Within this, the model must run on an ObservedCache."""
    before, token = model.config._attn_implementation, _observer.set(observer)
    model.set_attn_implementation(_IMPLEMENTATION)
    try:
        yield
    finally:
        model.set_attn_implementation(before)
        _observer.reset(token)


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, describe_mask)
