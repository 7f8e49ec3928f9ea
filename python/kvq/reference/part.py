"""A value, a key or a part of one: a rotation, and then an encoding."""

import functools
from dataclasses import replace

import numpy as np

from kvq.formats import Codebook, Part
from kvq.reference.bits import Fields
from kvq.reference.encodings import encoding_codec
from kvq.reference.rotations import Rows, product, rotation_codec
from kvq.tensors import Array


class PartCodec:
    """With `matrix`, rows are on its left before they are rotated."""

    def __init__(self, part: Part, matrix: Array | None = None) -> None:
        self.section_bytes = part.encoding.section_bytes(part.channels)
        self._encoding = encoding_codec(part.encoding, part.channels)
        self._rotation = rotation_codec(part.rotation, part.channels)
        self._matrix = None if matrix is None else np.asarray(matrix, np.float64)

    def _rotate(self, rows: Array) -> Rows:
        if self._matrix is None:
            return self._rotation.apply(rows)
        rotation = self._rotation.undo(np.eye(len(self._matrix)))
        return product(rotation, product(self._matrix.T, Rows.exact(rows)))

    def encode(self, rows: Array) -> Fields:
        return self._encoding.encode(self._rotate(rows).values)

    def decode(self, fields: Fields) -> Array:
        """Rows in f64, rotated back."""
        rows = self._rotation.undo(self._encoding.decode(fields))
        return rows if self._matrix is None else rows @ self._matrix.T

    def faults(self, rows: Array, stored: Fields) -> dict[str, Array]:
        """For each field, which of the stored elements no rounding can explain."""
        return self._encoding.faults(self._rotate(rows), stored)


class CodecOfEachHead:
    """For rows [tokens, Hk, D] whose heads have their own matrices, or centroids, or both."""

    def __init__(self, part: Part, matrices: Array | None, centroids: Array | None) -> None:
        self.section_bytes = part.encoding.section_bytes(part.channels)
        self._heads = []
        for head in range(max(len(each) for each in (matrices, centroids) if each is not None)):
            encoding = part.encoding
            if isinstance(encoding, Codebook) and centroids is not None:
                encoding = Codebook(encoding.bits, encoding.norm, tuple(centroids[head]))
            matrix = None if matrices is None else matrices[head]
            self._heads.append(PartCodec(replace(part, encoding=encoding), matrix))

    def encode(self, rows: Array) -> Fields:
        return _stack([codec.encode(rows[:, head]) for head, codec in enumerate(self._heads)])

    def decode(self, fields: Fields) -> Array:
        heads = enumerate(self._heads)
        return np.stack([codec.decode(_of_head(fields, head)) for head, codec in heads], axis=1)

    def faults(self, rows: Array, stored: Fields) -> dict[str, Array]:
        heads = enumerate(self._heads)
        return _stack([codec.faults(rows[:, h], _of_head(stored, h)) for h, codec in heads])


def _of_head(fields: Fields, head: int) -> Fields:
    return {name: field[:, head] for name, field in fields.items()}


def _stack(heads: list[Fields]) -> Fields:
    return {name: np.stack([fields[name] for fields in heads], axis=1) for name in heads[0]}


part_codec = functools.lru_cache(PartCodec)
