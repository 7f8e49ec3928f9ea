"""What the entries of a configuration do with their tensors."""

from collections.abc import Mapping
from typing import Any

from kvq.config import Config
from kvq.reference.attention import attention, sparse_attention
from kvq.reference.cache import store
from kvq.reference.parameters import declared_names
from kvq.tensors import Array


def parameters_of(config: Config, batch: Mapping[str, Array]) -> dict[str, Array]:
    """Those of the tensors that the format declares for a store or a load."""
    return {name: batch[name] for name in declared_names(config.format)}


def store_of(config: Config, batch: Mapping[str, Array]) -> None:
    """Does to the caches among these tensors what the entry `store` does."""
    rows = batch["key"], batch["value"]
    store(
        config.format, *rows, batch["slot_mapping"], batch["cache"], **parameters_of(config, batch)
    )
    if config.format.raw_tokens:
        plain = config.format.of_raw_cache(config.dtype)
        store(plain, *rows, batch["raw_slot_mapping"], batch["raw_cache"])


def attention_of(config: Config, batch: Mapping[str, Array]) -> Array:
    """What the entry `attention` gives for these of its tensors."""
    taken = {
        **{name: name != "positions" for name in declared_names(config.format)},
        **dict.fromkeys(("raw_cache", "raw_slots"), config.format.raw_tokens > 0),
        **dict.fromkeys(("chunk_key", "chunk_value"), config.raw_chunk),
        "query_start_loc": config.takes_query_starts,
        "sinks": config.sinks,
        "alibi_slopes": config.alibi,
        "tree_mask": config.tree_mask,
        "span_ends": config.spans,
    }
    options: dict[str, Any] = {name: batch[name] for name, is_taken in taken.items() if is_taken}
    options |= {name: getattr(config, name) for name in ("soft_cap", "scale", "value_dim")}
    if config.sparse:
        return sparse_attention(
            config.format, batch["query"], batch["cache"], batch["slots"], **options
        )
    options |= {"window": config.window, "lookahead": config.lookahead}
    inputs = (batch[name] for name in ("query", "cache", "block_table", "seq_lens"))
    return attention(config.format, *inputs, **options)
