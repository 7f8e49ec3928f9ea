"""Gives each sequence of a padded batch its blocks, and describes a forward pass to the kernels.

Transformers counts positions, which include padding. The cache holds and counts only tokens.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvq.transformers.raw_tokens import Growth, Indices, RawStep, plan_raw_tokens, raw_slots_of

_NO_BLOCK = -1
# What an allocator knows of each sequence.
_BY_SEQUENCE = ("is_token", "is_kept", "table", "written")


@dataclass(frozen=True)
class Ranges:
    """Positions that each see a range of cached tokens which the kernels' own rule does not give.

    They are padding that follows a token, and tokens whose sliding window holds padding.
    """

    # Each one's index among the batch's positions, its sequence, and its range.
    rows: torch.Tensor
    sequences: torch.Tensor
    first: torch.Tensor
    end: torch.Tensor


@dataclass(frozen=True)
class Step:
    """One forward pass. Its rows are the tokens that are not padding, sequence by sequence."""

    slot_mapping: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_start_loc: torch.Tensor
    # Each row's index among its sequence's tokens.
    positions: torch.Tensor
    # Each row's index among the batch's positions, or None if there is no padding.
    rows: torch.Tensor | None = None
    ranges: Ranges | None = None
    # Shared blocks that it writes to, above the blocks that must first become their copies.
    copies: torch.Tensor | None = None

    def raw_step(self, allocator: "BlockAllocator", first: int, last: int) -> RawStep:
        return allocator.raw_step(first, last, self.seq_lens.device)


class BlockAllocator:
    """Layers with the same window use the same block numbers, so they share this.

    Sequences may share blocks too, until one of them writes to one.
    """

    # Those of the latest pass, once they are known to be right.
    _position_ids: torch.Tensor | None = None

    def __init__(self, block_size: int, window: int | None, raw_prefill: bool) -> None:
        self.block_size = block_size
        self.window = window
        self.raw_prefill = raw_prefill
        self.reset()

    def reset(self) -> None:
        self.blocks = 0
        self._is_token = np.zeros((0, 0), bool)
        # False where a sliding window has dropped a position.
        self._is_kept = np.zeros((0, 0), bool)
        self._table = self._table_before = np.zeros((0, 0), np.int32)
        # Each sequence's tokens after its last pass, with those that were cropped since.
        self._written = self._written_before = np.zeros(0, np.int64)
        self._steps: dict[torch.device, Step] = {}
        self._raw_steps: dict[tuple[int, int, torch.device], RawStep] = {}
        self._step_arrays: dict[str, Indices] = {}
        self._range_arrays: dict[str, Indices] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_is_token" not in state:
            # Release 0.1 pickled only each sequence's length. Its padding was mostly on the left,
            # and a mask that says otherwise is refused.
            state["_is_token"] = np.arange(state["_positions"], 0, -1) <= state["_lengths"][:, None]
        # The next pass plans its own steps.
        vars(self).update({"_raw_steps": {}} | state)
        if "_is_kept" not in state:
            self._written = self._is_token.sum(1)
            self._is_kept = self._is_token & self._in_window(self.positions)

    @property
    def positions(self) -> int:
        return int(self._is_token.shape[1])

    @property
    def batch(self) -> int:
        return len(self._is_token)

    def _in_window(self, position: int) -> NDArray[np.bool_]:
        """Which cached positions lie in the window of that one, or later."""
        return np.arange(self.positions) > position - (self.window or position + 1)

    def select(self, sequences: Indices) -> None:
        """The new batch, in which a sequence may stand several times."""
        for name in _BY_SEQUENCE:
            setattr(self, f"_{name}", getattr(self, f"_{name}")[sequences])

    def export(self) -> tuple[dict[str, torch.Tensor], Indices, NDArray[np.bool_]]:
        """Its state with only the live blocks, their present numbers, and their slots in use."""
        lengths, size = self._is_token.sum(1), self.block_size
        tokens = lengths[:, None] - size * np.arange(self._table.shape[1])
        is_live = (self._table != _NO_BLOCK) & (tokens > 0)
        blocks, renumbered = np.unique(self._table[is_live], return_inverse=True)
        table = np.full_like(self._table, _NO_BLOCK)
        table[is_live] = renumbered
        is_used = np.zeros((len(blocks), size), bool)
        sequences, positions = self._is_kept.nonzero()
        entries, offsets = np.divmod(self._is_token.cumsum(1)[sequences, positions] - 1, size)
        is_token = self._is_token[sequences, positions]
        is_used[table[sequences, entries][is_token], offsets[is_token]] = True
        arrays = {name: getattr(self, f"_{name}") for name in _BY_SEQUENCE} | {"table": table}
        return _to(torch.device("cpu"), arrays), blocks, is_used

    def restore(self, state: Mapping[str, torch.Tensor], blocks: int) -> None:
        vars(self).update({f"_{name}": state[name].cpu().numpy() for name in _BY_SEQUENCE})
        self.blocks = blocks

    def dropped_raw_slots(self, first: int, last: int) -> Indices:
        """Those that hold a token which a crop has dropped."""
        tokens = np.arange(self._written.max())
        is_dropped = (tokens >= self._is_token.sum(1)[:, None]) & (tokens < self._written[:, None])
        is_dropped &= (tokens < first) | (last > 0)
        return raw_slots_of(first, last, *is_dropped.nonzero())

    def check_crop(self, positions: int) -> None:
        is_missed = self._is_token & ~self._is_kept & self._in_window(positions)
        for sequence, position in np.argwhere(is_missed[:, :positions])[:1]:
            raise ValueError(
                f"expected a crop to tokens whose sliding window is still cached, got one that "
                f"needs position {position} of sequence {sequence}. "
                "Call activate_past_recording() before the passes to undo"
            )

    def crop(self, positions: int) -> None:
        """Keeps that many positions, and of those only what the next one sees."""
        self._is_token, self._is_kept = self._is_token[:, :positions], self._is_kept[:, :positions]
        self._release(self._is_token, positions)

    def undo_pass(self, past: int) -> None:
        """Some layers have not made its copies, so the sequences go back to the originals."""
        if self.positions > past:
            self._table = self._table_before
            self._written = np.maximum(self._written, self._written_before)
            self._is_token, self._is_kept = self._is_token[:, :past], self._is_kept[:, :past]

    def cached(self, batch: int, past: int) -> NDArray[np.bool_]:
        """Which of the first `past` positions hold a token."""
        if not past:
            return np.zeros((batch, 0), bool)
        if batch != len(self._is_token):
            raise ValueError(f"expected the cache's batch of {len(self._is_token)}, got {batch}")
        return self._is_token[:, :past]

    def step(
        self, is_token: NDArray[np.bool_], past: int, device: torch.device, keeps_past: bool = False
    ) -> Step:
        """The pass that adds the positions after `past`. The first layer to ask plans it.

        With `keeps_past`, a sliding window drops nothing until the next crop.
        """
        if past == (positions := self.positions):
            self._plan(is_token, past, keeps_past)
        elif is_token.shape[1] != positions:
            raise ValueError(
                f"expected every layer to hold {positions} positions, got one with {past}. "
                "After a forward pass that failed, call reset() or use a new cache"
            )
        elif is_token is not self._is_token and not np.array_equal(is_token, self._is_token):
            raise ValueError("expected the same padding in every layer, got masks that differ")
        return self.latest_step(device)

    def latest_step(self, device: torch.device) -> Step:
        if device not in self._steps:
            ranges = Ranges(**_to(device, self._range_arrays)) if self._range_arrays else None
            self._steps[device] = Step(**_to(device, self._step_arrays), ranges=ranges)
        return self._steps[device]

    def raw_step(self, first: int, last: int, device: torch.device) -> RawStep:
        """The latest pass, for layers that keep that many of a sequence's tokens raw."""
        if (key := (first, last, device)) not in self._raw_steps:
            arrays = plan_raw_tokens(first, last, self._growth, self._table, self.block_size)
            self._raw_steps[key] = RawStep(**_to(device, arrays))
        return self._raw_steps[key]

    def reserve(self, limit: int, keeps_past: bool) -> NDArray[np.int32]:
        """Plans a pass of no tokens, after which no sequence needs a block until that position.

        Gives the block table for all that time.
        """
        lengths, size = self._is_token.sum(1), self.block_size
        if not keeps_past:
            self._release(self._is_token, self.positions)
        entries = np.arange(-(-limit // size))
        ahead = entries - lengths[:, None] // size
        is_ahead = (ahead >= 0) & (entries * size < lengths[:, None] + limit - self.positions)
        # After its present block, a sliding window goes round a ring. That holds a block more than
        # the window, which a crop may need, and one for a step that is interrupted.
        ring = -(-self.window // size) + 3 if self.window else len(entries)
        sequences, wanted = (is_ahead & (ahead <= ring)).nonzero()
        self._table, copies = self._allocate(sequences, wanted, limit)
        in_ring = entries - np.maximum(ahead - 1, 0) // ring * ring
        self._reserved = np.take_along_axis(self._table, in_ring, 1)
        nothing = np.zeros(0, np.int64)
        self._step_arrays = dict.fromkeys(
            ("slot_mapping", "block_table", "seq_lens", "query_start_loc", "positions"), nothing
        ) | ({"copies": copies} if copies.size else {})
        self._growth = Growth(self._written, lengths, lengths, nothing, nothing)
        self._steps, self._raw_steps, self._range_arrays, self._written = {}, {}, {}, lengths
        return np.maximum(self._reserved, 0)

    def catch_up(self, is_token: NDArray[np.bool_], was_interrupted: bool) -> None:
        """Takes the positions after the steps that followed `reserve`."""
        lengths, added = is_token.sum(1), is_token[:, self.positions :]
        is_used = np.arange(self._reserved.shape[1]) * self.block_size < lengths[:, None]
        self._table = np.where(is_used, self._reserved, _NO_BLOCK).astype(np.int32)
        self._is_token, self._is_kept = is_token, np.concatenate([self._is_kept, added], 1)
        self._written = lengths + was_interrupted
        if added.size:
            self._release(is_token, max(self.positions - self.block_size, 0))

    def slots_of(self, sequence: int, tokens: torch.Tensor) -> torch.Tensor:
        """Where those of its tokens lie."""
        blocks = torch.tensor(self._table[sequence], dtype=torch.int64, device=tokens.device)
        return blocks[tokens // self.block_size] * self.block_size + tokens % self.block_size

    def check_positions(
        self, is_token: NDArray[np.bool_], past: int, position_ids: torch.Tensor
    ) -> None:
        """A key's mean turns with its index among the tokens, so RoPE must do so too."""
        if position_ids is self._position_ids and past != self._is_token.shape[1]:
            return
        expected = is_token.cumsum(1)[:, past:] - 1
        actual = np.broadcast_to(position_ids.cpu().numpy(), expected.shape)
        for at in map(tuple, np.argwhere((actual != expected) & is_token[:, past:])[:1]):
            raise ValueError(
                "expected position_ids that count each sequence's tokens from 0, as generate's do, "
                f"for a calibrated cache: {expected[at]} at [{at[0]}, {at[1]}], got {actual[at]}"
            )
        self._position_ids = position_ids

    def _plan(self, is_token: NDArray[np.bool_], past: int, keeps_past: bool) -> None:
        batch, positions = is_token.shape
        if past:
            self._check_kept(is_token[:, :past])
        else:
            self._table, self._written = np.zeros((batch, 0), np.int32), np.zeros(batch, np.int64)
            self._is_token = self._is_kept = np.zeros((batch, 0), bool)
        # Each new position sees its sequence's tokens from `first` to just before `end`.
        window = self.window or positions
        tokens_before = np.pad(is_token.cumsum(1), ((0, 0), (1, 0)))
        first = tokens_before[:, np.maximum(np.arange(past, positions) + 1 - window, 0)]
        end = tokens_before[:, past + 1 :]
        is_row = is_token[:, past:]
        is_range = np.where(is_row, first != np.maximum(end - window, 0), end > first)

        sequences, tokens, lengths = is_row.nonzero()[0], end[is_row] - 1, end[:, -1]
        stored = np.ones(len(tokens), bool)
        if self.raw_prefill and not keeps_past:
            # Rows read each other raw, so only ranges and later passes need them from the cache.
            needed = np.where(is_range, first, np.minimum(first[:, -1:], end[:, -1:] - 1)).min(1)
            stored = tokens >= needed[sequences]
        entries, offsets = np.divmod(tokens, self.block_size)
        if not keeps_past:
            self._release(is_token, past)
        table, copies = self._allocate(sequences[stored], entries[stored], int(lengths.max()))
        slots = table[sequences, entries].astype(np.int64) * self.block_size + offsets
        is_kept = np.pad(self._is_kept, ((0, 0), (0, positions - past)))
        is_kept[:, past:][is_row] = stored

        # The kernels' window counts tokens, so past padding it reaches blocks that were released.
        # They may read any block in their place: `Ranges` replaces those rows.
        self._step_arrays = {
            "slot_mapping": np.where(stored, slots, -1),
            "block_table": np.maximum(table, 0),
            "seq_lens": lengths.astype(np.int32),
            "query_start_loc": np.append(0, is_row.sum(1).cumsum()).astype(np.int32),
            "positions": tokens.astype(np.int32),
            **({} if is_row.all() else {"rows": np.flatnonzero(is_row)}),
            **({"copies": copies} if copies.size else {}),
        }
        ranges = {
            "rows": np.flatnonzero(is_range),
            "sequences": is_range.nonzero()[0],
            "first": first[is_range],
            "end": end[is_range].astype(np.int32),
        }
        self._range_arrays = ranges if is_range.any() else {}
        self._growth = Growth(self._written, tokens_before[:, past], lengths, sequences, tokens)
        self._steps, self._raw_steps = {}, {}
        self._table_before, self._written_before = self._table, self._written
        # In one call, which no interrupt divides.
        vars(self).update(_is_token=is_token, _is_kept=is_kept, _table=table, _written=lengths)

    def _check_kept(self, kept: NDArray[np.bool_]) -> None:
        """A mask may hide a sequence's last tokens, such as the padding after its end."""
        cached = self._is_token
        faults = {
            "shows position {} of sequence {}, which was cached as padding": kept & ~cached,
            "shows position {} of sequence {}, and hides an earlier token": kept
            & ((cached & ~kept).cumsum(1) > 0),
        }
        for fault, where in faults.items():
            for sequence, position in np.argwhere(where)[:1]:
                raise ValueError(
                    "expected attention_mask to keep the cached tokens, or to hide only the last "
                    f"ones of a sequence, got one that {fault.format(position, sequence)}"
                )

    def _release(self, is_token: NDArray[np.bool_], position: int) -> None:
        """Drops what lies behind that position's window."""
        is_behind = ~self._in_window(position)
        self._is_kept = self._is_kept & ~is_behind
        blocks_behind = (is_token[:, : self.positions] & is_behind).sum(1) // self.block_size
        is_released = np.arange(self._table.shape[1]) < blocks_behind[:, None]
        self._table = np.where(is_released, _NO_BLOCK, self._table).astype(np.int32)

    def _allocate(
        self, sequences: Indices, entries: Indices, longest: int
    ) -> tuple[NDArray[np.int32], Indices]:
        """A table in which each of those entries has a block of its own, and a Step's `copies`."""
        short = max(-(-longest // self.block_size) - self._table.shape[1], 0)
        table = np.pad(self._table, ((0, 0), (0, short)), constant_values=_NO_BLOCK)
        # The last count is that of _NO_BLOCK.
        users = np.bincount(table[table != _NO_BLOCK], minlength=self.blocks + 1)
        wanted = np.zeros(table.shape, bool)
        wanted[sequences, entries] = True
        wanted &= users[table] != 1
        old, free = table[wanted], np.flatnonzero(users[:-1] == 0)
        if (lacking := len(old) - len(free)) > 0:
            # Growing copies the cache. An eighth at a time keeps that linear, and wastes little.
            grown = self.blocks + max(lacking, self.blocks // 8)
            free, self.blocks = np.append(free, range(self.blocks, grown)), grown
        table[wanted] = new = free[: len(old)]
        return table, np.stack([old, new])[:, old != _NO_BLOCK]


def _to(device: torch.device, arrays: Mapping[str, Indices]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(each).to(device, non_blocking=True) for name, each in arrays.items()}
