"""Where each sequence's first and last tokens lie in a raw cache.

A sequence has a slot for each of its first tokens, and then a ring for its last ones.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.integer]


@dataclass(frozen=True)
class Growth:
    """What one forward pass does to each sequence."""

    # Its tokens before the pass, those of them that the mask keeps, and its tokens afterwards.
    before: Indices
    kept: Indices
    after: Indices
    # For each new token.
    sequences: Indices
    positions: Indices


@dataclass(frozen=True)
class RawStep:
    slot_mapping: torch.Tensor
    raw_slots: torch.Tensor
    # Tokens that are among the last again, as the mask hides later ones that took their slots.
    # They can only be decoded from the cache.
    lost_slots: torch.Tensor
    lost_positions: torch.Tensor
    lost_raw_slots: torch.Tensor


def raw_slots_of(first: int, last: int, sequences: Indices, positions: Indices) -> Indices:
    in_ring = first + (positions - first) % max(last, 1)
    return sequences * (first + last) + np.where(positions < first, positions, in_ring)


def plan_raw_tokens(
    first: int, last: int, growth: Growth, block_table: Indices, block_size: int
) -> dict[str, Indices]:
    """The fields of a RawStep."""
    slot_of = functools.partial(raw_slots_of, first, last)
    entries = np.arange(first + last)
    gaps = np.maximum(growth.after - len(entries), 0)[:, None]
    listed = np.where(entries < first, entries, entries + gaps)
    sequences = np.broadcast_to(np.arange(len(listed))[:, None], listed.shape)
    is_lost = (listed >= first) & (listed < np.minimum(growth.kept, growth.before - last)[:, None])
    entry, offset = np.divmod(listed[is_lost], block_size)
    blocks = block_table[sequences[is_lost], entry].astype(np.int64)

    new = growth.positions
    is_raw = (new < first) | (new >= growth.after[growth.sequences] - last)
    return {
        "slot_mapping": np.where(is_raw, slot_of(growth.sequences, new), -1),
        "raw_slots": slot_of(sequences, listed).astype(np.int32),
        "lost_slots": blocks * block_size + offset,
        "lost_positions": listed[is_lost].astype(np.int32),
        "lost_raw_slots": slot_of(sequences[is_lost], listed[is_lost]),
    }
