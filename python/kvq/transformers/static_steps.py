"""Decode steps that plan themselves on the device, so that they can be compiled and captured.

Their blocks are reserved ahead. A replayed graph runs no Python, so only the device knows how many
steps there were, and the allocators catch up when anything else needs them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from kvq.transformers.blocks import BlockAllocator, Step
from kvq.transformers.layer import PagedLayer
from kvq.transformers.masks import as_bias
from kvq.transformers.raw_tokens import RawStep

_REFUSAL = (
    "expected a decode step within max_cache_len, with a mask that shows just the cached tokens "
    "and the new one, no padding after a token in a sliding window, and for a calibrated cache "
    "the next position_ids"
)


@dataclass(frozen=True)
class StaticStep(Step):
    """It plans its raw tokens from its own tensors."""

    # Each row's sequence, or None if each has one row.
    sequences: torch.Tensor | None = None
    _raw_steps: dict[tuple[int, int], RawStep] = field(default_factory=dict)

    def raw_step(self, allocator: BlockAllocator, first: int, last: int) -> RawStep:
        if (first, last) not in self._raw_steps:
            self._raw_steps[first, last] = self._plan_raw_tokens(first, last)
        return self._raw_steps[first, last]

    def _plan_raw_tokens(self, first: int, last: int) -> RawStep:
        device, kept = self.seq_lens.device, first + last
        starts = torch.arange(self.seq_lens.shape[0], device=device) * kept

        def within_sequence(tokens: torch.Tensor) -> torch.Tensor:
            return torch.where(tokens < first, tokens, first + (tokens - first) % max(last, 1))

        entries = torch.arange(kept, device=device)
        gaps = (self.seq_lens[:, None] - kept).clamp(min=0)
        listed = torch.where(entries < first, entries, entries + gaps)
        of_rows = slice(None) if self.sequences is None else self.sequences
        is_raw = (self.positions < first) | (self.positions >= self.seq_lens[of_rows] - last)
        slots = starts[of_rows] + within_sequence(self.positions)
        nothing = entries[:0]
        return RawStep(
            torch.where(is_raw & (self.slot_mapping >= 0), slots, -1),
            (starts[:, None] + within_sequence(listed)).int(),
            *[nothing] * 3,
        )


class StaticSteps:
    """It outlives each run of steps, so that a graph's tensors keep their addresses."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # Whether the device, and not the allocators, knows the cache's state.
        self.is_running = False
        self._state: dict[str, torch.Tensor] = {}
        self._steps: dict[int | None, StaticStep] = {}

    @property
    def position(self) -> torch.Tensor:
        return self._state["position"]

    def start(self, layers: Sequence[PagedLayer]) -> None:
        """`layers` are those that the model uses."""
        device, *others = dict.fromkeys(layer.blocks.device for layer in layers)
        if others:
            raise ValueError(
                f"expected a cache with a max_cache_len on one device, got {device} and {others[0]}"
            )
        for allocator in dict.fromkeys(layer.allocator for layer in layers):
            table = allocator.reserve(self.limit, layers[0].record_past)
            self._keep(f"table {allocator.window}", torch.tensor(table, device=device))
        for layer in layers:
            layer.make_room(self.limit)
        cached = allocator.cached(allocator.batch, allocator.positions)
        is_token = np.pad(cached, ((0, 0), (0, self.limit - allocator.positions)))
        self._keep("is_token", torch.tensor(is_token, device=device))
        self._keep("position", torch.tensor(allocator.positions, device=device))
        self._layers = sorted(layers, key=lambda layer: layer.turn)
        self._most_positions = allocator.positions
        self._steps, self.is_running = {}, True

    def _keep(self, name: str, tensor: torch.Tensor) -> None:
        kept = self._state.get(name)
        if kept is not None and (kept.shape, kept.device) == (tensor.shape, tensor.device):
            kept.copy_(tensor)
        else:
            torch._dynamo.mark_static_address(tensor)
            self._state[name] = tensor

    def stop(self) -> None:
        if not self.is_running:
            return
        is_token = self._state["is_token"][:, : int(self.position)].cpu().numpy().copy()
        for allocator in dict.fromkeys(layer.allocator for layer in self._layers):
            allocator.catch_up(is_token, was_interrupted=bool(self._steps))
        for layer in self._layers:
            layer.catch_up()
        self.is_running = False

    def count_step(self) -> None:
        """Refuses a step past the limit. It waits for the device only if this could be one."""
        if self.position.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        if self._most_positions >= self.limit:
            self._most_positions = int(self.position)
        self.check_room(self._most_positions + 1)
        self._most_positions += 1

    def check_room(self, positions: int) -> None:
        if positions > self.limit:
            raise ValueError(
                f"expected at most max_cache_len={self.limit} positions, got {positions}"
            )

    def is_last(self, layer: PagedLayer) -> bool:
        return layer is self._layers[-1]

    def store(
        self,
        layer: PagedLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: object,
        position_ids: torch.Tensor | None,
    ) -> StaticStep:
        """A step counts once every layer has stored it."""
        if layer is self._layers[0]:
            self._steps = {}
        if (window := layer.allocator.window) not in self._steps:
            turns_mean = any(each.turns_mean for each in self._layers)
            self._steps[window] = self._plan(layer, mask, position_ids if turns_mean else None)
        step = self._steps[window]
        if len(key) != (batch := len(step.seq_lens)):
            raise ValueError(f"expected the cache's batch of {batch}, got {len(key)}")
        layer.write(key, value, step)
        if self.is_last(layer):
            is_new = (step.slot_mapping[:, None] >= 0) & (self._columns() == self.position)
            self._state["is_token"].logical_or_(is_new)
            # With a plain 1, torch.export would do this to the real tensor, and not record it.
            self.position.add_(torch.ones_like(step.seq_lens[0]))
            self._steps = {}
        return step

    def _columns(self) -> torch.Tensor:
        return torch.arange(self.limit, device=self.position.device)

    def _plan(
        self, layer: PagedLayer, mask: object, position_ids: torch.Tensor | None
    ) -> StaticStep:
        cached, columns = self._state["is_token"], self._columns()
        shape = len(cached), 1, 1, self.limit
        if not isinstance(mask, torch.Tensor) or mask.shape not in (shape, (1, *shape[1:])):
            raise ValueError(
                f"expected a mask of shape {shape} with max_cache_len, "
                f"got {tuple(getattr(mask, 'shape', ()))}"
            )
        bias = as_bias(mask[:, 0, 0]).expand_as(cached)
        window, size = layer.allocator.window or self.limit, layer.allocator.block_size
        is_new = (bias == 0) & (columns == self.position)
        before, is_token = cached.sum(1), is_new.any(1)
        seen = (cached | is_new) & (columns > self.position - window)
        lengths = before + is_token
        is_good = (bias == torch.where(seen, 0, -torch.inf)).all() & (self.position < self.limit)
        is_good &= (seen.sum(1) == lengths.clamp(max=window)).all()
        if position_ids is not None:
            is_good &= ((position_ids[:, 0] == before) | ~is_token).all()
        # As with an index past a StaticCache, this raises on the cpu and stops a GPU.
        torch._assert_async(is_good, _REFUSAL)

        table = self._state[f"table {layer.allocator.window}"]
        entries = (before // size).clamp(max=table.shape[1] - 1)
        slots = table.gather(1, entries[:, None])[:, 0].long() * size + before % size
        return StaticStep(
            slot_mapping=torch.where(is_token, slots, -1),
            block_table=table,
            seq_lens=lengths.int(),
            query_start_loc=torch.arange(len(cached) + 1, dtype=torch.int32, device=cached.device),
            positions=before.int(),
        )
