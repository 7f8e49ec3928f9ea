"""Seeded random batches: ragged lengths over shuffled blocks."""

from collections.abc import Sequence

import numpy as np

from kvq.config import Config
from kvq.rope import rope_table
from kvq.tensors import NUMPY_DTYPES, Array, aligned_full

SPARE_BLOCKS = 2


def random_batch(
    config: Config,
    lengths: Sequence[int],
    seed: int = 0,
    query_lengths: Sequence[int] | None = None,
) -> dict[str, Array]:
    """The inputs of `store` and `attention`, with a zeroed cache that carries its format.

    Tokens are in sequence order. The table is padded with −1, and some blocks stay unused. Each
    sequence has one query token unless `query_lengths` is given. A raw chunk repeats each
    sequence's last keys and values, one for each of its query rows. For sparse attention, each
    sequence's slots are shuffled among padding.
    """
    queries = [1] * len(lengths) if query_lengths is None else list(query_lengths)
    if len(queries) != len(lengths):
        raise ValueError(f"expected {len(lengths)} query lengths, got {len(queries)}")
    if not config.takes_query_starts and set(queries) - {1}:
        raise ValueError(f"expected query lengths of 1 for {config}, got {queries}")
    if config.raw_chunk and any(m > length for m, length in zip(queries, lengths, strict=True)):
        raise ValueError(f"expected raw chunks within the lengths {list(lengths)}, got {queries}")
    rng = np.random.default_rng(seed)
    size = config.block_size
    counts = [-(-length // size) for length in lengths]
    blocks = sum(counts) + SPARE_BLOCKS
    owned = np.split(rng.permutation(blocks), np.cumsum(counts))
    table = np.full((len(lengths), max([1, *counts])), -1)
    slots = [np.empty(0, np.int64)]
    for row, length in enumerate(lengths):
        table[row, : counts[row]] = owned[row]
        position = np.arange(length)
        slots.append(table[row, position // size] * size + position % size)

    key, value = (
        rng.standard_normal((sum(lengths), config.kv_heads, channels))
        for channels in config.format.channels(config.head_dim, config.value_dim)
    )
    # Real keys have a few large channels, which the rotation is there to spread.
    scored = value if config.format.latent else key
    scored[..., rng.choice(scored.shape[-1], 2, replace=False)] *= 8
    query = rng.standard_normal((sum(queries), config.q_heads, config.head_dim))
    batch = {
        "key": _cast(key, config.dtype),
        "value": _cast(value, config.dtype),
        "query": _cast(query, config.dtype),
        "slot_mapping": _cast(np.concatenate(slots), "i64"),
        "block_table": _cast(table, "i32"),
        "seq_lens": _cast(np.array(lengths), "i32"),
        "cache": config.new_cache(blocks),
    }
    if config.sparse:
        width = max([0, *lengths]) + SPARE_BLOCKS
        lists = [np.pad(own, (0, width - len(own)), constant_values=-1) for own in slots[1:]]
        batch["slots"] = _cast(rng.permuted(np.reshape(lists, (-1, width)), axis=1), "i32")
    if config.takes_query_starts:
        batch["query_start_loc"] = _cast(np.cumsum([0, *queries]), "i32")
    if config.raw_chunk:
        rows = chunk_tokens(lengths, queries)
        for name in ("key", "value"):
            batch[f"chunk_{name}"] = _cast(batch[name][rows], config.dtype)
    if config.sinks:
        # Large enough to take a visible share from hundreds of tokens.
        batch["sinks"] = _cast(rng.normal(3, 2, config.q_heads), "f32")
    batch |= random_parameters(config, max([1, *lengths]), rng)
    batch |= _variants(config, lengths, queries, rng)
    if config.format.rope != "none":
        batch["positions"] = _cast(np.concatenate([np.arange(n) for n in (0, *lengths)]), "i32")
    return batch | _raw_tokens(config, lengths, rng) if config.format.raw_tokens else batch


def random_parameters(config: Config, tokens: int, rng: np.random.Generator) -> dict[str, Array]:
    """Those of the format, for sequences of up to that many tokens."""

    def draw(name: str, shape: tuple[int, ...]) -> Array:
        match name.partition("_")[2]:
            case "scale":
                return np.asarray(2 ** rng.uniform(-2, 2, shape))
            case "matrix":
                return np.asarray(np.linalg.qr(rng.standard_normal(shape)).Q)
            case "centroids":
                levels = np.arange(shape[1]) + rng.uniform(0.1, 0.9, shape)
                return np.asarray((levels / shape[1] - 0.5) * 0.8)
        return rng.standard_normal(shape)

    shapes = config.format.parameter_shapes(config.kv_heads, config.head_dim, config.value_dim)
    parameters = {name: _cast(draw(name, shape), "f32") for name, shape in shapes.items()}
    if config.format.rope != "none":
        pairs = (config.format.rope_channels or config.head_dim) // 2
        frequencies = 1e4 ** (-np.arange(pairs) / pairs)
        parameters["rope_table"] = rope_table(config.format.rope, frequencies, tokens)
    return parameters


def _raw_tokens(
    config: Config, lengths: Sequence[int], rng: np.random.Generator
) -> dict[str, Array]:
    first, kept = config.format.raw_first, config.format.raw_tokens
    slots = rng.permutation(len(lengths) * kept + SPARE_BLOCKS)
    table = np.full((len(lengths), kept), -1)
    mapping = np.full(sum(lengths), -1)
    for row, length in enumerate(lengths):
        entries = np.arange(min(length, kept))
        table[row, entries] = slots[row * kept + entries]
        tokens = np.where(entries < first, entries, entries + max(length - kept, 0))
        mapping[sum(lengths[:row]) + tokens] = table[row, entries]
    return {
        "raw_cache": config.new_raw_cache(len(slots)),
        "raw_slots": _cast(table, "i32"),
        "raw_slot_mapping": _cast(mapping, "i64"),
    }


def _variants(
    config: Config, lengths: Sequence[int], queries: Sequence[int], rng: np.random.Generator
) -> dict[str, Array]:
    variants = {}
    if config.alibi:
        exponents = -8 * np.arange(1, config.q_heads + 1) / config.q_heads
        variants["alibi_slopes"] = _cast(2**exponents, "f32")
    if config.tree_mask:
        trees = [_random_tree(count, max(1, *queries), rng) for count in queries]
        variants["tree_mask"] = _cast(np.concatenate(trees), "u8")
    if config.spans:
        # Spans of 7 tokens take turns with causal text.
        rows = zip(lengths, queries, strict=True)
        positions = np.concatenate([np.arange(length - count, length) for length, count in rows])
        ends = np.where(positions // 7 % 2, 0, (positions // 7 + 1) * 7)
        variants["span_ends"] = _cast(ends, "i32")
    return variants


def _random_tree(nodes: int, width: int, rng: np.random.Generator) -> Array:
    """Each node sees itself and its ancestors."""
    sees = np.eye(nodes, width, dtype=bool)
    for node in range(1, nodes):
        sees[node] |= sees[rng.integers(node)]
    return sees


def chunk_tokens(lengths: Sequence[int], query_lengths: Sequence[int]) -> Array:
    """For each query row, the index of its own token among a batch's keys."""
    ends = zip(np.cumsum(lengths), query_lengths, strict=True)
    return np.array([token for end, count in ends for token in range(end - count, end)], np.int64)


def _cast(values: Array, dtype: str) -> Array:
    array = aligned_full(values.shape, NUMPY_DTYPES[dtype])
    array[...] = values
    return array
