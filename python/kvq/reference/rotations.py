"""What each rotation does to a row."""

from typing import NamedTuple, Protocol

import numpy as np

from kvq import formats
from kvq.reference import seeded
from kvq.tensors import Array

F32_ROUNDOFF = 2.0**-24
_F32_SMALLEST = 2.0**-149


class Rows(NamedTuple):
    """Rows [..., D] in f64, and how far from each element a correct kernel's f32 may lie."""

    values: Array
    slack: Array

    @classmethod
    def exact(cls, values: Array) -> "Rows":
        return cls(values.astype(np.float64), np.zeros(values.shape))


class RotationCodec(Protocol):
    def apply(self, rows: Array) -> Rows: ...

    def undo(self, rows: Array) -> Array: ...


class IdentityCodec:
    def apply(self, rows: Array) -> Rows:
        return Rows.exact(rows)

    def undo(self, rows: Array) -> Array:
        return rows


class HadamardCodec:
    def __init__(self, head_dim: int, rotation: formats.Hadamard) -> None:
        self._block = head_dim & -head_dim
        self._signs: Array = np.ones(head_dim, np.float32)
        if rotation.seed is not None:
            self._signs = seeded.signs(rotation.seed, head_dim)
        if rotation.signs is not None:
            self._signs = np.where(np.array(list(rotation.signs)) == "-", -1, 1).astype(np.float32)
        self._order = np.arange(head_dim)
        if rotation.interleaved:
            self._order = self._order.reshape(-1, 2, 4).swapaxes(1, 2).flatten()
        self.matrix: Array = (hadamard_matrix(head_dim) * self._signs)[self._order]

    def apply(self, rows: Array) -> Rows:
        """The butterflies in f32, rounding after every operation as the format requires."""
        rotated = rows.astype(np.float32) * self._signs
        for stage in range(self._block.bit_length() - 1):
            pairs = rotated.reshape(-1, 2, 1 << stage)
            low, high = pairs[:, 0], pairs[:, 1]
            rotated = np.stack([low + high, low - high], axis=1) * np.float32(0.7071067811865476)
        return Rows.exact(rotated.reshape(rows.shape)[..., self._order])

    def undo(self, rows: Array) -> Array:
        return np.asarray(rows @ self.matrix)


class DenseCodec:
    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix.astype(np.float64)

    def apply(self, rows: Array) -> Rows:
        return product(self.matrix, Rows.exact(rows))

    def undo(self, rows: Array) -> Array:
        return np.asarray(rows @ self.matrix)


def product(matrix: Array, rows: Rows) -> Rows:
    """M·x, whose slack is the most that an f32 sum in any order can be off by."""
    terms = len(matrix)
    inputs = rows.slack + terms * F32_ROUNDOFF * np.abs(rows.values)
    return Rows(rows.values @ matrix.T, inputs @ np.abs(matrix).T + terms * _F32_SMALLEST)


def hadamard_matrix(size: int) -> Array:
    """Equal orthonormal blocks in Sylvester's order, as large as they can be."""
    block = size & -size
    index = np.arange(block)
    entries = np.where(np.bitwise_count(index[:, None] & index) % 2, -1.0, 1.0)
    return np.kron(np.eye(size // block), entries / np.sqrt(block))


def rotation_codec(rotation: formats.Rotation, head_dim: int) -> RotationCodec:
    match rotation:
        case formats.NoRotation():
            return IdentityCodec()
        case formats.Hadamard():
            return HadamardCodec(head_dim, rotation)
        case formats.Orthogonal(seed=int(seed)):
            return DenseCodec(seeded.orthogonal_matrix(seed, head_dim))
    matrix = np.array(rotation.matrix)
    if len(matrix) != head_dim:
        raise ValueError(f"expected a matrix of {head_dim} rows, got {len(matrix)}")
    return DenseCodec(matrix)
