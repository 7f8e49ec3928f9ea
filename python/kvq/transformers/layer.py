"""One layer's packed blocks, and the ops that write and read them."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

import kvq.torch
from kvq.calibration import Calibration
from kvq.formats import Format, parse, resolve
from kvq.torch.tuning import LargeKeyBiasError, LayerFormat, settle
from kvq.torch.weights import AttentionWeights
from kvq.transformers.blocks import BlockAllocator, Ranges, Step
from kvq.transformers.raw_tokens import RawStep

# kvq has one set of kernels for a few query tokens a sequence, and one for any number.
_FEW_QUERIES, MOST_QUERIES = 16, 2**20
# Each has a mask as long as its sequence.
_RANGES_AT_ONCE = 256


@dataclass(frozen=True)
class ModelFacts:
    """What a layer needs of its model to settle a format."""

    index: int = 0
    context: int = 1
    # The share of a key's channels that RoPE turns.
    rope_share: float = 1
    calibration: Calibration | None = None
    # With MLA, a layer's key is the RoPE part alone, and its value the latent.
    is_latent: bool = False
    # Whether the blocks wait in host memory between passes.
    offloads: bool = False
    max_cache_len: int | None = None


class PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    """`blocks` holds its tokens, as uint8 `[blocks, BS, Hk, slot]`, and `raw` a few again."""

    supports_early_init = False
    is_croppable = True
    # Transformers' name for keeping what a crop may need again.
    record_past = False
    raw: torch.Tensor | None = None
    # Its place in a pass. A model that loops adds layers to the cache which run before the last.
    turn = 0
    _facts = ModelFacts()
    # With MLA, whether the last tokens that it was given have yet to reach kvq's attention.
    awaits_attention = False
    # Whether tensors on the cpu stand for those of a GPU, as they do in an export.
    is_for_gpu = False
    # Until `start`, and in what release 0.1 pickled.
    _settled: LayerFormat | None = None
    # Those for all the positions that `make_room` was given.
    _lasting_parameters: dict[str, torch.Tensor] | None = None

    def __init__(
        self, cache_format: Format | str | None, allocator: BlockAllocator, facts: ModelFacts
    ) -> None:
        """Without a format, the layer is unquantized."""
        CacheLayerMixin.__init__(self)
        self.allocator = allocator
        self.is_sliding = allocator.window is not None
        self.is_compileable = facts.max_cache_len is not None
        self._chosen_format, self._facts = cache_format, facts
        PagedLayer.reset(self)

    def reset(self) -> None:
        self.format: Any = self._chosen_format
        self.blocks = torch.empty(0, dtype=torch.uint8)
        self.raw = self._settled = self._lasting_parameters = None
        self.is_initialized = self.awaits_attention = False
        self._positions = 0
        self.allocator.reset()

    @property
    def nbytes(self) -> int:
        return int(self.blocks.nbytes + (0 if self.raw is None else self.raw.nbytes))

    @property
    def is_latent(self) -> bool:
        return self._facts.is_latent

    @property
    def turns_mean(self) -> bool:
        return bool(self._settled and self._settled.frequencies)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A label belongs to memory, so a copy of the blocks has none yet."""
        self.__dict__.update(state)
        self._labelled(self.blocks)

    def lazy_initialization(self, *_: Any, **__: Any) -> None:
        """The format waits for `start`, which knows the layer's weights."""

    def update(self, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError("a paged layer takes its keys through PagedCache.update")

    def start(self, weights: AttentionWeights, key: torch.Tensor) -> None:
        facts, plain = self._facts, _plain_format(key.dtype, self._facts.is_latent)
        sizes = plain.head_dim(weights.head_dim, weights.value_dim), weights.value_dim
        quantized = weights.value_dim if facts.is_latent else weights.head_dim
        turning = int(quantized * facts.rope_share)
        wanted = resolve(self.format or plain, "soa", quantized, turning, facts.is_latent)
        try:
            place = facts.calibration, facts.index
            self._settled = settle(wanted, weights, key.device, facts.context, *place)
        except LargeKeyBiasError:
            self._settled = LayerFormat(plain)
        self.format = self._settled.format
        self._format_text, self._raw_text = str(self.format), str(plain)

        def new_cache(blocks: int, block_size: int, held: Format) -> torch.Tensor:
            shape = blocks, block_size, weights.kv_heads, held.slot_bytes(*sizes)
            return key.new_zeros(shape, dtype=torch.uint8)

        self.blocks = new_cache(0, self.allocator.block_size, self.format)
        if self.format.raw_tokens:
            self.raw = new_cache(len(key) * self.format.raw_tokens, 1, plain)
        self.is_initialized = True

    @contextlib.contextmanager
    def resident(self, device: torch.device) -> Iterator[None]:
        """Within this, an offloaded layer's blocks are on that device."""
        self._move_blocks(device)
        try:
            yield
        finally:
            self._move_blocks(torch.device("cpu"))

    def _move_blocks(self, device: torch.device) -> None:
        if self._facts.offloads and self.is_initialized and self.blocks.device != device:
            self.blocks = self._labelled(self.blocks.to(device))

    def _labelled(self, blocks: torch.Tensor) -> torch.Tensor:
        return kvq.label_cache(blocks, self._format_text) if len(blocks) else blocks

    def export(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Its tensors, in host memory and without what was dropped, and a description."""
        if self._settled is None:
            raise ValueError("expected a cache to save that this release filled, got one of 0.1")
        tensors, live, is_used = self.allocator.export()
        blocks = self._labelled(self.blocks[torch.tensor(live).long()].cpu())
        # Only a store knows where a slot's bytes lie.
        slots = torch.tensor(~is_used).flatten().nonzero()[:, 0]
        parameters = {
            name: each.cpu() for name, each in self._parameters_at(0 * slots.int()).items()
        }
        if len(slots):
            zeros = (torch.zeros(len(slots), blocks.shape[2], each) for each in self._channels)
            torch.ops.kvq.store_(blocks, *zeros, slots, self._format_text, **parameters)
        tensors |= {
            "blocks": blocks,
            **{name: parameters[name] for name in self._settled.parameters},
        }
        if self.raw is not None:
            dropped = self.allocator.dropped_raw_slots(self.format.raw_first, self.format.raw_last)
            tensors["raw"] = self.raw.cpu().index_fill(0, torch.tensor(dropped), 0)
        return tensors, {
            "format": self._format_text,
            "raw_format": self._raw_text,
            "channels": self._channels,
            "frequencies": self._settled.frequencies,
            "block_size": self.allocator.block_size,
            "window": self.allocator.window,
        }

    def restore(self, tensors: Mapping[str, torch.Tensor], described: Mapping[str, Any]) -> None:
        self._format_text, self._raw_text = described["format"], described["raw_format"]
        self.format, self._channels = parse(self._format_text), tuple(described["channels"])
        self.blocks, self.raw = tensors["blocks"], tensors.get("raw")
        sizes = self.format.head_dim(*self._channels), self._channels[1]
        names = self.format.parameter_shapes(self.blocks.shape[2], *sizes)
        parameters = {name: tensors[name] for name in names}
        self._settled = LayerFormat(self.format, parameters, tuple(described["frequencies"]))
        self.allocator.restore(tensors, len(self.blocks))
        self._positions, self.is_initialized = self.allocator.positions, True
        self._move_blocks(torch.device("cpu"))

    def _parameters(self) -> dict[str, torch.Tensor]:
        if self._lasting_parameters is not None:
            return self._lasting_parameters
        return (
            self._settled.tensors_for(self._positions, self.blocks.device) if self._settled else {}
        )

    def _parameters_at(self, positions: torch.Tensor) -> dict[str, torch.Tensor]:
        return self._parameters() | ({"positions": positions} if self.turns_mean else {})

    def _raw_step(self, step: Step) -> RawStep:
        return step.raw_step(self.allocator, self.format.raw_first, self.format.raw_last)

    def store(self, key: torch.Tensor, value: torch.Tensor, step: Step) -> None:
        """Takes `[batch, heads, positions, D]`."""
        if (count := key.shape[2]) > MOST_QUERIES:
            raise ValueError(f"expected at most {MOST_QUERIES} tokens at once, got {count}")
        if (
            self.raw is not None
            and (own := str(_plain_format(key.dtype, self._facts.is_latent))) != self._raw_text
        ):
            raise ValueError(
                f"expected keys for raw tokens of {self._raw_text}, got some for {own}"
            )
        self._channels = key.shape[3], value.shape[3]
        self._positions += count
        try:
            self._prepare(step)
            self.write(key, value, step)
        except BaseException:
            self._positions -= count
            raise

    def _prepare(self, step: Step) -> None:
        """Adds and copies the step's blocks, and brings back raw tokens that a crop has lost."""
        if (lacking := self.allocator.blocks - len(self.blocks)) > 0:
            added = self.blocks.new_zeros(lacking, *self.blocks.shape[1:])
            self.blocks = self._labelled(torch.cat([self.blocks, added]))
        if step.copies is not None:
            self.blocks[step.copies[1]] = self.blocks[step.copies[0]]
        if self.raw is not None and len((raw := self._raw_step(step)).lost_slots):
            lost = self.load(raw.lost_slots, raw.lost_positions, *self._channels)
            torch.ops.kvq.store_(self.raw, *lost, raw.lost_raw_slots, self._raw_text)

    def write(self, key: torch.Tensor, value: torch.Tensor, step: Step) -> None:
        if step.slot_mapping.shape[0] == 0:
            return
        rows = [_rows_of(states, step.rows) for states in (key, value)]
        inputs = self.blocks, *rows, step.slot_mapping, self._format_text
        torch.ops.kvq.store_(*inputs, **self._parameters_at(step.positions))
        if self.raw is not None:
            slots = self._raw_step(step).slot_mapping
            torch.ops.kvq.store_(self.raw, *rows, slots, self._raw_text)

    def make_room(self, positions: int) -> None:
        """Follows the allocator's `reserve`. Until `catch_up`, no tensor of the layer moves."""
        self._lasting_parameters = self.parameters_for(positions)
        self._prepare(self.allocator.latest_step(self.blocks.device))
        for tensor in (self.blocks, self.raw, *self._lasting_parameters.values()):
            if tensor is not None:
                torch._dynamo.mark_static_address(tensor)

    def parameters_for(self, positions: int) -> dict[str, torch.Tensor]:
        assert self._settled is not None
        return self._settled.tensors_for(positions, self.blocks.device)

    def adopt(
        self, blocks: torch.Tensor, raw: torch.Tensor | None, parameters: dict[str, torch.Tensor]
    ) -> None:
        """From now on it writes and reads these, which are its caller's."""
        self.blocks, self.raw, self._lasting_parameters = blocks, raw, parameters

    def catch_up(self) -> None:
        self._positions, self._lasting_parameters = self.allocator.positions, None

    def load(
        self, slots: torch.Tensor, positions: torch.Tensor, key_dim: int, value_dim: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """What the slots decode to, as float32 `[tokens, heads, D]`."""
        inputs = self.blocks, slots, self._format_text, self.format.head_dim(key_dim, value_dim)
        key, value = torch.ops.kvq.load(
            *inputs, value_dim=value_dim, **self._parameters_at(positions)
        )
        return key, value

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        step: Step,
        bias: torch.Tensor | None,
        **options: Any,
    ) -> torch.Tensor:
        """Takes `[batch, heads, positions, D]`, and gives `[batch, positions, heads, D]`.

        A `bias` has a column for each position so far, and says alone which of them a row sees.
        """
        batch, heads, count, _ = query.shape
        options |= {"value_dim": value.shape[3], **self._parameters()}
        if bias is not None:
            bias = self._by_token(bias.expand(batch, -1, count, -1))
        if step.rows is None:
            output = self._attend_tokens(query, key, value, step, bias, options)
        else:
            output = query.new_zeros(batch * count, heads, value.shape[3])
            if len(step.rows):
                output[step.rows] = self._attend_tokens(query, key, value, step, bias, options)
        if ranges := step.ranges:
            for first in range(0, len(ranges.rows), _RANGES_AT_ONCE):
                some = Ranges(*(each[first:][:_RANGES_AT_ONCE] for each in vars(ranges).values()))
                output[some.rows] = self._attend_ranges(query, step, some, bias, options)
        return output.unflatten(0, (batch, count))

    def _by_token(self, bias: torch.Tensor) -> torch.Tensor:
        """Moves each sequence's tokens before its padding, as they lie in the cache."""
        is_token = self.allocator.cached(len(bias), bias.shape[3])
        order = torch.tensor((~is_token).argsort(kind="stable"), device=bias.device)
        return bias.take_along_dim(order[:, None, None], dim=3)

    def _attend_tokens(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        step: Step,
        bias: torch.Tensor | None,
        options: dict[str, Any],
    ) -> torch.Tensor:
        count = query.shape[2]
        options = options | {"window": self.allocator.window}
        if count > 1 or step.rows is not None:
            options["query_start_loc"] = step.query_start_loc
            is_few = statically_known_true(count <= _FEW_QUERIES)
            options["max_query_len"] = _FEW_QUERIES if is_few else MOST_QUERIES
        if bias is not None:
            options["bias"] = _rows_of(bias, step.rows)
            options["lookahead"] = options.get("max_query_len")
        if count > 1 and self.allocator.raw_prefill:
            # A GPU multiplies 16-bit floats.
            narrows = key.dtype == torch.float32 and (key.is_cuda or self.is_for_gpu)
            for name, states in (("chunk_key", key), ("chunk_value", value)):
                options[name] = _rows_of(states.bfloat16() if narrows else states, step.rows)
        if self.raw is not None:
            options |= {"raw_cache": self.raw, "raw_slots": self._raw_step(step).raw_slots}
        inputs = (_rows_of(query, step.rows), self.blocks, step.block_table, step.seq_lens)
        return torch.ops.kvq.paged_attention(*inputs, self._format_text, **options)

    def _attend_ranges(
        self,
        query: torch.Tensor,
        step: Step,
        ranges: Ranges,
        bias: torch.Tensor | None,
        options: dict[str, Any],
    ) -> torch.Tensor:
        """Each row is a sequence of its own. The raw cache does not hold its last tokens."""
        lengths, window = ranges.end, self.allocator.window
        if bias is not None:
            bias, lengths, window = (
                _rows_of(bias, ranges.rows),
                step.seq_lens[ranges.sequences],
                None,
            )
        elif window:
            tokens = torch.arange(self._positions, device=query.device)
            bias = torch.where(tokens < ranges.first[:, None, None], -torch.inf, 0)
        inputs = (
            _rows_of(query, ranges.rows),
            self.blocks,
            step.block_table[ranges.sequences],
            lengths,
        )
        quantized = str(replace(self.format, raw_first=0, raw_last=0))
        return torch.ops.kvq.paged_attention(
            *inputs, quantized, bias=bias, window=window, **options
        )

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """This and `reorder_cache` leave the allocator, which layers share, to the PagedCache."""
        self._positions = max(self._positions + tokens_to_remove, 0)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if self.raw is not None:
            by_sequence = self.raw.unflatten(0, (-1, self.format.raw_tokens))
            chosen = by_sequence[beam_idx.to(self.raw.device)].flatten(0, 1)
            # A captured graph knows the address.
            self.raw = self.raw.copy_(chosen) if chosen.shape == self.raw.shape else chosen

    def get_seq_length(self) -> int:
        """Counts padding, as Transformers does."""
        return self._positions

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._positions + query_length, 0

    def get_max_length(self) -> int:
        return self._facts.max_cache_len or -1


class HybridPagedLayer(PagedLayer, LinearAttentionLayer):  # type: ignore[misc]
    """Attention beside a Mamba or convolution state, which is Transformers' own."""

    lazy_initialization = LinearAttentionLayer.lazy_initialization

    def __init__(self, *arguments: Any, number_of_states: int) -> None:
        LinearAttentionLayer.__init__(self, number_of_states)
        PagedLayer.__init__(self, *arguments)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        PagedLayer.reset(self)

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        return bool(super(CacheLayerMixin, self).is_croppable)

    def activate_past_recording(self, **options: Any) -> None:
        LinearAttentionLayer.activate_past_recording(self, **options)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        PagedLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        PagedLayer.reorder_cache(self, beam_idx)


@functools.cache
def _plain_format(dtype: torch.dtype, is_latent: bool) -> Format:
    return Format.preset("f16" if dtype == torch.float16 else "bf16", "aos", latent=is_latent)


def _rows_of(states: torch.Tensor, rows: torch.Tensor | None) -> torch.Tensor:
    """From `[batch, heads, positions, D]` to `[rows, heads, D]`."""
    flat = states.transpose(1, 2).flatten(0, 1)
    return flat if rows is None else flat[rows]
