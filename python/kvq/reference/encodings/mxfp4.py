"""E2M1 numbers in groups that share a power of two."""

import numpy as np

from kvq.formats import MXFP4
from kvq.reference.bits import Fields, pack, unpack
from kvq.reference.rotations import Rows
from kvq.tensors import Array

GROUP = 32
E8M0_BIAS = 127
E8M0_NAN = 255

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E2M1 = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_NEGATIVE_ZERO = 8
# The codes by rising value, without negative zero.
_ASCENDING = np.array([*range(15, _NEGATIVE_ZERO, -1), *range(8)])
_MIDPOINTS = (_E2M1[_ASCENDING[:-1]] + _E2M1[_ASCENDING[1:]]) / 2


def _scale_bytes(magnitudes: Array, factor: np.float32) -> Array:
    groups = magnitudes.reshape(*magnitudes.shape[:-1], magnitudes.shape[-1] // GROUP, GROUP)
    absmax = groups.max(axis=-1).astype(np.float32)
    mantissa, exponent = np.frexp((factor * absmax).astype(np.float64))
    biased = np.clip(exponent - (mantissa < np.sqrt(0.5)) + E8M0_BIAS, 1, 254)
    return np.select([absmax == 0, absmax < 2.0**64], [0, biased], E8M0_NAN).astype(np.uint8)


def _factors(scales: Array) -> Array:
    powers = np.exp2(scales.astype(np.float64) - E8M0_BIAS)
    return np.repeat(np.where(scales == E8M0_NAN, np.nan, powers), GROUP, axis=-1)


def _codes(rows: Array, scales: Array) -> Array:
    # A value on a midpoint takes the lower neighbour.
    return np.asarray(_ASCENDING[np.searchsorted(_MIDPOINTS, rows / _factors(scales), side="left")])


class MXFP4Codec:
    def __init__(self, encoding: MXFP4) -> None:
        self._factor = np.float32(encoding.scale_factor)

    def encode(self, rows: Array) -> Fields:
        scales = _scale_bytes(np.abs(rows), self._factor)
        return {"codes": pack(_codes(rows, scales), 4), "scales": scales}

    def decode(self, fields: Fields) -> Array:
        return np.asarray(_E2M1[unpack(fields["codes"], 4)] * _factors(fields["scales"]))

    def faults(self, rows: Rows, stored: Fields) -> dict[str, Array]:
        """Rows with no slack allow one result only."""
        codes, scales = unpack(stored["codes"], 4), stored["scales"]
        low, high = (_E2M1[_codes(rows.values + sign * rows.slack, scales)] for sign in (-1, 1))
        least, most = (
            _scale_bytes(np.maximum(np.abs(rows.values) + sign * rows.slack, 0), self._factor)
            for sign in (-1, 1)
        )
        is_off = (_E2M1[codes] < low) | (_E2M1[codes] > high) | (codes == _NEGATIVE_ZERO)
        return {
            "scales": (scales < least) | (scales > most),
            "codes": is_off & ~np.isnan(_factors(scales)),
        }
