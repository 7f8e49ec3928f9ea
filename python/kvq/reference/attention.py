"""Attention in f64, and how close a kernel must come to it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kvq.formats import Format
from kvq.reference.cache import load
from kvq.tensors import Array


def attention_bound(largest_logit: float = 0) -> float:
    """The relative error allowed, which grows in proportion to logits beyond ±40."""
    return 6e-3 * max(1, largest_logit / 40)


def byte_product_bound(spread: float) -> float:
    """The same with `product-bits=8`. `spread` is scale · ‖q‖ · ‖k‖ / √D, at its largest."""
    return attention_bound() + 2e-2 * spread


def fp4_value_bound() -> float:
    """The same where `product-bits=8` rounds the weights to E4M3, which moves each by 2⁻⁴."""
    return attention_bound() + 2**-4


def cancellation_allowance(value: Array, group: int = 1) -> float:
    """The absolute error that f16 weights may add to a query token over values [tokens, Hk, D].

    It is f16's precision of the largest value, in each of the `group` query heads of a KV head.
    It matters only where the output is far smaller than that value.
    """
    largest = np.linalg.norm(np.asarray(value, np.float64), axis=-1).max(axis=0, initial=0)
    return float(2**-11 * np.sqrt(group) * np.linalg.norm(largest))


def relative_error(actual: Array, expected: Array, allowance: float = 0) -> float:
    """(‖actual − expected‖ − allowance) / ‖expected‖.

    Only zeros come close to zeros, and NaN to nothing.
    """
    expected = expected.astype(np.float64)
    distance = float(np.linalg.norm(actual.astype(np.float64) - expected)) - allowance
    if distance <= 0:
        return 0
    size = float(np.linalg.norm(expected))
    return distance / size if size > 0 and np.isfinite(distance) else np.inf


def logits(query: Array, key: Array, scale: float | None = None) -> Array:
    """[Hq, tokens], of one query [Hq, D] against plain keys [tokens, Hk, D], before any cap."""
    tokens, kv_heads, head_dim = key.shape
    groups = query.astype(np.float64).reshape(kv_heads, -1, head_dim)
    products = groups @ np.asarray(key, np.float64).transpose(1, 2, 0)
    factor = 1 / np.sqrt(head_dim) if scale is None else scale
    return np.asarray(factor * products).reshape(len(query), tokens)


def weigh(
    scores: Array,
    value: Array,
    sinks: Array | None = None,
    soft_cap: float | None = None,
    bias: Array | float = 0,
) -> tuple[Array, Array]:
    """The output [Hq, D] and log-sum-exp [Hq] of logits and plain values [tokens, Hk, D].

    `bias` is added after the cap.
    """
    tokens, kv_heads, head_dim = value.shape
    if soft_cap is not None:
        scores = soft_cap * np.tanh(scores / soft_cap)
    scores = scores + bias
    competing = scores if sinks is None else np.column_stack([scores, sinks])
    lse = np.logaddexp.reduce(competing, axis=1)
    shift = np.where(lse == -np.inf, 0, lse)[:, None]
    weights = np.exp(scores - shift).reshape(kv_heads, len(scores) // kv_heads, tokens)
    output = weights @ np.asarray(value, np.float64).swapaxes(0, 1)
    return output.reshape(-1, head_dim), lse


def attend(
    query: Array,
    key: Array,
    value: Array,
    sinks: Array | None = None,
    soft_cap: float | None = None,
    scale: float | None = None,
) -> Array:
    """Attention of one query [Hq, D] over plain keys and values [tokens, Hk, D]."""
    return weigh(logits(query, key, scale), value, sinks, soft_cap)[0]


def whole_keys(cache_format: Format, key: Array, value: Array) -> Array:
    """The keys that attention sees, which start with a latent."""
    return np.concatenate([value, key], axis=-1) if cache_format.latent else key


class _Row(NamedTuple):
    """A query row, which is its sequence's `own`-th, and the tokens that it may see."""

    row: int
    own: int
    position: int
    tokens: Array
    key: Array
    value: Array


def _rows(
    cache_format: Format,
    head_dim: int,
    cache: Array,
    block_table: Array,
    seq_lens: Array,
    *,
    query_start_loc: Array | None = None,
    window: int | None = None,
    chunk_key: Array | None = None,
    chunk_value: Array | None = None,
    lookahead: int | None = None,
    raw_cache: Array | None = None,
    raw_slots: Array | None = None,
    raw_dtype: str = "bf16",
    value_dim: int | None = None,
    **parameters: Any,
) -> Iterator[_Row]:
    if (raw_cache is None or raw_slots is None) == (cache_format.raw_tokens > 0):
        raise ValueError("expected raw_cache and raw_slots just if the format has raw tokens")
    if (chunk_key is None) != (chunk_value is None):
        raise ValueError("expected chunk_key and chunk_value together, got only one")
    block_size = cache.shape[1]
    starts = np.arange(len(seq_lens) + 1) if query_start_loc is None else query_start_loc
    for sequence, length in enumerate(seq_lens):
        rows = np.arange(starts[sequence], starts[sequence + 1])
        if len(rows) == 0:
            continue
        ends = np.maximum(length - (rows[-1] - rows), 0)
        firsts = np.zeros_like(ends) if window is None else np.maximum(ends - window, 0)
        raw = rows[ends > 0] if chunk_key is not None else rows[:0]
        cached = np.arange(firsts[0], length - len(raw))
        block, position = np.divmod(cached, block_size)
        blocks = block_table[sequence, block].astype(np.int64)
        if len(outside := block[(blocks < 0) | (blocks >= len(cache))]):
            raise ValueError(
                f"expected a block from 0 to {len(cache) - 1} at block_table"
                f"[{sequence}, {outside[0]}], got {block_table[sequence, outside[0]]}"
            )
        if cache_format.rope != "none":
            parameters["positions"] = cached
        slots = blocks * block_size + position
        key, value = load(cache_format, head_dim, cache, slots, value_dim, **parameters)
        if raw_cache is not None and raw_slots is not None:
            is_first = cached < cache_format.raw_first
            is_kept = is_first | (cached >= length - cache_format.raw_last)
            entries = np.where(is_first, cached, cached - max(length - cache_format.raw_tokens, 0))
            slots = raw_slots[sequence, entries[is_kept]]
            plain = cache_format.of_raw_cache(raw_dtype)
            key[is_kept], value[is_kept] = load(plain, head_dim, raw_cache, slots, value_dim)
        if chunk_key is not None and chunk_value is not None:
            key = np.concatenate([key, chunk_key[raw].astype(np.float64)])
            value = np.concatenate([value, chunk_value[raw].astype(np.float64)])
        key = whole_keys(cache_format, key, value)
        for own, (row, first, end) in enumerate(zip(rows, firsts, ends, strict=True)):
            tokens = np.arange(first, min(end + (lookahead or 0), length) if end else first)
            seen = slice(first - firsts[0], first - firsts[0] + len(tokens))
            yield _Row(row, own, end - 1, tokens, key[seen], value[seen])


def seen_tokens(
    cache_format: Format,
    head_dim: int,
    cache: Array,
    block_table: Array,
    seq_lens: Array,
    **options: Any,
) -> Iterator[tuple[int, Array, Array]]:
    """Each query row that a sequence owns, with the decoded keys and values that it sees.

    `options` are those of `attention` that say where tokens lie. With a chunk, a sequence's last
    tokens are those of its query rows there, and not the cache's.
    """
    for each in _rows(cache_format, head_dim, cache, block_table, seq_lens, **options):
        yield each.row, each.key, each.value


def _is_seen(each: _Row, tree_mask: Array | None, span_ends: Array | None) -> Array:
    seen = np.ones(len(each.tokens), bool)
    if tree_mask is not None:
        new = each.tokens - (each.position - each.own)
        seen[new >= 0] = tree_mask[each.row, new[new >= 0]] != 0
    if span_ends is not None:
        seen &= (each.tokens <= each.position) | (each.tokens < span_ends[each.row])
    return seen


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
    scale: float | None = None,
    chunk_key: Array | None = None,
    chunk_value: Array | None = None,
    value_dim: int | None = None,
    lookahead: int | None = None,
    alibi_slopes: Array | None = None,
    bias: Array | None = None,
    tree_mask: Array | None = None,
    span_ends: Array | None = None,
    **parameters: Any,
) -> Array:
    """Attention of each sequence's queries over what its part of the cache decodes to.

    The arguments are those of `torch.ops.kvq.paged_attention`. Rows that no sequence owns are 0.
    """
    output = np.zeros((*query.shape[:2], value_dim or query.shape[2]))
    for each in _rows(
        *(cache_format, query.shape[-1], cache, block_table, seq_lens),
        query_start_loc=query_start_loc,
        window=window,
        chunk_key=chunk_key,
        chunk_value=chunk_value,
        lookahead=len(query) if lookahead is None and span_ends is not None else lookahead,
        value_dim=value_dim,
        raw_dtype="f16" if query.dtype == np.float16 else "bf16",
        **parameters,
    ):
        added = np.zeros((1, len(each.tokens)))
        if alibi_slopes is not None:
            added = added - np.outer(alibi_slopes, abs(each.tokens - each.position))
        if bias is not None:
            added = added + bias[each.row][:, each.tokens].astype(np.float64)
        seen = _is_seen(each, tree_mask, span_ends) & (added != -np.inf).any(0)
        kept = slice(None) if seen.all() else seen
        scores = logits(query[each.row], each.key[kept], scale)
        output[each.row] = weigh(scores, each.value[kept], sinks, soft_cap, added[:, kept])[0]
    return output


def sparse_attention(
    cache_format: Format,
    query: Array,
    cache: Array,
    slots: Array,
    *,
    sinks: Array | None = None,
    soft_cap: float | None = None,
    scale: float | None = None,
    value_dim: int | None = None,
    **parameters: Any,
) -> Array:
    """Attention of each query row over its row of `slots`, of which negative ones are padding."""
    output = np.zeros((*query.shape[:2], value_dim or query.shape[2]))
    for row, listed in enumerate(slots):
        chosen = listed[listed >= 0].astype(np.int64)
        key, value = load(cache_format, query.shape[2], cache, chosen, value_dim, **parameters)
        key = whole_keys(cache_format, key, value)
        output[row] = attend(query[row], key, value, sinks, soft_cap, scale)
    return output
