"""Random decode steps and stores on the GPU, and the checks of their results."""

from collections.abc import Sequence
from functools import partial

import ml_dtypes
import numpy as np
import torch

from h100.timing import Call, copies_needed
from kvq import Bundle, Entry, reference
from kvq.config import Config
from kvq.tensors import Array

Tensors = dict[str, torch.Tensor]
_STORED_AT_ONCE = 1 << 18


def to_numpy(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return np.asarray(to_numpy(tensor.view(torch.int16)).view(ml_dtypes.bfloat16))
    return np.asarray(tensor.cpu().numpy())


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


def decode_step(bundle: Bundle, config: Config, lengths: Sequence[int]) -> list[Tensors]:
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
    others = (cache.clone() for _ in range(copies_needed(cache.numel()) - 1))
    return [step | {"cache": copy} for copy in (cache, *others)]


def expected_output(config: Config, step: Tensors) -> Array:
    """The f64 reference for the last query token, which sees all of the last sequence."""
    length = to_numpy(step["seq_lens"][-1:])
    blocks = step["block_table"][-1, : -(-int(length[0]) // config.block_size)]
    table = np.arange(len(blocks), dtype=np.int32)[None]
    query, cache = to_numpy(step["query"][-1:]), to_numpy(step["cache"][blocks.long()])
    sinks = to_numpy(step["sinks"]) if config.sinks else None
    return reference.attention(config.format, query, cache, table, length, sinks=sinks)


def check_output(name: str, output: torch.Tensor, expected: Array, bound: float) -> None:
    error = reference.relative_error(to_numpy(output[-1:]), expected)
    if not (error <= bound and output.isfinite().all()):
        raise SystemExit(f"{name}: expected finite output within {bound}, got an error of {error}")


def check_store(name: str, config: Config, tokens: Tensors) -> None:
    """The cache must have held zeros before."""
    inputs = [to_numpy(tokens[name]) for name in ("key", "value", "slot_mapping")]
    after = to_numpy(tokens["cache"])
    key, value, slots = inputs
    before = np.zeros_like(after)
    if wrong := reference.store_mismatches(
        config.format, key, value, slots, before=before, after=after
    ):
        raise SystemExit(f"{name}: the store differs from the reference: {wrong[:3]}")
