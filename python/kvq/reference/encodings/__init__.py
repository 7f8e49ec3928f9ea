"""One codec for each encoding of kvq.formats."""

from typing import Protocol

from kvq import formats
from kvq.reference.bits import Fields
from kvq.reference.encodings.codebook import CodebookCodec
from kvq.reference.encodings.floats import FloatCodec
from kvq.reference.encodings.mxfp4 import MXFP4Codec
from kvq.reference.encodings.nvfp4 import NVFP4Codec
from kvq.reference.encodings.octave import OctaveCodec
from kvq.reference.encodings.qjl import QJLCodec
from kvq.reference.encodings.scaled_fp8 import ScaledFP8Codec
from kvq.reference.encodings.uniform import UniformCodec
from kvq.reference.rotations import Rows
from kvq.tensors import Array


class EncodingCodec(Protocol):
    def encode(self, rows: Array) -> Fields: ...

    def decode(self, fields: Fields) -> Array: ...

    def faults(self, rows: Rows, stored: Fields) -> dict[str, Array]:
        """For each field, which of the stored elements no rounding can explain."""


def encoding_codec(encoding: formats.Encoding, head_dim: int) -> EncodingCodec:
    match encoding:
        case formats.Codebook():
            return CodebookCodec(encoding, head_dim)
        case formats.Uniform():
            return UniformCodec(encoding)
        case formats.MXFP4():
            return MXFP4Codec(encoding)
        case formats.NVFP4():
            return NVFP4Codec(encoding, head_dim)
        case formats.ScaledFP8():
            return ScaledFP8Codec(encoding)
        case formats.Float():
            return FloatCodec(encoding)
        case formats.Octave():
            return OctaveCodec(encoding)
        case formats.QJL():
            return QJLCodec(encoding, head_dim)
