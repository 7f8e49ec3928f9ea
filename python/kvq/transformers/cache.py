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
from kvq.formats import Format, resolve
from kvq.transformers.attention import IMPLEMENTATION, LATENT_UPDATE, CachedStates, Update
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
        is_latent = _is_latent(self._config)
        formats = _format_of_each(types, format, boundary_layers, is_latent)
        context, rope_share = models.context_of(self._config), models.rope_share_of(self._config)
        if calibration is not None:
            if is_latent:
                raise ValueError("expected no calibration with latent attention (MLA), got one")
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
            facts = ModelFacts(index, context, rope_share, calibration, is_latent)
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
        kwargs: dict[str, Any] | None = None,
        **__: Any,
    ) -> tuple[Any, Any]:
        """Gives no tensors: any attention but kvq's would see only the new tokens in them."""
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if not isinstance(layer, PagedLayer):
            raise ValueError(
                "expected keys only for the attention layers of the cache's config, got some for "
                f"layer {layer_idx}. Give PagedCache this model's own config"
            )
        if _is_latent(self._config):
            return self._update_latent(layer, key_states, value_states, kwargs)
        update = Update(layer, key_states, value_states, self._advice())
        return CachedStates(update, key_states), CachedStates(update, value_states)

    def _update_latent(
        self,
        layer: PagedLayer,
        latent: torch.Tensor,
        rope: torch.Tensor,
        attention_keywords: dict[str, Any] | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The model expands what this gives, so the update goes among its attention's keywords."""
        if attention_keywords is None or latent.shape[1] != 1:
            raise ValueError(
                "expected an MLA model to cache its latents, as Transformers' own classes do, "
                f"got keys of shape {tuple(latent.shape)} from other code"
            )
        if layer.awaits_attention or self._config._attn_implementation != IMPLEMENTATION:
            raise ValueError(
                f"expected a PagedCache's latents to reach the attention {IMPLEMENTATION!r}, "
                f"got another. {self._advice()}"
            )
        layer.awaits_attention = True
        attention_keywords[LATENT_UPDATE] = Update(layer, rope, latent, self._advice())
        if not layer.get_seq_length():
            return latent, rope
        # Any other attention must not take the new tokens for all of them.
        return latent[:, :, :1] * torch.nan, rope[:, :, :1] * torch.nan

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


def _is_latent(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, "kv_lora_rank", None))


def _checked(given: Format | str, is_latent: bool) -> Format | str:
    """Octave's presets stay names until a layer knows its head size."""
    found = resolve(given, "soa", head_dim=64, latent=is_latent)
    if found.latent and not is_latent:
        raise ValueError(f"expected a format of keys and values, got a latent's, {given}")
    return given if found != resolve(given, "soa", head_dim=128, latent=is_latent) else found


def _format_of_each(
    types: list[str],
    given: Format | str | Sequence[Format | str | None],
    boundary: int | None,
    is_latent: bool,
) -> list[Format | str | None]:
    """None for a layer that stays unquantized."""
    count = len(types)
    if isinstance(given, Sequence) and not isinstance(given, str):
        if len(given) != count:
            raise ValueError(f"expected a format for each of {count} layers, got {len(given)}")
        formats, boundary = (
            [None if each is None else _checked(each, is_latent) for each in given],
            boundary or 0,
        )
    else:
        formats = [_checked(given, is_latent)] * count
    if boundary is None:
        hybrid = any(kind not in ATTENTION_TYPES for kind in types)
        first = resolve(formats[0] or "bf16", "soa", head_dim=64, latent=is_latent)
        skipped = models.boundary_layers(count, first, hybrid=hybrid)
    else:
        skipped = [index for index in range(count) if not boundary <= index < count - boundary]
    return [None if index in skipped else each for index, each in enumerate(formats)]
