"""Decode steps of any size, with outputs that the reference can afford to compute."""

import functools
from collections.abc import Sequence

import numpy as np

from kvq import reference
from kvq.config import Config
from kvq.formats import Format
from kvq.tensors import Array, aligned_full
from kvq.workload import random_batch

# Every sequence repeats the same random tokens, because the reference is slow to encode more.
PERIOD = 2048


class WrongResultError(RuntimeError):
    """A kernel's result is not the reference's, so its counts mean nothing."""


@functools.lru_cache(maxsize=4)
def _period(config: Config) -> tuple[Array, Array, Array, dict[str, Array]]:
    """The repeated blocks, the keys and values that they decode to, and the format's parameters."""
    batch = random_batch(config, [PERIOD])
    cache, slots = batch["cache"], batch["slot_mapping"]
    reference.store_of(config, batch)
    parameters = reference.parameters_of(config, batch)
    keys, values = reference.load(
        config.format, config.head_dim, cache, slots, config.value_dim, **parameters
    )
    keys = reference.whole_keys(config.format, keys, values)
    return cache[batch["block_table"][0]], keys, values, parameters


def _raw_tokens(config: Config, sequences: int) -> dict[str, Array]:
    """They hold what their slots decode to, so the output is that of the period too."""
    _, keys, values, _ = _period(config)
    raw_cache = config.new_raw_cache(PERIOD)
    reference.store(Format.preset(config.dtype, "aos"), keys, values, np.arange(PERIOD), raw_cache)
    slots = aligned_full((sequences, config.format.raw_tokens), np.int32)
    return {"raw_cache": raw_cache, "raw_slots": slots}


def decode_step(config: Config, lengths: Sequence[int]) -> dict[str, Array]:
    """No two table entries share a block, and the blocks are shuffled."""
    period, _, _, parameters = _period(config)
    counts = [-(-length // config.block_size) for length in lengths]
    cache = aligned_full(config.cache_shape(sum(counts)), np.uint8)
    table = aligned_full((len(lengths), max(counts)), np.int32)
    shuffled = np.random.default_rng(0).permutation(sum(counts))
    for row, blocks in enumerate(np.split(shuffled, np.cumsum(counts)[:-1])):
        table[row, : len(blocks)] = blocks
        cache[blocks] = period[np.arange(len(blocks)) % len(period)]
    step = random_batch(config, [0] * len(lengths), 0, [config.max_query_len or 1] * len(lengths))
    kept = {name: step[name] for name in step.keys() & {"query", "seq_lens", "query_start_loc"}}
    kept |= _raw_tokens(config, len(lengths)) if config.format.raw_tokens else {}
    set_lengths(config, kept, lengths)
    return kept | parameters | {"cache": cache, "block_table": table}


def set_lengths(config: Config, step: dict[str, Array], lengths: Sequence[int]) -> None:
    step["seq_lens"][:] = lengths
    if config.format.raw_tokens:
        first, last = config.format.raw_first, config.format.raw_last
        step["raw_slots"][:] = [np.r_[:first, length - last : length] for length in lengths]


def scale_logits(config: Config, step: dict[str, Array], largest: float) -> None:
    """Scales each query head so that its largest logit has this magnitude."""
    keys = np.repeat(_period(config)[1], config.q_heads // config.kv_heads, axis=1)
    for query, length in zip(step["query"], step["seq_lens"], strict=True):
        exact = query.astype(np.float64)
        logits = np.einsum("hd,thd->ht", exact, keys[:length]) / np.sqrt(config.head_dim)
        query[...] = exact * largest / np.abs(logits).max(axis=1, keepdims=True)


def attention_error(config: Config, step: dict[str, Array], output: Array) -> float:
    """The worst query token's. Whole periods give the output of one, as softmax is normalised."""
    _, keys, values, _ = _period(config)
    errors = []
    later_rows = np.arange(config.max_query_len or 1)[::-1]
    visible = (step["seq_lens"][:, None] - later_rows).ravel()
    for query, length, actual in zip(step["query"], visible, output, strict=True):
        if length > PERIOD and length % PERIOD:
            raise ValueError(f"expected at most {PERIOD} tokens or a multiple, got {length}")
        expected = reference.attend(query, keys[:length], values[:length])
        errors.append(reference.relative_error(actual, expected))
    return max(errors)


def check_attention(name: str, config: Config, step: dict[str, Array], output: Array) -> None:
    error, bound = attention_error(config, step, output), reference.attention_bound()
    if error > bound:
        raise WrongResultError(f"{name}: expected an error of at most {bound}, got {error:.1e}")


def check_store(name: str, config: Config, batch: dict[str, Array], cache: Array) -> None:
    """`cache` held zeros before the store."""
    tokens = (batch[tensor] for tensor in ("key", "value", "slot_mapping"))
    before = np.zeros_like(cache)
    if faults := reference.store_mismatches(config.format, *tokens, before=before, after=cache):
        raise WrongResultError(f"{name}: {'; '.join(faults)}")
