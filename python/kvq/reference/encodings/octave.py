"""Octave's codes, with a scale that keeps a row's product with itself."""

import numpy as np

from kvq.formats import Octave
from kvq.reference.bits import Fields, f16_bytes, f16_faults, f16_values, pack, unpack
from kvq.reference.encodings.centroids import norms
from kvq.reference.rotations import Rows
from kvq.tensors import Array

# In standard deviations.
MIDPOINT_TOLERANCE = 1e-5
# The positive levels times 64, and how many of those units stand for one standard deviation.
_TABLES = {3: ((14, 45, 79, 127), 59), 4: ((6, 18, 30, 43, 58, 74, 95, 126), 46)}


def _to_plane(codes: Array, bits: int) -> Array:
    """Byte j of a word has the j-th pair of each eight codes."""
    eights = codes.reshape(*codes.shape[:-1], codes.shape[-1] * bits // 32, 4 // bits, 4, 2)
    return pack(eights.swapaxes(-3, -2).reshape(codes.shape), bits)


def _from_plane(plane: Array, bits: int) -> Array:
    codes = unpack(plane, bits)
    words = codes.reshape(*codes.shape[:-1], plane.shape[-1] // 4, 4, 4 // bits, 2)
    return words.swapaxes(-3, -2).reshape(codes.shape)


class OctaveCodec:
    def __init__(self, encoding: Octave) -> None:
        self._bits = encoding.bits
        positive, per_sigma = _TABLES[encoding.bits]
        table = np.r_[-np.array(positive[::-1]), positive]
        self._levels = table / 64
        self._midpoints = (table[:-1] + table[1:]) / 2 / per_sigma

    def encode(self, rows: Array) -> Fields:
        codes = np.searchsorted(self._midpoints, rows / self._spread(rows))
        scale = f16_bytes(self._scale(rows, codes))
        if self._bits == 4:
            return {"codes": pack(codes, 4), "scale": scale}
        low, high = _to_plane(codes & 3, 2), _to_plane(codes >> 2, 1)
        return {"codes": low, "scale": scale, "high_bits": high}

    def decode(self, fields: Fields) -> Array:
        return np.asarray(self._levels[self._codes(fields)] * f16_values(fields["scale"]))

    def faults(self, rows: Rows, stored: Fields) -> dict[str, Array]:
        codes, spread = self._codes(stored), self._spread(rows.values)
        drift = norms(rows.slack) / np.maximum(norms(rows.values), 1e-30)
        slack = (rows.slack + np.abs(rows.values) * drift) / spread + MIDPOINT_TOLERANCE
        low, high = (
            np.searchsorted(self._midpoints, rows.values / spread + sign * slack)
            for sign in (-1, 1)
        )
        scale = self._scale(rows.values, codes)
        return {
            "codes": ((codes < low) | (codes > high)) & ~np.isnan(spread),
            "scale": f16_faults(stored["scale"], scale, 4 * drift * scale),
        }

    def _codes(self, fields: Fields) -> Array:
        if self._bits == 4:
            return unpack(fields["codes"], 4)
        return np.asarray(_from_plane(fields["codes"], 2) + 4 * _from_plane(fields["high_bits"], 1))

    @staticmethod
    def _spread(rows: Array) -> Array:
        return np.asarray(np.maximum(norms(rows) / np.sqrt(rows.shape[-1]), 1e-12))

    def _scale(self, rows: Array, codes: Array) -> Array:
        overlap = (rows * self._levels[codes]).sum(-1, keepdims=True)
        return np.asarray(norms(rows) ** 2 / np.maximum(overlap, 1e-30))
