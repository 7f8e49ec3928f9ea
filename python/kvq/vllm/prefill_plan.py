"""Divides a batch's prefills into calls of flash attention whose keys fit a bounded workspace."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvq.vllm.shard import Shard
from kvq.vllm.step import Prefills

_PAST_ANY_CACHE = 2**62


class Keys(NamedTuple):
    """The keys and values of one call, with one request's after another's."""

    # Where each request's begin, and a bound of how many one has.
    starts: torch.Tensor
    longest: int
    # The cache's slots to decode. None if the rows' own keys are all that they see.
    slots: torch.Tensor | None
    # Each slot's position among this rank's tokens of its request, or −1.
    positions: torch.Tensor | None
    # Where the rows' own keys go among the decoded ones, unquantized.
    own_places: torch.Tensor | None


class Group(NamedTuple):
    """Requests that share their calls. The first call is causal, and the others see all keys."""

    rows: slice
    query_starts: torch.Tensor
    longest_query: int
    calls: list[Keys]


@dataclass(frozen=True)
class Planner:
    """`capacity` is in tokens, and holds at least the longest chunk and its window."""

    capacity: int
    block_size: int
    window: int | None
    is_raw: bool
    shard: Shard

    def plan(self, prefills: Prefills) -> list[Group]:
        if self not in prefills.plans:
            prefills.plans[self] = list(self._groups(prefills))
        groups: list[Group] = prefills.plans[self]
        return groups

    def _groups(self, prefills: Prefills) -> Iterator[Group]:
        starts = prefills.query_starts
        seen = list(prefills.most_tokens)
        if self.window is not None:
            seen = [min(n, starts[i + 1] - starts[i] + self.window - 1) for i, n in enumerate(seen)]
        first = 0
        while first < len(seen):
            end, total = first + 1, seen[first]
            while end < len(seen) and total + seen[end] <= self.capacity:
                end, total = end + 1, total + seen[end]
            if starts[first] < starts[end]:
                yield self._group(prefills, slice(first, end), seen[first:end])
            first = end

    def _group(self, prefills: Prefills, requests: slice, seen: list[int]) -> Group:
        bounds = slice(requests.start, requests.stop + 1)
        starts = prefills.query_starts[bounds]
        rows = slice(starts[0], starts[-1])
        longest_query = max(end - start for start, end in itertools.pairwise(starts))
        query_starts = prefills.query_start_loc[bounds] - rows.start
        total = sum(seen)
        if self.is_raw and total == rows.stop - rows.start:
            keys = Keys(query_starts, longest_query, None, None, None)
            return Group(rows, query_starts, longest_query, [keys])

        table, lengths = prefills.block_table[requests], prefills.seq_lens[requests]
        query_lengths = query_starts.diff()
        cached = lengths - query_lengths if self.is_raw else lengths
        calls = []
        # Only a request that is alone needs several. They go back from its last token.
        for skipped in range(0, total, self.capacity):
            stops = lengths - skipped
            counts = stops.clamp(0, self.capacity)
            if self.window is not None:
                counts = counts.minimum(query_lengths + (self.window - 1))
            key_starts = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
            request, position = _spread(key_starts, stops, min(total - skipped, self.capacity))
            is_unwanted = position >= cached.minimum(stops)[request]
            position = self.shard.own_positions(position.masked_fill(is_unwanted, -1))
            slots = self._slots(table, request, position)
            own_places = None
            if self.is_raw and not skipped:
                _, own_places = _spread(query_starts, key_starts[1:], rows.stop - rows.start)
            longest = min(max(seen), len(slots))
            calls.append(Keys(key_starts, longest, slots, position.int(), own_places))
        return Group(rows, query_starts, longest_query, calls)

    def _slots(
        self, table: torch.Tensor, request: torch.Tensor, position: torch.Tensor
    ) -> torch.Tensor:
        """A bad block or length gives a slot past the cache, which `kvq.load` makes NaN."""
        column = position // self.block_size
        block = table[request, column.clamp(0, table.shape[1] - 1)].long()
        slots = block * self.block_size + position % self.block_size
        slots.masked_fill_((block < 0) | (column >= table.shape[1]), _PAST_ANY_CACHE)
        return slots.masked_fill_(position < 0, -1)


def _spread(
    starts: torch.Tensor, stops: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """For `count` items in runs that `starts` bounds: each one's run, and a number.

    The numbers of run i rise by one, up to `stops[i]`. Further items continue the last run.
    """
    ends = starts[1:]
    item = torch.arange(count, dtype=starts.dtype, device=starts.device)
    run = torch.searchsorted(ends, item, right=True).clamp_(max=len(ends) - 1)
    return run, (item + (stops - ends)[run]).long()
