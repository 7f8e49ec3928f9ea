"""Equal steps between the extremes of a row, or of each group in it."""

import numpy as np

from kvq.formats import Uniform
from kvq.reference.bits import F16_MAX, Fields, f16_bytes, f16_faults, f16_values, pack, unpack
from kvq.reference.rotations import Rows
from kvq.tensors import Array

TIE_TOLERANCE = 1e-5


class UniformCodec:
    def __init__(self, encoding: Uniform) -> None:
        self._bits, self._group = encoding.bits, encoding.group
        self._largest = (1 << encoding.bits) - 1

    def encode(self, rows: Array) -> Fields:
        steps, scale, zero = self._measure(self._grouped(rows))
        codes = pack(self._round(steps).reshape(rows.shape), self._bits)
        return {"codes": codes, "scale": f16_bytes(scale[..., 0]), "zero": f16_bytes(zero[..., 0])}

    def decode(self, fields: Fields) -> Array:
        codes = unpack(fields["codes"], self._bits)
        scale, zero = (f16_values(fields[name])[..., None] for name in ("scale", "zero"))
        return np.asarray(self._grouped(codes) * scale + zero).reshape(codes.shape)

    def faults(self, rows: Rows, stored: Fields) -> dict[str, Array]:
        values, own_slack = map(self._grouped, rows)
        steps, scale, zero = self._measure(values)
        slack = own_slack.max(axis=-1, keepdims=True)
        # The element and the extremes move independently; the extremes' weights add up to 1.
        tolerance = TIE_TOLERANCE + (own_slack + slack) / scale
        codes = self._grouped(unpack(stored["codes"], self._bits))
        low, high = (self._round(steps + sign * tolerance) for sign in (-1, 1))
        is_off = ((codes < low) | (codes > high)) & ~np.isnan(scale)
        scale, zero, slack = (each[..., 0] for each in (scale, zero, slack))
        return {
            "codes": is_off.reshape(rows.values.shape),
            "scale": f16_faults(stored["scale"], scale, 2 * slack / self._largest),
            "zero": f16_faults(stored["zero"], zero, slack) & ~np.isnan(scale),
        }

    def _grouped(self, rows: Array) -> Array:
        group = self._group or rows.shape[-1]
        return rows.reshape(*rows.shape[:-1], rows.shape[-1] // group, group)

    def _measure(self, rows: Array) -> tuple[Array, Array, Array]:
        """Each element's distance from the zero in steps, the scale and the zero, as f32 gives."""
        clamped = np.clip(rows.astype(np.float32), -F16_MAX, F16_MAX)
        zero = clamped.min(axis=-1, keepdims=True)
        scale = (clamped.max(axis=-1, keepdims=True) - zero) / np.float32(self._largest)
        scale = np.maximum(scale, np.float32(1e-8))
        return ((clamped - zero) / scale).astype(np.float64), scale, zero

    def _round(self, steps: Array) -> Array:
        nearest = np.floor(np.nan_to_num(steps) + 0.5)
        return np.asarray(np.clip(nearest, 0, self._largest), np.int64)
