"""What the routes are given at each of a layer's steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


@dataclass(frozen=True)
class Requests:
    """Consecutive requests, as views of vLLM's buffers: a replayed graph sees their new contents.

    They own the rows from `first_row` up to `end_row`, or fewer where a batch is padded. Without
    `query_start_loc`, request i has row i.
    """

    first_row: int
    end_row: int
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_start_loc: torch.Tensor | None

    def locate(self, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's request, and its position plus 1, or 0 for padding. A graph replays this."""
        row = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=self.seq_lens.device)
        if self.query_start_loc is None:
            return row, self.seq_lens[rows]
        ends = self.query_start_loc[1:]
        request = torch.searchsorted(ends, row, right=True).clamp_(max=len(ends) - 1)
        later_rows = ends[request] - 1 - row
        lengths = (self.seq_lens[request] - later_rows).clamp_(min=0)
        # Rows after the last request's are padding.
        return request, lengths.masked_fill_(later_rows < 0, 0)


@dataclass(frozen=True)
class Prefills(Requests):
    """No graph replays a prefill, so the host may plan it from what it knows of the lengths."""

    query_start_loc: torch.Tensor
    query_starts: list[int]
    # Upper bounds: the host does not wait to learn how many drafts were accepted.
    most_tokens: list[int]
    # The first layer of a kind makes its plan, and the others reuse it.
    plans: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Bidirectional(Requests):
    """A whole batch, in which some rows see later tokens."""

    # For all requests, or for each.
    is_causal: bool | torch.Tensor
    # For each row, the end of the image that it lies in, or 0. None if no row lies in one.
    image_ends: torch.Tensor | None
    longest_image: int


class Step(NamedTuple):
    """`key` and `value` are the rows' own, unquantized. `sinks` and the slopes are float32."""

    query: torch.Tensor
    key: torch.Tensor | None
    value: torch.Tensor | None
    output: torch.Tensor
    sinks: torch.Tensor | None
    alibi_slopes: torch.Tensor | None
    # The cache, with the raw cache and the parameters that its format takes.
    cached: Mapping[str, torch.Tensor]

    def reading(self, block_table: torch.Tensor) -> dict[str, torch.Tensor | None]:
        """What every attention entry takes of the layer and of those sequences' blocks."""
        raw_slots = block_table[:, :1] if "raw_cache" in self.cached else None
        blocks = {"block_table": block_table, "raw_slots": raw_slots}
        return {**self.cached, **blocks, "alibi_slopes": self.alibi_slopes}

    def apply_sinks(self, rows: slice, lse: torch.Tensor) -> None:
        """Corrects those rows of the output, which were computed without the sinks."""
        if self.sinks is not None:
            self.output[rows].mul_(torch.sigmoid(lse - self.sinks).unsqueeze(-1))
