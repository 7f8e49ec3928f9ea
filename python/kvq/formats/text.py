"""Reads the text of a `#kvq.format`, which is Python's syntax but for its brackets."""

import ast
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from kvq.formats.encodings import MXFP4, NVFP4, QJL, Codebook, Float, Octave, ScaledFP8, Uniform
from kvq.formats.format import Format
from kvq.formats.parts import Part, Parts
from kvq.formats.rotations import Hadamard, Orthogonal

_LONGEST_QUOTE = 120


def _format(**given: Any) -> Format:
    if "preset" not in given:
        return Format(**given)
    name, layout, head_dim = (given.pop(each, None) for each in ("preset", "layout", "head_dim"))
    preset = Format.preset(
        name, layout, head_dim, given.get("rope_channels"), given.get("latent", False)
    )
    if "rope" not in given and preset.rope == "none":
        given.pop("rope_channels", None)
    return replace(preset, **given)


def _dense(elements: Any) -> Any:
    """MLIR prints a large matrix as the hexadecimal string of its bytes."""
    if not isinstance(elements, str):
        return elements
    flat = np.frombuffer(bytes.fromhex(elements.removeprefix("0x")), "<f4")
    return flat.reshape(round(len(flat) ** 0.5), -1)


_ATTRIBUTES: dict[str, Callable[..., Any]] = {
    kind.__name__.lower(): kind
    for kind in (Codebook, Float, Hadamard, MXFP4, NVFP4, Octave, Orthogonal, Part, QJL, Uniform)
} | {"scaled_fp8": ScaledFP8, "format": _format, "dense": _dense}


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name(name), arguments, keywords) if name in _ATTRIBUTES:
            named = {str(each.arg): _evaluate(each.value) for each in keywords}
            return _ATTRIBUTES[name](*map(_evaluate, arguments), **named)
        case ast.Name(name):
            return {"true": True, "false": False}.get(name, name)
        case ast.List(elements):
            items = list(map(_evaluate, elements))
            return Parts(items) if items and isinstance(items[0], Part) else items
    return ast.literal_eval(node)


def parse(text: str) -> Format:
    """The Format of a `#kvq.format`."""
    untyped = re.sub(r":\s*(f32|tensor<\w+>)", "", text.strip())
    called = re.sub(r"#kvq\.(\w+)\b(?!\s*<)", r"\1<>", untyped).replace("#kvq.", "")
    try:
        source = called.translate(str.maketrans("<>", "()"))
        parsed = _evaluate(ast.parse(source, mode="eval").body)
        if not isinstance(parsed, Format):
            raise TypeError("it is another attribute")
    except (SyntaxError, TypeError, ValueError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise ValueError(
            f"expected a #kvq.format, got {text[:_LONGEST_QUOTE]!r}: {reason}"
        ) from None
    return parsed


def resolve(
    given: Format | str,
    layout: str,
    head_dim: int | None = None,
    rope_channels: int | None = None,
    latent: bool = False,
) -> Format:
    """What users may give for a preset: a Format, its text or a name. The rest is for a name."""
    if not isinstance(given, Format) and not str(given).lstrip().startswith("#"):
        return Format.preset(given, layout, head_dim, rope_channels, latent)
    spelled = given if isinstance(given, Format) else parse(given)
    if latent and not spelled.latent:
        raise ValueError(f"expected a format with latent = true for a latent, got {spelled}")
    return spelled


def resolve_for_any_head(given: Format | str) -> Format:
    """For what depends on neither the head size nor the layout. Every preset fits this head."""
    return resolve(given, "soa", head_dim=64)
