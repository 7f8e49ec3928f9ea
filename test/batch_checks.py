"""Judges what kernels did with a batch of kvq.workload, by the reference."""

from kvq import reference

_TOKENS = ("key", "value", "slot_mapping")


expected_attention = reference.attention_of


def fill_cache(config, batch):
    """Stores the tokens with the reference, so that attention is judged on its own."""
    reference.store_of(config, batch)
    return batch


def assert_stored(config, batch, before, after):
    tokens = (batch[name] for name in _TOKENS)
    named = {"before": before, "after": after} | reference.parameters_of(config, batch)
    assert reference.store_mismatches(config.format, *tokens, **named) == []


def assert_within(output, expected, bound=None):
    """Holds each row to the bound, or a short sequence's large output would hide the rest."""
    assert output.shape == expected.shape
    errors = list(map(reference.relative_error, output, expected))
    bound = reference.attention_bound() if bound is None else bound
    assert max(errors) <= bound, f"errors by row: {[f'{error:.1e}' for error in errors]}"
