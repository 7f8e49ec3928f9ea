"""Holds timed results to the f64 reference.

Each function copies what it needs from the GPU and returns the slow part, which can then run beside
the others once nothing is being timed.
"""

from collections.abc import Callable

import ml_dtypes
import numpy as np
import torch

from h100.workloads import Tensors
from kvq import reference
from kvq.config import Config
from kvq.tensors import Array

# Gives a description of each fault.
Check = Callable[[], list[str]]
# The peers round their queries or probabilities once more than kvq does.
PEER_BOUND = 1e-2


def _to_numpy(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return np.asarray(_to_numpy(tensor.view(torch.int16)).view(ml_dtypes.bfloat16))
    return np.asarray(tensor.cpu().numpy())


def _causal_rows(
    query: torch.Tensor,
    output: torch.Tensor,
    tokens: Callable[[], tuple[Array, Array]],
    bound: float,
    sinks: Array | None = None,
) -> Check:
    """The first, middle and last of the query rows [m, Hq, D] that end a sequence of `tokens`."""
    queries, outputs = _to_numpy(query), _to_numpy(output[-len(query) :])
    faults = [] if output.isfinite().all() else ["expected a finite output"]

    def check() -> list[str]:
        keys, values = tokens()
        for row in sorted({0, len(queries) // 2, len(queries) - 1}):
            end = len(keys) - len(queries) + row + 1
            expected = reference.attend(queries[row], keys[:end], values[:end], sinks)
            if (error := reference.relative_error(outputs[row], expected)) > bound:
                faults.append(f"expected an error within {bound} in row {row}, got {error:.1e}")
        return faults

    return check


def paged_attention(config: Config, step: Tensors, output: torch.Tensor, bound: float) -> Check:
    """Of the batch's last sequence."""
    rows, length = config.max_query_len or 1, int(step["seq_lens"][-1])
    blocks = step["block_table"][-1, : -(-length // config.block_size)]
    cache = _to_numpy(step["cache"][blocks.long()])
    names = ("chunk_key", "chunk_value") if config.raw_chunk else ()
    chunks = [_to_numpy(step[name][-rows:]) for name in names]

    def tokens() -> tuple[Array, Array]:
        sides = reference.load(config.format, config.head_dim, cache, np.arange(length))
        for side, chunk in zip(sides, chunks, strict=False):
            side[-rows:] = chunk
        return sides

    sinks = _to_numpy(step["sinks"]) if config.sinks else None
    return _causal_rows(step["query"][-rows:], output, tokens, bound, sinks)


def plain_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, output: torch.Tensor
) -> Check:
    """Of one sequence, in PyTorch's order: [1, heads, tokens, D]."""
    query, key, value, output = (x[0].transpose(0, 1) for x in (query, key, value, output))
    tokens = _to_numpy(key), _to_numpy(value)
    return _causal_rows(query, output, lambda: tokens, PEER_BOUND)


def store(config: Config, tokens: Tensors) -> Check:
    """The cache must have held zeros before."""
    names = ("key", "value", "slot_mapping", "cache")
    key, value, slots, after = (_to_numpy(tokens[name]) for name in names)
    return lambda: reference.store_mismatches(
        config.format, key, value, slots, before=np.zeros_like(after), after=after
    )
