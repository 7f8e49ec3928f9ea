"""Divides each of vLLM's batches between the decode kernels and the prefill kernels."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.utils import split_decodes_and_prefills


@dataclass(frozen=True)
class Requests:
    """Consecutive requests, as views of vLLM's buffers: a replayed graph sees their new contents.

    Their rows lie before `end_row`. Without `query_start_loc`, request i has row i.
    """

    end_row: int
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_start_loc: torch.Tensor | None


@dataclass
class KvqMetadata(AttentionMetadata):
    num_actual_tokens: int
    decodes: Requests | None
    prefills: Requests | None


class KvqMetadataBuilder(AttentionMetadataBuilder[KvqMetadata]):
    # Where the prefills start is decided on the host, so a graph cannot replay a mixed batch.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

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
        for name in layer_names:
            layers[name].impl.prepare(
                kv_cache_spec.block_size, self.reorder_batch_threshold, device
            )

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
        if batch.causal is not True:
            raise ValueError(f"kvq expected causal attention, got causal={batch.causal}")
        decodes, _, decode_rows, _ = split_decodes_and_prefills(batch, self.reorder_batch_threshold)
        return KvqMetadata(
            batch.num_actual_tokens,
            self._decodes(batch, decodes, decode_rows),
            _ragged(batch, decodes, batch.num_reqs, batch.num_actual_tokens),
        )

    def _decodes(self, batch: CommonAttentionMetadata, count: int, rows: int) -> Requests | None:
        if min(batch.max_query_len, self.reorder_batch_threshold) > 1:
            return _ragged(batch, 0, count, rows)
        # Requests and rows are both padded at the end, but not always equally.
        count = min(count, rows)
        table, lengths = batch.block_table_tensor[:count], batch.seq_lens[:count]
        return Requests(count, table, lengths, None) if count else None


def _ragged(batch: CommonAttentionMetadata, first: int, end: int, end_row: int) -> Requests | None:
    if first == end or end_row == 0:
        return None
    table, lengths = batch.block_table_tensor[first:end], batch.seq_lens[first:end]
    return Requests(end_row, table, lengths, batch.query_start_loc[first : end + 1])
