"""The cache formats of docs/formats.md as values.

`str()` of an encoding or a rotation is what kvq-compile's flags take, and `str()` of a Format is
its MLIR attribute, which `parse` reads back.
"""

from kvq.formats.encodings import MXFP4, QJL, Codebook, Encoding, Float, Octave, Uniform
from kvq.formats.format import GRANULARITIES, LAYOUTS, ROPE_PERIOD, Format
from kvq.formats.parts import Part, Parts
from kvq.formats.presets import PRESETS
from kvq.formats.rotations import Hadamard, NoRotation, Orthogonal, Rotation
from kvq.formats.text import parse, resolve, resolve_for_any_head

__all__ = [
    "GRANULARITIES",
    "LAYOUTS",
    "MXFP4",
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
    "Uniform",
    "parse",
    "resolve",
    "resolve_for_any_head",
]
