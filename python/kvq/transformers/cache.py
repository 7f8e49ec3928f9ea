"""The cache object that a Transformers model takes."""

from typing import Any, NoReturn

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    DYNAMIC_LAYER_TYPE_MAPPING,
    Cache,
    get_layer_types_and_kwargs,
)

from kvq.formats import Format
from kvq.transformers.attention import IMPLEMENTATION
from kvq.transformers.blocks import BlockAllocator
from kvq.transformers.layer import PagedLayer

_PAGED_TYPES = ("full_attention", "sliding_attention")
# These hold no keys or values, and keep Transformers' own state.
_STOCK_TYPES = ("linear_attention", "conv")


class PagedCache(Cache):  # type: ignore[misc]
    """A model's keys and values, packed in kvq's blocks. docs/transformers.md describes it."""

    def __init__(
        self,
        config: PreTrainedConfig,
        format: Format | str,
        *,
        block_size: int = 16,
        boundary_layers: int = 0,
        raw_prefill: bool = True,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"expected a model's config, got {type(config).__name__}")
        if not isinstance(format, Format):
            format = Format.preset(format, "soa")
        if block_size < 1:
            raise ValueError(f"expected a block_size of at least 1, got {block_size}")
        if boundary_layers < 0:
            raise ValueError(f"expected boundary_layers of at least 0, got {boundary_layers}")
        if config.is_encoder_decoder:
            raise ValueError(f"expected a decoder-only model, got {config.model_type}")
        self._config = config.get_text_config(decoder=True)
        if rank := getattr(self._config, "kv_lora_rank", None):
            raise ValueError(
                f"expected keys and values for each head, got latent attention (MLA) of rank {rank}"
            )

        types, options = get_layer_types_and_kwargs(self._config)
        allocators: dict[int | None, BlockAllocator] = {}
        layers = []
        for index, (kind, option) in enumerate(zip(types, options, strict=True)):
            if kind in _STOCK_TYPES:
                layers.append(DYNAMIC_LAYER_TYPE_MAPPING[kind](**option))
                continue
            if kind not in _PAGED_TYPES:
                known = _PAGED_TYPES + _STOCK_TYPES
                raise ValueError(f"expected layer {index} to be one of {known}, got {kind!r}")
            window = option.get("sliding_window")
            if window not in allocators:
                allocators[window] = BlockAllocator(block_size, window, raw_prefill)
            is_inner = boundary_layers <= index < len(types) - boundary_layers
            layers.append(PagedLayer(format if is_inner else None, allocators[window]))
        super().__init__(layers=layers)

    @property
    def nbytes(self) -> int:
        """The size of every layer's blocks, used or not."""
        return sum(layer.blocks.nbytes for layer in self.layers if isinstance(layer, PagedLayer))

    def update(self, *arguments: Any, **named: Any) -> tuple[torch.Tensor, torch.Tensor]:
        # Any other attention would see only the new tokens, and say nothing.
        if (actual := self._config._attn_implementation) != IMPLEMENTATION:
            raise ValueError(
                f"expected the attention implementation {IMPLEMENTATION!r}, got {actual!r}. "
                f"Call model.set_attn_implementation({IMPLEMENTATION!r}), "
                "and give PagedCache that model's own config"
            )
        key, value = super().update(*arguments, **named)
        return key, value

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
