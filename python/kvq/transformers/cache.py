"""The cache object that a Transformers model takes."""

import os
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    DYNAMIC_LAYER_TYPE_MAPPING,
    Cache,
    get_layer_types_and_kwargs,
)

from kvq import models
from kvq.calibration import Calibration
from kvq.formats import Format, resolve, resolve_for_any_head
from kvq.transformers.attention import IMPLEMENTATION, CachedStates, Update
from kvq.transformers.blocks import BlockAllocator
from kvq.transformers.layer import HybridPagedLayer, ModelFacts, PagedLayer
from kvq.transformers.support import (
    ATTENTION_TYPES,
    HYBRID_TYPES,
    STOCK_TYPES,
    check_layers,
    check_model,
)


class PagedCache(Cache):  # type: ignore[misc]
    """A model's keys and values, packed in kvq's blocks. docs/transformers.md describes it."""

    def __init__(
        self,
        config: PreTrainedConfig,
        format: Format | str | Sequence[Format | str | None],
        *,
        calibration: Calibration | str | os.PathLike[str] | None = None,
        block_size: int = 16,
        boundary_layers: int | None = None,
        raw_prefill: bool = True,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"expected a model's config, got {type(config).__name__}")
        if block_size < 1:
            raise ValueError(f"expected a block_size of at least 1, got {block_size}")
        if boundary_layers is not None and boundary_layers < 0:
            raise ValueError(f"expected boundary_layers of at least 0, got {boundary_layers}")
        check_model(config)
        self._config = config.get_text_config(decoder=True)
        types, options = get_layer_types_and_kwargs(self._config)
        check_layers(types)
        formats = _format_of_each(types, format, boundary_layers)
        context, rope_share = models.context_of(self._config), models.rope_share_of(self._config)
        if calibration is not None:
            calibration = Calibration.load(calibration)
            calibration.check_model(self._config)
        allocators: dict[int | None, BlockAllocator] = {}
        layers = []
        for index, (kind, option) in enumerate(zip(types, options, strict=True)):
            if kind in STOCK_TYPES:
                layers.append(DYNAMIC_LAYER_TYPE_MAPPING[kind](**option))
                continue
            window = option.pop("sliding_window", None)
            if window not in allocators:
                allocators[window] = BlockAllocator(block_size, window, raw_prefill)
            layer_class = HybridPagedLayer if kind in HYBRID_TYPES else PagedLayer
            facts = ModelFacts(index, context, rope_share, calibration)
            layers.append(layer_class(formats[index], allocators[window], facts, **option))
        super().__init__(layers=layers)

    def __bool__(self) -> bool:
        """Phi-3 replaces a true cache by its own when a prompt is longer than its first context."""
        return any(layer.get_seq_length() for layer in self.layers if isinstance(layer, PagedLayer))

    @property
    def nbytes(self) -> int:
        """The size of every layer's blocks, used or not, and of its raw tokens."""
        return sum(layer.nbytes for layer in self.layers if isinstance(layer, PagedLayer))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *_: Any,
        **__: Any,
    ) -> tuple[CachedStates, CachedStates]:
        """Gives no tensors: any attention but kvq's would see only the new tokens in them."""
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if not isinstance(layer, PagedLayer):
            raise ValueError(
                "expected keys only for the attention layers of the cache's config, got some for "
                f"layer {layer_idx}. Give PagedCache this model's own config"
            )
        update = Update(layer, key_states, value_states, self._advice())
        return CachedStates(update, key_states), CachedStates(update, value_states)

    def _advice(self) -> str:
        switch = f"model.set_attn_implementation({IMPLEMENTATION!r})"
        if (actual := self._config._attn_implementation) != IMPLEMENTATION:
            return f"Call {switch}: expected the implementation {IMPLEMENTATION!r}, got {actual!r}"
        # A copied or restored cache has a copy of the config, which says nothing of the model.
        return (
            f"Call {switch} if you have not. "
            "If you have, this model's own code reads them after caching, which is not supported"
        )

    def reorder_cache(self, beam_idx: torch.Tensor) -> NoReturn:
        raise NotImplementedError("a PagedCache does not support beam search; use num_beams=1")

    def crop(self, tokens_to_remove: int) -> NoReturn:
        raise NotImplementedError(
            "a PagedCache cannot drop tokens, which assisted and prompt-lookup decoding need"
        )

    def batch_repeat_interleave(self, repeats: int) -> NoReturn:
        raise NotImplementedError("a PagedCache cannot repeat its sequences; repeat the prompts")

    def batch_select_indices(self, indices: torch.Tensor) -> NoReturn:
        raise NotImplementedError("a PagedCache cannot drop sequences from its batch")


def _checked(given: Format | str) -> Format | str:
    """Octave's presets stay names until a layer knows its head size."""
    found = resolve_for_any_head(given)
    return given if found != resolve(given, "soa", head_dim=128) else found


def _format_of_each(
    types: list[str], given: Format | str | Sequence[Format | str | None], boundary: int | None
) -> list[Format | str | None]:
    """None for a layer that stays unquantized."""
    count = len(types)
    if isinstance(given, Sequence) and not isinstance(given, str):
        if len(given) != count:
            raise ValueError(f"expected a format for each of {count} layers, got {len(given)}")
        formats, boundary = (
            [None if each is None else _checked(each) for each in given],
            boundary or 0,
        )
    else:
        formats = [_checked(given)] * count
    if boundary is None:
        hybrid = any(kind not in ATTENTION_TYPES for kind in types)
        skipped = models.boundary_layers(count, formats[0] or "bf16", hybrid=hybrid)
    else:
        skipped = [index for index in range(count) if not boundary <= index < count - boundary]
    return [None if index in skipped else each for index, each in enumerate(formats)]
