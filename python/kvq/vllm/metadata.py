"""Divides each of vLLM's batches into decodes and prefills."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges, split_decodes_and_prefills

from kvq.vllm.step import Bidirectional, Prefills, Requests


@dataclass
class KvqMetadata(AttentionMetadata):
    num_actual_tokens: int
    decodes: Requests | None
    prefills: Prefills | None
    bidirectional: Bidirectional | None
    # Each row's position, if a layer's mean turns with it. A store is not given the metadata, so
    # the layers hold this buffer too.
    positions: torch.Tensor | None


class KvqMetadataBuilder(AttentionMetadataBuilder[KvqMetadata]):
    # Where the prefills start is decided on the host, so a graph cannot replay a mixed batch.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.reorder_batch_threshold: int = max_decode_query_len(vllm_config)
        # The block size is final only now, and no graph has been captured yet.
        layers = vllm_config.compilation_config.static_forward_context
        impls = [layers[name].impl for name in layer_names]
        self._positions = None
        if any(impl.turns_mean for impl in impls):
            captured = vllm_config.compilation_config.max_cudagraph_capture_size or 0
            scheduler = vllm_config.scheduler_config
            drafts = scheduler.max_num_seqs * self.reorder_batch_threshold
            rows = max(scheduler.max_num_batched_tokens + drafts, captured)
            self._positions = torch.zeros(rows, dtype=torch.int32, device=device)
        for name, impl in zip(layer_names, impls, strict=True):
            impl.prepare(layers[name], kv_cache_spec, self._positions)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> int:
        return int(max_decode_query_len(vllm_config))

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> KvqMetadata:
        batch = common_attn_metadata
        decodes, _, decode_rows, _ = split_decodes_and_prefills(batch, self.reorder_batch_threshold)
        if self._positions is not None:
            _write_positions(batch, self._positions)
        return KvqMetadata(
            batch.num_actual_tokens,
            self._decodes(batch, decodes, decode_rows),
            _prefills(batch, decodes) if decodes < batch.num_reqs else None,
            _bidirectional(batch),
            self._positions,
        )

    def update_draft_decode_metadata(self, metadata: KvqMetadata) -> None:
        """Nothing is derived: a draft step's metadata is only views of vLLM's own buffers."""

    def _decodes(self, batch: CommonAttentionMetadata, count: int, rows: int) -> Requests | None:
        starts = None
        if min(batch.max_query_len, self.reorder_batch_threshold) > 1:
            starts = batch.query_start_loc[: count + 1]
        else:
            # Requests and rows are both padded at the end, but not always equally.
            count = rows = min(count, rows)
        table, lengths = batch.block_table_tensor[:count], batch.seq_lens[:count]
        return Requests(0, rows, table, lengths, starts) if count and rows else None


def _write_positions(batch: CommonAttentionMetadata, positions: torch.Tensor) -> None:
    rows, count = batch.num_actual_tokens, batch.num_reqs
    indices = batch.block_table_tensor, batch.seq_lens[:count], batch.query_start_loc[: count + 1]
    _, lengths = Requests(0, rows, *indices).locate(slice(0, rows))
    torch.sub(lengths, 1, out=positions[:rows])


def _bidirectional(batch: CommonAttentionMetadata) -> Bidirectional | None:
    rows, requests = batch.num_actual_tokens, batch.num_reqs
    image_ends, longest = None, 0
    if images := batch.mm_req_doc_ranges:
        # Each row's image as its first and its last position, or as −1 twice.
        ranges = np.full((rows, 2), -1, np.int32)
        on_host = batch.query_start_loc_cpu, batch.seq_lens_cpu_upper_bound
        if fill_mm_prefix_query_ranges(ranges, images, *on_host):
            image_ends = torch.from_numpy(ranges[:, 1] + 1).to(batch.seq_lens.device)
            longest = int(np.diff(ranges).max()) + 1
    if batch.causal is True and image_ends is None:
        return None
    indices = batch.block_table_tensor[:requests], batch.seq_lens[:requests]
    starts = batch.query_start_loc[: requests + 1]
    return Bidirectional(0, rows, *indices, starts, batch.causal, image_ends, longest)


def _prefills(batch: CommonAttentionMetadata, first: int) -> Prefills:
    requests, bounds = slice(first, batch.num_reqs), slice(first, batch.num_reqs + 1)
    starts = batch.query_start_loc_cpu[bounds].tolist()
    most_tokens = [batch.max_seq_len] * (batch.num_reqs - first)
    if batch.seq_lens_cpu_upper_bound is not None:
        most_tokens = batch.seq_lens_cpu_upper_bound[requests].tolist()
    return Prefills(
        starts[0],
        batch.num_actual_tokens,
        batch.block_table_tensor[requests],
        batch.seq_lens[requests],
        batch.query_start_loc[bounds],
        starts,
        most_tokens,
    )
