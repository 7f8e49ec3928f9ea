"""One call of an op of docs/pytorch.md, from which the compiler builds a program."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

RESULT_NAMES = {
    "store": ("cache",),
    "load": ("key", "value"),
    "paged_attention": ("output",),
    "paged_attention_with_lse": ("output", "lse"),
    "sparse_attention": ("output",),
    "sparse_attention_with_lse": ("output", "lse"),
    "merge_attention": ("output", "lse"),
    "rotate": ("output",),
}
# An argument that is false leaves this side's rotation to the caller.
_ROTATING = {
    "rotate_key": "is_key_rotated",
    "rotate_query": "is_key_rotated",
    "rotate_value": "is_value_rotated",
    "unrotate_output": "is_value_rotated",
}


@dataclass(frozen=True)
class TensorType:
    """An extent of None is dynamic. `element` is as MLIR spells it."""

    shape: tuple[int | None, ...]
    element: str


@dataclass(frozen=True)
class Call:
    """Its program has one entry, `op`. `text` is the JSON that the compiler reads."""

    op: str
    text: str

    @classmethod
    def of(cls, op: str, arguments: Mapping[str, Any], results: Sequence[TensorType]) -> Self:
        """`arguments` have their names in the op's schema, and a TensorType for each tensor."""
        # The dialect has one op of attention, which may take slots.
        name = op.removesuffix("_with_lse").replace("sparse_", "paged_")
        fields: dict[str, Any] = {"op": name, "inputs": []}
        for key, value in arguments.items():
            if isinstance(value, TensorType):
                fields["inputs"].append({"name": key, **vars(value)})
            elif key in _ROTATING:
                fields[_ROTATING[key]] = not value
            elif isinstance(value, float) and not math.isfinite(value):
                raise ValueError(f"expected {key} to be finite, got {value}")
            elif isinstance(value, str | int | float):
                fields[key] = value
        named = zip(RESULT_NAMES[op], results, strict=True)
        fields["results"] = [{"name": key, **vars(value)} for key, value in named]
        return cls(name, json.dumps(fields))
