"""One-token decode attention in f64, and how close a kernel must come to it."""

import numpy as np

from kvq.reference.cache import CacheFormat
from kvq.reference.common import Array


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


def attend(query: Array, key: Array, value: Array) -> Array:
    """Attention of one query [Hq, D] over plain keys and values [tokens, Hk, D]."""
    tokens, kv_heads, head_dim = key.shape
    if tokens == 0:
        return np.zeros(query.shape)
    groups = query.astype(np.float64).reshape(kv_heads, -1, head_dim)
    logits = groups @ key.astype(np.float64).transpose(1, 2, 0) / np.sqrt(head_dim)
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return np.asarray(weights @ value.astype(np.float64).swapaxes(0, 1)).reshape(query.shape)


def attention(
    cache_format: CacheFormat, query: Array, cache: Array, block_table: Array, seq_lens: Array
) -> Array:
    """Attention of each sequence's query over what its part of the cache decodes to."""
    block_size = cache.shape[1]
    output = np.zeros(query.shape)
    for row, length in enumerate(seq_lens):
        block, position = np.divmod(np.arange(length), block_size)
        slots = block_table[row, block].astype(np.int64) * block_size + position
        key, value = cache_format.codec.decode(cache_format.read(cache, slots))
        output[row] = attend(query[row], key, value)
    return output
