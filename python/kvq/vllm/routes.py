"""The ways to attend that use only kvq's kernels."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, Protocol

import torch

from kvq.config import Config
from kvq.torch.devices import launch, load_bundle
from kvq.vllm.entries import decode_entry_with_lse, most_scratch_bytes
from kvq.vllm.shard import Shard
from kvq.vllm.step import Bidirectional, Prefills, Requests, Step
from kvq.vllm.trial import LENGTHS, Trial


class Route(Protocol):
    """Making one compiles, loads and tries all that it launches, so that a step only enqueues."""

    workspace_bytes: int

    def attend(self, requests: Any, step: Step, workspace: torch.Tensor) -> None: ...


class DirectRoute:
    """One launch for all requests. It also writes zeros to the rows before theirs."""

    def __init__(self, config: Config, rows: int, requests: int, device: torch.device) -> None:
        self._entry = load_bundle(config, device)["attention"]
        self.workspace_bytes = most_scratch_bytes(self._entry, rows, requests)
        query_lengths = [min(length, config.max_query_len or 1, 20) for length in LENGTHS]
        Trial(config, device, query_lengths).try_attention(self._entry)
        self._is_raw = config.raw_chunk

    def attend(self, requests: Requests, step: Step, workspace: torch.Tensor) -> None:
        launch(self._entry, self._tensors(requests, step), workspace)

    def _tensors(self, requests: Requests, step: Step) -> dict[str, torch.Tensor | None]:
        end = requests.end_row
        tensors = {
            "query": step.query[:end],
            "output": step.output[:end],
            **step.reading(requests.block_table),
            "sinks": step.sinks,
            "seq_lens": requests.seq_lens,
            "query_start_loc": requests.query_start_loc,
        }
        if self._is_raw and step.key is not None and step.value is not None:
            tensors |= {"chunk_key": step.key[:end], "chunk_value": step.value[:end]}
        return tensors


class ShortChunkRoute:
    """A few new tokens after a prefix attend to the cache, which is faster than decoding it first.

    All other prefills take the `usual` route.
    """

    _MOST_ROWS = 2048

    def __init__(
        self, config: Config, longest: int, requests: int, device: torch.device, usual: Route
    ) -> None:
        self._longest, self._usual = longest, usual
        rows = min(config.max_query_len or 1, self._MOST_ROWS)
        self._direct = DirectRoute(replace(config, max_query_len=longest), rows, requests, device)
        self.workspace_bytes = max(self._direct.workspace_bytes, usual.workspace_bytes)

    def attend(self, requests: Prefills, step: Step, workspace: torch.Tensor) -> None:
        chunks = [end - start for start, end in pairwise(requests.query_starts)]
        is_short = max(chunks) <= self._longest and requests.end_row <= self._MOST_ROWS
        has_prefix = sum(requests.most_tokens) > sum(chunks)
        (self._direct if is_short and has_prefix else self._usual).attend(requests, step, workspace)


class SpanRoute(DirectRoute):
    """For the tokens of an image, and for a drafter's tokens, which see each other."""

    def __init__(self, config: Config, rows: int, requests: int, device: torch.device) -> None:
        super().__init__(replace(config, spans=True), rows, requests, device)
        self._later_tokens = (config.window or rows) - 1

    def _tensors(self, requests: Any, step: Step) -> dict[str, torch.Tensor | None]:
        return super()._tensors(requests, step) | {"span_ends": self._span_ends(requests)}

    def _span_ends(self, batch: Bidirectional) -> torch.Tensor | None:
        if batch.is_causal is True:
            return batch.image_ends
        # vLLM gives a request that is not causal its window in both directions.
        request, lengths = batch.locate(slice(0, batch.end_row))
        ends = lengths + self._later_tokens
        if isinstance(batch.is_causal, torch.Tensor):
            ends.masked_fill_(batch.is_causal[request].bool(), 0)
        return ends if batch.image_ends is None else torch.maximum(ends, batch.image_ends)


class RowRoute:
    """Each row is a decode of its own, from the cache.

    So it needs only the count of this rank's tokens that it sees. With fixed splits, its result
    does not depend on the batch, nor on how its prompt was cut into chunks.
    """

    _ROWS_AT_ONCE = 128

    def __init__(self, config: Config, shard: Shard, device: torch.device) -> None:
        config = replace(
            config,
            q_heads=config.q_heads * shard.ranks,
            window=shard.own_window(config.window),
            max_query_len=1,
            sinks=False,
            raw_chunk=False,
        )
        self._shard = shard
        self._entry = decode_entry_with_lse(config, device)
        self.workspace_bytes = most_scratch_bytes(self._entry, *[self._ROWS_AT_ONCE] * 2)
        Trial(config, device).try_attention(self._entry)

    def attend(self, requests: Requests, step: Step, workspace: torch.Tensor) -> None:
        for first in range(requests.first_row, requests.end_row, self._ROWS_AT_ONCE):
            rows = slice(first, min(first + self._ROWS_AT_ONCE, requests.end_row))
            request, lengths = requests.locate(rows)
            table = requests.block_table[request]
            query = self._shard.gather_heads(step.query[rows])
            output = query.new_empty(*query.shape[:2], step.output.shape[2], dtype=torch.float32)
            lse = output.new_empty(query.shape[:2])
            tensors = {"query": query, "output": output, "lse": lse, **step.reading(table)}
            launch(self._entry, tensors | {"seq_lens": self._shard.own_lengths(lengths)}, workspace)
            step.output[rows], lse = self._shard.merge(output, lse)
            step.apply_sinks(rows, lse)
