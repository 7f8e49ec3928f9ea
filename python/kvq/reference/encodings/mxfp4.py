"""E2M1 numbers in groups that share a power of two."""

import numpy as np

from kvq.formats import MXFP4
from kvq.reference.bits import Fields, pack, unpack
from kvq.reference.encodings import e2m1, groups
from kvq.reference.rotations import Rows
from kvq.tensors import Array

GROUP = 32
E8M0_BIAS = 127
E8M0_NAN = 255

# The codes by rising value, without negative zero.
_ASCENDING = np.array([*range(15, e2m1.NEGATIVE_ZERO, -1), *range(8)])
_MIDPOINTS = (e2m1.LEVELS[_ASCENDING[:-1]] + e2m1.LEVELS[_ASCENDING[1:]]) / 2


def _factors(scales: Array) -> Array:
    powers = np.exp2(scales.astype(np.float64) - E8M0_BIAS)
    return np.repeat(np.where(scales == E8M0_NAN, np.nan, powers), GROUP, axis=-1)


class MXFP4Codec:
    def __init__(self, encoding: MXFP4) -> None:
        self._factor, self._rounds_up = np.float32(encoding.scale_factor), encoding.round_up

    def _scale_bytes(self, absmax: Array) -> Array:
        if self._rounds_up:
            mantissa, exponent = np.frexp(absmax.astype(np.float64) / 6)
            goes_down = mantissa == 0.5
        else:
            mantissa, exponent = np.frexp((self._factor * absmax).astype(np.float64))
            goes_down = mantissa < np.sqrt(0.5)
        biased = np.clip(exponent - goes_down + E8M0_BIAS, 1, 254)
        cases = [absmax == 0, absmax < groups.UNSTORABLE]
        return np.select(cases, [E8M0_BIAS * self._rounds_up, biased], E8M0_NAN).astype(np.uint8)

    def _codes(self, rows: Array, scales: Array) -> Array:
        scaled = rows / _factors(scales)
        if self._rounds_up:
            # The sum drops the sign of an exact zero.
            return e2m1.nearest_even(scaled + 0.0)
        # A value on a midpoint takes the lower neighbour.
        return np.asarray(_ASCENDING[np.searchsorted(_MIDPOINTS, scaled, side="left")])

    def encode(self, rows: Array) -> Fields:
        scales = self._scale_bytes(groups.absmax(rows, GROUP))
        return {"codes": pack(self._codes(rows, scales), 4), "scales": scales}

    def decode(self, fields: Fields) -> Array:
        return np.asarray(e2m1.LEVELS[unpack(fields["codes"], 4)] * _factors(fields["scales"]))

    def faults(self, rows: Rows, stored: Fields) -> dict[str, Array]:
        """Rows with no slack allow one result only."""
        codes, scales = unpack(stored["codes"], 4), stored["scales"]
        low, high = (e2m1.rank(self._codes(end, scales)) for end in groups.value_range(rows))
        ends = [self._scale_bytes(end) for end in groups.absmax_range(rows, GROUP)]
        is_off = (e2m1.rank(codes) < low) | (e2m1.rank(codes) > high)
        if not self._rounds_up:
            is_off |= codes == e2m1.NEGATIVE_ZERO
        return {
            "scales": (scales < np.minimum(*ends)) | (scales > np.maximum(*ends)),
            "codes": is_off & ~np.isnan(_factors(scales)),
        }
