"""The cache formats of docs/formats.md as values.

`str()` of an encoding or a rotation is what kvq-compile's flags take, and `str()` of a Format is
its MLIR attribute, which `parse` reads back.
"""

from kvq.formats.encodings import (
    MXFP4,
    NVFP4,
    QJL,
    Codebook,
    Encoding,
    Float,
    Octave,
    ScaledFP8,
    Uniform,
)
from kvq.formats.format import GRANULARITIES, LAYOUTS, ROPE_PERIOD, Format
from kvq.formats.parts import Part, Parts
from kvq.formats.presets import LATENT_PRESETS, PRESETS
from kvq.formats.rotations import Hadamard, NoRotation, Orthogonal, Rotation
from kvq.formats.text import parse, resolve, resolve_for_any_head

__all__ = [
    "GRANULARITIES",
    "LATENT_PRESETS",
    "LAYOUTS",
    "MXFP4",
    "NVFP4",
    "PRESETS",
    "QJL",
    "ROPE_PERIOD",
    "Codebook",
    "Encoding",
    "Float",
    "Format",
    "Hadamard",
    "NoRotation",
    "Octave",
    "Orthogonal",
    "Part",
    "Parts",
    "Rotation",
    "ScaledFP8",
    "Uniform",
    "parse",
    "resolve",
    "resolve_for_any_head",
]
