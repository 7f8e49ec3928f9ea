"""Attention in f64, and how close a kernel must come to it."""

import numpy as np

from kvq.formats import Format
from kvq.reference.cache import load
from kvq.tensors import Array


def attention_bound(largest_logit: float = 0) -> float:
    """The relative error allowed, which grows in proportion to logits beyond ±40."""
    return 6e-3 * max(1, largest_logit / 40)


def relative_error(actual: Array, expected: Array) -> float:
    """‖actual − expected‖ / ‖expected‖. Only zeros come close to zeros, and NaN to nothing."""
    expected = expected.astype(np.float64)
    distance = float(np.linalg.norm(actual.astype(np.float64) - expected))
    if distance == 0:
        return 0
    size = float(np.linalg.norm(expected))
    return distance / size if size > 0 and np.isfinite(distance) else np.inf


def attend(
    query: Array,
    key: Array,
    value: Array,
    sinks: Array | None = None,
    soft_cap: float | None = None,
) -> Array:
    """Attention of one query [Hq, D] over plain keys and values [tokens, Hk, D]."""
    tokens, kv_heads, head_dim = key.shape
    if tokens == 0:
        return np.zeros(query.shape)
    groups = query.astype(np.float64).reshape(kv_heads, -1, head_dim)
    logits = groups @ np.asarray(key, np.float64).transpose(1, 2, 0) / np.sqrt(head_dim)
    if soft_cap is not None:
        logits = soft_cap * np.tanh(logits / soft_cap)
    if sinks is not None:
        logits = np.concatenate([logits, sinks.reshape(kv_heads, -1, 1)], axis=-1)
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights = weights[..., :tokens] / weights.sum(axis=-1, keepdims=True)
    return np.asarray(weights @ np.asarray(value, np.float64).swapaxes(0, 1)).reshape(query.shape)


def attention(
    cache_format: Format,
    query: Array,
    cache: Array,
    block_table: Array,
    seq_lens: Array,
    *,
    query_start_loc: Array | None = None,
    sinks: Array | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    chunk_key: Array | None = None,
    chunk_value: Array | None = None,
) -> Array:
    """Attention of each sequence's queries over what its part of the cache decodes to.

    With a chunk, a sequence's last tokens are those of its query rows there, and not the cache's.
    Rows that no sequence owns are 0.
    """
    if (chunk_key is None) != (chunk_value is None):
        raise ValueError("expected chunk_key and chunk_value together, got only one")
    block_size = cache.shape[1]
    starts = np.arange(len(seq_lens) + 1) if query_start_loc is None else query_start_loc
    output = np.zeros(query.shape)
    for sequence, length in enumerate(seq_lens):
        rows = np.arange(starts[sequence], starts[sequence + 1])
        if len(rows) == 0:
            continue
        ends = np.maximum(length - (rows[-1] - rows), 0)
        firsts = np.zeros_like(ends) if window is None else np.maximum(ends - window, 0)
        raw = rows[ends > 0] if chunk_key is not None else rows[:0]
        block, position = np.divmod(np.arange(firsts[0], length - len(raw)), block_size)
        slots = block_table[sequence, block].astype(np.int64) * block_size + position
        key, value = load(cache_format, query.shape[-1], cache, slots)
        if chunk_key is not None and chunk_value is not None:
            key = np.concatenate([key, chunk_key[raw].astype(np.float64)])
            value = np.concatenate([value, chunk_value[raw].astype(np.float64)])
        for row, first, end in zip(rows, firsts, ends, strict=True):
            seen = slice(first - firsts[0], end - firsts[0])
            output[row] = attend(query[row], key[seen], value[seen], sinks, soft_cap)
    return output
