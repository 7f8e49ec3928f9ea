"""Checks and spells the fields of the formats' classes."""

from collections.abc import Iterable
from types import UnionType

import numpy as np

from kvq.spelling import canonical_name


def choose(name: str, typed: object, known: tuple[str, ...]) -> str:
    """The one of `known` that `typed` spells."""
    for choice in known:
        if canonical_name(choice) == canonical_name(typed):
            return choice
    raise ValueError(f"expected {name} to be one of {known}, got {typed!r}")


def respell(part: object, name: str, known: tuple[str, ...]) -> None:
    object.__setattr__(part, name, choose(name, getattr(part, name), known))


def check_seed(seed: int | None) -> None:
    if seed is not None and not 0 <= seed < 2**63:
        raise ValueError(f"expected a seed from 0 to 2^63 - 1, got {seed}")


def as_f32(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(np.fromiter(values, np.float32).tolist())


def literal(value: float) -> str:
    return np.format_float_positional(np.float32(value), trim="0")


def literals(values: Iterable[float]) -> str:
    return f"[{', '.join(map(literal, values))}]"


def check_type(owner: object, name: str, expected: type | UnionType, described: str) -> None:
    if not isinstance(actual := getattr(owner, name), expected):
        raise TypeError(f"expected {name} to be {described} of kvq.formats, got {actual!r}")
