"""One of vLLM's pages: a block of slots and then, if the format keeps it, its first token raw.

Attention reads only that of a sequence's first block. It goes wherever vLLM takes the page.
"""

import torch

from kvq.config import Config
from kvq.formats import Format

# The raw token adds about 3% to a block of this size.
RAW_BLOCK_SIZE = 128
_ELEMENT_BYTES = 2


def _raw_slot_bytes(head_size: int, value_size: int) -> int:
    return (head_size + value_size) * _ELEMENT_BYTES


def bytes_per_slot(cache_format: Format, head_size: int, value_size: int) -> int:
    """With its share of the raw token."""
    raw_bytes = cache_format.raw_first * _raw_slot_bytes(head_size, value_size)
    return cache_format.slot_bytes(head_size, value_size) + -(-raw_bytes // RAW_BLOCK_SIZE)


def split_pages(kv_cache: torch.Tensor, config: Config) -> dict[str, torch.Tensor]:
    """Views of vLLM's `[blocks, heads, tokens, bytes]`, by the names that the entries take."""
    pages = kv_cache.transpose(1, 2)
    if not config.format.raw_first:
        return {"cache": pages}
    blocks, tokens, heads, _ = pages.shape
    flat, end = pages.view(blocks, -1), tokens * heads * config.slot_bytes
    raw_bytes = heads * _raw_slot_bytes(config.head_dim, config.value_dim or config.head_dim)
    return {
        "cache": flat[:, :end].view(blocks, tokens, heads, -1),
        "raw_cache": flat[:, end : end + raw_bytes].view(blocks, 1, heads, -1),
    }


def raw_slots_of(slots: torch.Tensor, block_size: int) -> torch.Tensor:
    """Each token's place in the raw cache, or −1."""
    return (slots // block_size).masked_fill_(slots % block_size != 0, -1)
