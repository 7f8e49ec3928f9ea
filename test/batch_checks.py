"""Judges what kernels did with a batch of kvq.workload, by the reference."""

from kvq import reference

_TOKENS = ("key", "value", "slot_mapping")


def fill_cache(config, batch):
    """Stores the tokens with the reference, so that attention is judged on its own."""
    reference.store(config.format, *(batch[name] for name in _TOKENS), batch["cache"])
    return batch


def assert_stored(config, batch, before, after):
    tokens = (batch[name] for name in _TOKENS)
    assert reference.store_mismatches(config.format, *tokens, before=before, after=after) == []


def expected_attention(config, batch):
    inputs = (batch[name] for name in ("query", "cache", "block_table", "seq_lens"))
    return reference.attention(
        config.format,
        *inputs,
        query_start_loc=batch["query_start_loc"] if config.takes_query_starts else None,
        sinks=batch["sinks"] if config.sinks else None,
        window=config.window,
        soft_cap=config.soft_cap,
        scale=config.scale,
        **{name: batch[name] for name in ("chunk_key", "chunk_value") if config.raw_chunk},
    )


def assert_within(output, expected, bound=None):
    """Holds each row to the bound, or a short sequence's large output would hide the rest."""
    assert output.shape == expected.shape
    errors = list(map(reference.relative_error, output, expected))
    bound = reference.attention_bound() if bound is None else bound
    assert max(errors) <= bound, f"errors by row: {[f'{error:.1e}' for error in errors]}"
