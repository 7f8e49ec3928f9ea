"""A codebook, and one sign for each element of a projection of what the codebook misses."""

import math

import numpy as np

from kvq.formats import QJL, Hadamard
from kvq.reference import seeded
from kvq.reference.bits import Fields, f16_bytes, f16_faults, f16_values, pack, unpack
from kvq.reference.encodings.centroids import (
    code_faults,
    default_centroids,
    directions,
    nearest,
    norms,
)
from kvq.reference.rotations import F32_ROUNDOFF, HadamardCodec, Rows, product
from kvq.tensors import Array


def _projection(encoding: QJL, size: int) -> tuple[Array, float]:
    """S, and the κ for which κ · Sᵀ · sign(S·r) is r/‖r‖ on average."""
    if encoding.projection == "gaussian":
        return seeded.gaussian_matrix(encoding.seed, size), math.sqrt(math.pi / 2) / size
    gamma_ratio = math.exp(math.lgamma((size + 1) / 2) - math.lgamma(size / 2))
    kappa = math.sqrt(math.pi) * gamma_ratio / size
    if encoding.projection == "orthogonal":
        return seeded.orthogonal_matrix(encoding.seed, size), kappa
    return HadamardCodec(size, Hadamard(encoding.seed)).matrix, kappa


class QJLCodec:
    def __init__(self, encoding: QJL, head_dim: int) -> None:
        self._bits = encoding.bits
        self._centroids = default_centroids(encoding.bits - 1, head_dim)
        matrix, self._kappa = _projection(encoding, head_dim)
        self._matrix = matrix.astype(np.float64)

    def encode(self, rows: Array) -> Fields:
        unit = directions(Rows.exact(rows)).values
        indices = nearest(self._centroids, unit)
        residual = unit - self._centroids[indices]
        negative = residual @ self._matrix.T < 0
        return {
            "codes": pack(indices + negative * len(self._centroids), self._bits),
            "norm": f16_bytes(norms(rows)),
            "residual_norm": f16_bytes(norms(residual)),
        }

    def decode(self, fields: Fields) -> Array:
        negative, indices = self._split(fields)
        sketch = self._kappa * (1 - 2 * negative) @ self._matrix
        unit = self._centroids[indices] + f16_values(fields["residual_norm"]) * sketch
        return np.asarray(f16_values(fields["norm"]) * unit)

    def faults(self, rows: Rows, stored: Fields) -> dict[str, Array]:
        negative, indices = self._split(stored)
        unit = directions(rows)
        # An f32 norm is off by up to half its sum's error, and four roundings follow it.
        rounding = (len(self._matrix) / 2 + 4) * F32_ROUNDOFF * np.abs(unit.values)
        residual = Rows(unit.values - self._centroids[indices], unit.slack + rounding)
        projected = product(self._matrix, residual)
        wrong_signs = np.where(negative, projected.values, -projected.values) > projected.slack
        return {
            "codes": code_faults(self._centroids, unit, indices) | wrong_signs,
            "norm": f16_faults(stored["norm"], *map(norms, rows)),
            "residual_norm": f16_faults(stored["residual_norm"], *map(norms, residual))
            & ~np.isnan(norms(rows.values)),
        }

    def _split(self, fields: Fields) -> tuple[Array, Array]:
        """The sign bits, and the codebook's codes."""
        return np.divmod(unpack(fields["codes"], self._bits), len(self._centroids))
