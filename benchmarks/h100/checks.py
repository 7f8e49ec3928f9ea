"""Holds timed results to the f64 reference.

Each function copies what it needs from the GPU and returns the slow part, which can then run beside
the others once nothing is being timed.
"""

from collections.abc import Callable

import ml_dtypes
import numpy as np
import torch

from h100.cases import Workload
from h100.workloads import Tensors
from kvq import reference
from kvq.config import Config
from kvq.reference.parameters import declared_names
from kvq.tensors import Array

# Gives a description of each fault.
Check = Callable[[], list[str]]
# The peers round their queries or probabilities once more than kvq does.
PEER_BOUND = 1e-2
# These round their probabilities to FP8.
_FP8_PEER_BOUND = 1e-1


def _to_numpy(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return np.asarray(_to_numpy(tensor.view(torch.int16)).view(ml_dtypes.bfloat16))
    return np.asarray(tensor.cpu().numpy())


def _causal_rows(
    workload: Workload, step: Tensors, tokens: Callable[[], tuple[Array, Array]], bound: float
) -> Check:
    """The first, middle and last query rows of the last sequence, whose `tokens` these are."""
    rows = workload.queries[-1]
    queries, outputs = (_to_numpy(step[name][-rows:]) for name in ("query", "output"))
    faults = [] if step["output"].isfinite().all() else ["expected a finite output"]

    def check() -> list[str]:
        keys, values = tokens()
        for row in sorted({0, rows // 2, rows - 1}):
            end = len(keys) - rows + row + 1
            expected = reference.attend(queries[row], keys[:end], values[:end])
            if (error := reference.relative_error(outputs[row], expected)) > bound:
                faults.append(f"expected an error within {bound} in row {row}, got {error:.1e}")
        return faults

    return check


def _last_blocks(workload: Workload, step: Tensors) -> torch.Tensor:
    return step["block_table"][-1, : -(-workload.lengths[-1] // workload.block_size)].long()


def paged_attention(config: Config, workload: Workload, step: Tensors, bound: float) -> Check:
    rows, length = workload.queries[-1], workload.lengths[-1]
    cache = _to_numpy(step["cache"][_last_blocks(workload, step)])
    names = ("chunk_key", "chunk_value") if config.raw_chunk else ()
    chunks = [_to_numpy(step[name][-rows:]) for name in names]
    step = step | {"positions": torch.arange(length, dtype=torch.int32)}
    parameters = {name: _to_numpy(step[name]) for name in declared_names(config.format)}
    kept = np.r_[: config.format.raw_first, length - config.format.raw_last : length]
    raw = np.empty((0, config.kv_heads, 2 * config.head_dim))
    if len(kept):
        raw = _to_numpy(step["raw_cache"][step["raw_slots"][-1], 0].view(torch.bfloat16))

    def tokens() -> tuple[Array, Array]:
        slots = np.arange(length)
        sides = reference.load(config.format, config.head_dim, cache, slots, None, **parameters)
        sides[0][kept], sides[1][kept] = np.split(raw, 2, axis=2)
        for side, chunk in zip(sides, chunks, strict=False):
            side[-rows:] = chunk
        return sides

    return _causal_rows(workload, step, tokens, bound)


def latent_attention(config: Config, workload: Workload, step: Tensors, bound: float) -> Check:
    """Of the last sequence, by a list of its slots in a cache of just its blocks."""
    blocks, size = _last_blocks(workload, step), workload.block_size
    slots = torch.arange(workload.lengths[-1])
    if config.sparse:
        chosen = step["slots"][-1].long()
        slots = (chosen[:, None] // size == blocks).int().argmax(1) * size + chosen % size
    query, output = (_to_numpy(step[name][-1:]) for name in ("query", "output"))
    inputs = config.format, query, _to_numpy(step["cache"][blocks]), _to_numpy(slots[None])
    is_finite = bool(step["output"].isfinite().all())

    def check() -> list[str]:
        expected = reference.sparse_attention(*inputs, value_dim=config.value_dim)
        error = reference.relative_error(output, expected) if is_finite else np.inf
        return [f"expected an error within {bound}, got {error:.1e}"] * (error > bound)

    return check


def plain_attention(workload: Workload, step: Tensors, cache: torch.Tensor) -> Check:
    """For a cache of floats: [side, block, token, head, channel]."""
    own = cache[:, _last_blocks(workload, step)].bfloat16().flatten(1, 2)
    keys, values = _to_numpy(own[:, : workload.lengths[-1]])
    bound = PEER_BOUND if cache.dtype == torch.bfloat16 else _FP8_PEER_BOUND
    return _causal_rows(workload, step, lambda: (keys, values), bound)


def store(config: Config, tokens: Tensors) -> Check:
    """The cache must have held zeros before."""
    names = ("key", "value", "slot_mapping", "cache")
    key, value, slots, after = (_to_numpy(tokens[name]) for name in names)
    return lambda: reference.store_mismatches(
        config.format, key, value, slots, before=np.zeros_like(after), after=after
    )
