"""Keys or values: a rotation, and then an encoding."""

import functools

from kvq.formats import Encoding, Rotation
from kvq.reference.bits import Fields
from kvq.reference.encodings import encoding_codec
from kvq.reference.rotations import rotation_codec
from kvq.tensors import Array


class SideCodec:
    def __init__(self, encoding: Encoding, rotation: Rotation, head_dim: int) -> None:
        self.part_bytes = encoding.part_bytes(head_dim)
        self._encoding = encoding_codec(encoding, head_dim)
        self._rotation = rotation_codec(rotation, head_dim)

    def encode(self, rows: Array) -> Fields:
        return self._encoding.encode(self._rotation.apply(rows).values)

    def decode(self, fields: Fields) -> Array:
        """Rows in f64, rotated back."""
        return self._rotation.undo(self._encoding.decode(fields))

    def faults(self, rows: Array, stored: Fields) -> dict[str, Array]:
        """For each field, which of the stored elements no rounding can explain."""
        return self._encoding.faults(self._rotation.apply(rows), stored)


side_codec = functools.lru_cache(SideCodec)
