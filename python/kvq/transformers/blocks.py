"""Gives each sequence of a padded batch its blocks, and describes a forward pass to the kernels."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

_NO_BLOCK = -1


@dataclass(frozen=True)
class Step:
    """One forward pass. Its rows are the tokens that are not padding, sequence by sequence."""

    # Each row's index among the batch's positions, or None if there is no padding.
    rows: torch.Tensor | None
    slot_mapping: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_start_loc: torch.Tensor


class BlockAllocator:
    """Layers with the same window use the same block numbers, so they share this."""

    def __init__(self, block_size: int, window: int | None, raw_prefill: bool) -> None:
        self.block_size = block_size
        self.window = window
        self.raw_prefill = raw_prefill
        self.reset()

    def reset(self) -> None:
        self.blocks = 0
        self._positions = 0
        self._lengths = np.zeros(0, np.int64)
        self._table = np.zeros((0, 0), np.int32)
        self._free: list[int] = []
        self._steps: dict[torch.device, Step] = {}
        self._arrays: list[NDArray[np.integer] | None] = []

    def step(
        self, mask: torch.Tensor | None, batch: int, past: int, count: int, device: torch.device
    ) -> Step:
        """The pass that adds `count` positions to `past`. The first layer to ask plans it."""
        if past == self._positions:
            self._plan(self._checked(mask, batch, count)[:, past:])
        elif past + count != self._positions:
            raise ValueError(
                f"expected every layer to hold {self._positions} positions, got one with {past}. "
                "After a forward pass that failed, call reset() or use a new cache"
            )
        if device not in self._steps:
            tensors = (None if a is None else torch.tensor(a, device=device) for a in self._arrays)
            self._steps[device] = Step(*tensors)
        return self._steps[device]

    def _checked(self, mask: torch.Tensor | None, batch: int, count: int) -> NDArray[np.bool_]:
        past = self._positions
        if past and batch != len(self._lengths):
            raise ValueError(f"expected the cache's batch of {len(self._lengths)}, got {batch}")
        shape = (batch, past + count)
        real = np.ones(shape, bool) if mask is None else mask.cpu().numpy()
        if real.shape != shape:
            raise ValueError(f"expected an attention_mask of shape {shape}, got {real.shape}")
        if past and not np.array_equal(kept := real[:, :past].sum(1), self._lengths):
            raise ValueError(
                f"expected attention_mask to keep the {self._lengths.tolist()} cached tokens, "
                f"got {kept.tolist()}"
            )
        if not real[:, past:].any():
            raise ValueError("expected at least one new token, got only padding")
        if self.window is not None:
            # The model's window counts padding, which the cache does not hold.
            runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
            if (runs > 1).any():
                raise ValueError(
                    "expected no padding between tokens under a sliding window, got some in "
                    f"sequence {runs.argmax()}. Pad on the left"
                )
        return real

    def _plan(self, real: NDArray[np.bool_]) -> None:
        batch, count = real.shape
        if not self._positions:
            self._lengths = np.zeros(batch, np.int64)
            self._table = np.zeros((batch, 0), np.int32)
        before, added = self._lengths, real.sum(1)
        after = before + added
        sequences, columns = real.nonzero()
        tokens = before[sequences] + real.cumsum(1)[sequences, columns] - 1

        stored = np.ones(len(tokens), bool)
        if self.window is not None:
            self._release(before + 1 - self.window)
            if self.raw_prefill:
                # A prompt reads its own rows raw, so only later passes need them from the cache.
                stored = tokens >= after[sequences] - self.window
        entries, offsets = np.divmod(tokens, self.block_size)
        self._allocate(sequences[stored], entries[stored])
        slots = self._table[sequences, np.where(stored, entries, 0)].astype(np.int64)

        self._arrays = [
            None if real.all() else np.flatnonzero(real),
            np.where(stored, slots * self.block_size + offsets, -1),
            self._table,
            after.astype(np.int32),
            np.append(0, added.cumsum()).astype(np.int32),
        ]
        self._steps = {}
        self._lengths = after
        self._positions += count

    def _release(self, first_visible: NDArray[np.integer]) -> None:
        behind = np.arange(self._table.shape[1]) < (first_visible // self.block_size)[:, None]
        self._free += self._table[behind & (self._table != _NO_BLOCK)].tolist()
        self._table[behind] = _NO_BLOCK

    def _allocate(self, sequences: NDArray[np.integer], entries: NDArray[np.integer]) -> None:
        if (short := int(entries.max()) + 1 - self._table.shape[1]) > 0:
            self._table = np.pad(self._table, ((0, 0), (0, short)), constant_values=_NO_BLOCK)
        wanted = np.zeros(self._table.shape, bool)
        wanted[sequences, entries] = True
        wanted &= self._table == _NO_BLOCK
        count = int(wanted.sum())
        if (lacking := count - len(self._free)) > 0:
            # Growing copies the cache. An eighth at a time keeps that linear, and wastes little.
            grown = self.blocks + max(lacking, self.blocks // 8)
            self._free += range(self.blocks, grown)
            self.blocks = grown
        self._table[wanted] = self._free[:count]
        del self._free[:count]
