"""Plain BF16, F16 and scaled FP8."""

import ml_dtypes
import numpy as np

from kvq.formats import Float
from kvq.reference.bits import F16_MAX, Fields
from kvq.reference.encodings.groups import value_range
from kvq.reference.rotations import Rows
from kvq.tensors import Array

_DTYPES = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
}
_LARGEST = {"bf16": 255 * 2.0**120, "f16": F16_MAX, "f8E4M3FN": 448, "f8E4M3FNUZ": 240}


class FloatCodec:
    def __init__(self, encoding: Float) -> None:
        self._dtype = np.dtype(_DTYPES[encoding.type])
        self._largest = np.float32(_LARGEST[encoding.type])
        self._scale = np.float32(encoding.scale)

    def encode(self, rows: Array) -> Fields:
        with np.errstate(over="ignore"):
            scaled = np.ascontiguousarray(rows, np.float32) / self._scale
        rounded = np.clip(scaled, -self._largest, self._largest).astype(self._dtype)
        return {"codes": rounded.view(np.uint8)}

    def decode(self, fields: Fields) -> Array:
        codes = np.ascontiguousarray(fields["codes"])
        return np.asarray(codes.view(self._dtype).astype(np.float64) * self._scale)

    def faults(self, rows: Rows, stored: Fields) -> dict[str, Array]:
        """Rows with no slack allow one result only, down to the sign of a zero."""
        low, high = value_range(rows)
        rank = self._rank(stored)
        is_off = (rank < self._rank(self.encode(low))) | (rank > self._rank(self.encode(high)))
        is_nan = np.isnan(self.decode(stored))
        return {"codes": np.where(np.isnan(rows.values), ~is_nan, is_off | is_nan)}

    def _rank(self, fields: Fields) -> Array:
        """Integers in the numbers' order, with −0 just below 0."""
        size = self._dtype.itemsize
        bits = np.ascontiguousarray(fields["codes"]).view(f"<i{size}")
        return np.where(bits < 0, ~(bits & np.iinfo(bits.dtype).max), bits)
