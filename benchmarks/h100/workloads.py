"""Random attention steps and stores on the GPU."""

from collections.abc import Sequence
from functools import partial

import torch

from h100.timing import Call, copies_needed
from kvq import Bundle, Entry
from kvq.config import Config

Tensors = dict[str, torch.Tensor]
_STORED_AT_ONCE = 1 << 18


def random_heads(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def launcher(entry: Entry, tensors: Tensors) -> Call:
    scratch = torch.empty(entry.scratch_bytes(tensors), dtype=torch.uint8, device="cuda")
    return lambda: entry.launch(tensors, scratch, torch.cuda.current_stream())


def empty_cache(config: Config, blocks: int) -> torch.Tensor:
    return torch.zeros(config.cache_shape(blocks), dtype=torch.uint8, device="cuda")


def tokens_to_store(config: Config, cache: torch.Tensor, slots: torch.Tensor) -> Tensors:
    heads = partial(random_heads, len(slots), config.kv_heads, config.head_dim)
    return {"key": heads(), "value": heads(), "slot_mapping": slots, "cache": cache}


def attention_step(bundle: Bundle, config: Config, lengths: Sequence[int]) -> list[Tensors]:
    """One step over shuffled blocks, once for each copy of the cache to rotate among."""
    counts = [-(-length // config.block_size) for length in lengths]
    cache = empty_cache(config, sum(counts))
    for slots in torch.arange(sum(counts) * config.block_size).cuda().split(_STORED_AT_ONCE):
        launcher(bundle["store"], tokens_to_store(config, cache, slots))()
    owned = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    tokens = config.max_query_len or 1
    query = random_heads(len(lengths) * tokens, config.q_heads, config.head_dim)
    step = {
        "query": query,
        "output": torch.full_like(query, torch.nan),
        "block_table": torch.nn.utils.rnn.pad_sequence(list(owned), batch_first=True).cuda(),
        "seq_lens": torch.tensor(lengths, dtype=torch.int32, device="cuda"),
        "query_start_loc": tokens * torch.arange(len(lengths) + 1, dtype=torch.int32).cuda(),
        "sinks": 8 + torch.randn(config.q_heads).cuda(),
    }
    if config.raw_chunk:
        for name in ("chunk_key", "chunk_value"):
            step[name] = random_heads(len(query), config.kv_heads, config.head_dim)
    others = (cache.clone() for _ in range(copies_needed(cache.numel()) - 1))
    return [step | {"cache": copy} for copy in (cache, *others)]
