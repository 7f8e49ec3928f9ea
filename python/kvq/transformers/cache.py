"""The cache object that a Transformers model takes."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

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
from kvq.transformers import files, states
from kvq.transformers.attention import IMPLEMENTATION, LATENT_UPDATE, CachedStates, Update
from kvq.transformers.blocks import BlockAllocator
from kvq.transformers.callers import layers_of_caller
from kvq.transformers.layer import HybridPagedLayer, ModelFacts, PagedLayer
from kvq.transformers.static_steps import StaticSteps
from kvq.transformers.support import (
    ATTENTION_TYPES,
    HYBRID_TYPES,
    STOCK_TYPES,
    check_cache_holds_all,
    check_layers,
    check_model,
    keeps_own_states,
)


class PagedCache(Cache):  # type: ignore[misc]
    """A model's keys and values, packed in kvq's blocks. docs/transformers.md describes it."""

    _static: StaticSteps | None = None
    # Of the latest pass that was planned on the host, for a model with states.
    _checkpoint: states.Checkpoint | None = None
    # Where the latest pass began, for a model that keeps its own states.
    _begun_at = 0
    # The layers that every pass must reach, as far as they are known.
    _expected: frozenset[int] = frozenset()

    def __init__(
        self,
        config: PreTrainedConfig,
        format: Format | str | Sequence[Format | str | None],
        *,
        calibration: Calibration | str | os.PathLike[str] | None = None,
        block_size: int = 16,
        boundary_layers: int | None = None,
        raw_prefill: bool = True,
        offloading: bool = False,
        max_cache_len: int | None = None,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"expected a model's config, got {type(config).__name__}")
        if block_size < 1:
            raise ValueError(f"expected a block_size of at least 1, got {block_size}")
        if boundary_layers is not None and boundary_layers < 0:
            raise ValueError(f"expected boundary_layers of at least 0, got {boundary_layers}")
        if max_cache_len is not None and max_cache_len < 1:
            raise ValueError(f"expected a max_cache_len of at least 1, got {max_cache_len}")
        if max_cache_len and offloading:
            raise ValueError("expected offloading or a max_cache_len, got both")
        check_model(config)
        self._static = StaticSteps(max_cache_len) if max_cache_len else None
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
            facts = ModelFacts(
                index, context, rope_share, calibration, is_latent, offloading, max_cache_len
            )
            layers.append(layer_class(formats[index], allocators[window], facts, **option))
        super().__init__(layers=layers)

    def __bool__(self) -> bool:
        """Phi-3 replaces a true cache by its own when a prompt is longer than its first context."""
        return self._running() is not None or any(True for _ in self._started_layers())

    @property
    def nbytes(self) -> int:
        """The size of every layer's blocks, used or not, and of its raw tokens."""
        return sum(layer.nbytes for layer in self.layers if isinstance(layer, PagedLayer))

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
        static = self._running()
        if static is None or key_states.shape[2] != 1:
            self._begin_on_host(layer_idx, key_states.shape[2])
            static = self._running()
        if static is not None and self._has_states and static.is_last(layer):
            states.assert_in_step(states.started(self.layers), static.position)
        if layer.is_latent:
            update = Update(layer, value_states, key_states, self._advice, static)
            return self._update_latent(update, kwargs)
        update = Update(layer, key_states, value_states, self._advice, static)
        return CachedStates(update, key_states), CachedStates(update, value_states)

    def _running(self) -> StaticSteps | None:
        return self._static if self._static is not None and self._static.is_running else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin_on_host(self, layer_idx: int, count: int) -> None:
        if torch.compiler.is_exporting():
            raise ValueError(
                "expected to export a step of one token, on a PagedCache with a max_cache_len that "
                "has run such a step, got a pass that is planned on the host. "
                "kvq.iree.compile_model exports a prefill too"
            )
        layer = self.layers[layer_idx]
        if not layer.get_seq_length():
            layer.turn = len(list(self._started_layers()))
        if layer is next(self._started_layers(), layer):
            # The layers with states that come before it have run already.
            self._begin_pass(count, states_may_lead=True)
            if not layer.get_seq_length():
                paged = (i for i, each in enumerate(self.layers) if isinstance(each, PagedLayer))
                self._expected = frozenset(paged) & layers_of_caller()
        elif self._static is not None:
            self._static.check_room(layer.get_seq_length() + count)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin_pass(self, count: int, states_may_lead: bool = False) -> None:
        self._settle(count if states_may_lead else 0)
        if self._has_states and not states_may_lead:
            past = self.get_seq_length()
            if self._checkpoint is None or self._checkpoint.positions != past:
                self._checkpoint = None  # Two copies must not be alive at once.
                self._checkpoint = states.Checkpoint.of(states.started(self.layers), past)
        if self._static is not None:
            self._static.check_room(self.get_seq_length() + count)
            if count == 1 and (layers := list(self._started_layers())):
                self._static.start(layers)

    def _update_latent(
        self, update: Update, attention_keywords: dict[str, Any] | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The model expands what this gives, so the update goes among its attention's keywords."""
        layer, latent, rope = update.layer, update.value, update.key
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
        attention_keywords[LATENT_UPDATE] = update
        if update.is_first:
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

    def _started_layers(self) -> Iterator[PagedLayer]:
        """A model may leave some of its config's layers unused."""
        return (
            each for each in self.layers if isinstance(each, PagedLayer) and each.get_seq_length()
        )

    def _allocators(self) -> set[BlockAllocator]:
        return {layer.allocator for layer in self._started_layers()}

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """A pass counts once every layer has stored it. Between static steps, this is a tensor."""
        if (static := self._running()) is not None:
            return static.position.clone()
        return min(int(super().get_seq_length(layer_idx)), self._whole_length())

    def _whole_length(self) -> int:
        """The least of the layers that saw a pass, or should have. States alone make no pass."""
        paged = [layer.get_seq_length() for layer in self._started_layers()]
        paged += [self.layers[index].get_seq_length() for index in self._expected]
        return min(paged + states.positions(states.started(self.layers))) if paged else 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if keeps_own_states(self._config) and not torch.compiler.is_compiling():
            # Its first layer has no attention, so get_seq_length() is always 0.
            past = int(static.position) if (static := self._running()) else self._whole_length()
            if 0 < past == self._begun_at:
                check_cache_holds_all(self._config, "go on from an interrupted pass")
            self._begun_at = past
        is_planned = query_length == 1 and self._running() is not None
        needs_beginning = not is_planned and (self._static is not None or self._has_states)
        if needs_beginning and not self._is_within(layer_idx, query_length):
            self._begin_pass(query_length)
        if (static := self._running()) is None:
            return self.get_seq_length(layer_idx) + query_length, 0
        if not torch.compiler.is_compiling():
            static.count_step()
        return static.limit, 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _is_within(self, layer_idx: int, count: int) -> bool:
        """Inkling asks for a mask's sizes in each layer, between its convolution and its store."""
        layer = self.layers[layer_idx]
        if self._running() is not None or not isinstance(layer, HybridPagedLayer):
            return False
        return states.positions(states.started([layer])) == [layer.get_seq_length() + count]

    def update_conv_state(
        self, conv_states: torch.Tensor, layer_idx: int, state_idx: int = 0, **options: Any
    ) -> Any:
        is_first = not self.has_previous_state(layer_idx, state_idx)
        if is_first and self._checkpoint is not None and self._checkpoint.positions:
            raise ValueError(states.DISAGREE)
        return super().update_conv_state(conv_states, layer_idx, state_idx, **options)

    def reset(self) -> None:
        if self._static is not None:
            self._static.is_running = False
        self._checkpoint, self._begun_at, self._expected = None, 0, frozenset()
        super().reset()

    @property
    def _has_states(self) -> bool:
        """As Mamba and its like do."""
        return any(self.is_linear) or any(
            isinstance(each, HybridPagedLayer) for each in self.layers
        )

    def _settle(self, lead: int = 0) -> None:
        """Brings the allocators and the layers to the end of the last whole pass.

        Within a pass, some states may rightly be its `lead` tokens further.
        """
        if self._static is not None:
            self._static.stop()
        past, with_states = self._whole_length(), states.started(self.layers)
        if set(states.positions(with_states)) - {past, past + lead}:
            if not past and not lead:
                self.reset()
            elif lead or self._checkpoint is None or self._checkpoint.positions != past:
                raise ValueError(states.DISAGREE)
            else:
                self._checkpoint.roll_back(with_states)
        for allocator in self._allocators():
            allocator.undo_pass(past)
        for layer in self._started_layers():
            PagedLayer.crop(layer, past - layer.get_seq_length())

    def crop(self, tokens_to_remove: int) -> None:
        """Takes minus the number of positions to drop, as Transformers' own caches do."""
        if (change := int(tokens_to_remove)) > 0:
            raise ValueError(f"expected minus the number of tokens to remove, got {change}")
        if change:
            check_cache_holds_all(self._config, "crop")
        self._settle()
        self._checkpoint = None
        allocators = self._allocators()
        kept = {each: max(each.positions + change, 0) for each in allocators}
        for allocator, positions in kept.items():
            allocator.check_crop(positions)
        # A layer with a state may refuse, and then nothing must have changed.
        for layer in sorted(self.layers, key=lambda layer: type(layer) is PagedLayer):
            layer.crop(change)
        for allocator, positions in kept.items():
            allocator.crop(positions)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """The batch becomes those sequences. One that stands several times shares its blocks."""
        check_cache_holds_all(self._config, "change the batch")
        self._settle()
        self._checkpoint = None
        if not (allocators := self._allocators()):
            return
        batch = next(iter(allocators)).batch
        # As an index of a tensor, it may also be a mask or count from the end.
        chosen = torch.arange(batch)[torch.as_tensor(beam_idx, device="cpu")]
        if chosen.dim() != 1 or not len(chosen):
            raise ValueError(f"expected a list of at least one sequence, got {beam_idx}")
        super().reorder_cache(chosen)
        for allocator in allocators:
            allocator.select(chosen.numpy())

    def save(self, path: str | os.PathLike[str]) -> None:
        check_cache_holds_all(self._config, "save")
        self._settle()
        started = list(self._started_layers())
        layers = {index: layer for index, layer in enumerate(self.layers) if layer in started}
        model = Calibration.identify(self._config)
        files.save(Path(path).expanduser(), model, layers, states.started(self.layers))

    def load(self, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Self:
        """Replaces its tokens by the file's, which keep the formats that they were saved in."""
        saved = files.SavedCache.read(Path(path).expanduser(), torch.device(device))
        expected = Calibration.identify(self._config)
        pairs = [(field, value, saved.model.get(field)) for field, value in expected.items()]
        for index, (_, described) in saved.layers.items():
            allocator = getattr(dict(enumerate(self.layers)).get(index), "allocator", None)
            for field in ("block_size", "window"):
                own = getattr(allocator, field, None)
                pairs.append((f"{field} in layer {index}", own, described.get(field)))
        for index in saved.states:
            kind = dict(enumerate(self.layers)).get(index)
            pairs.append((f"state in layer {index}", hasattr(kind, "conv_states"), True))
        for field, own, actual in pairs:
            if own != actual:
                raise ValueError(f"expected '{path}' to have a {field} of {own!r}, got {actual!r}")
        self.reset()
        for index, layer in saved.layers.items():
            self.layers[index].restore(*layer)
        for index, tensors in saved.states.items():
            states.restore(self.layers[index], tensors)
        return self

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if allocator := next(iter(self._allocators()), None):
            self.reorder_cache(torch.arange(allocator.batch).repeat_interleave(repeats))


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
