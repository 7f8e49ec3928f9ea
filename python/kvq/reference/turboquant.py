"""turboquant_4bit_nc: rotated codebook keys and uniform values."""

import numpy as np

from kvq.reference.common import Array, Fields, hadamard, pack_nibbles, unpack_nibbles

F16_MAX = 65504.0
MIDPOINT_TOLERANCE = 1e-6
TIE_TOLERANCE = 1e-5

# The positive centroids as f32 bits. Four times the head size halves them.
_CENTROID_BITS = {
    64: "3c83828a 3d46b9ff 3da82948 3df1444a 3e20cd0c 3e4f16c0 3e846170 3eaec76e",
    128: "3c39fbae 3d0c8559 3d6dd0e1 3daa99f2 3de3682b 3e126f17 3e3b36e7 3e772cc4",
}


def centroids(head_dim: int) -> Array:
    if head_dim not in _CENTROID_BITS:
        return centroids(head_dim // 4) / 2
    positive = np.frombuffer(bytes.fromhex(_CENTROID_BITS[head_dim]), ">f4").astype(np.float32)
    return np.concatenate([-positive[::-1], positive])


def _f16_bytes(values: Array) -> Array:
    return np.asarray(values, "<f2").view(np.uint8)


def _f16_values(field: Array) -> Array:
    return np.ascontiguousarray(field).view("<f2").astype(np.float64)


def _f16_ulps_apart(left: Array, right: Array) -> Array:
    bits = np.ascontiguousarray(np.stack([left, right])).view("<u2").astype(np.int64)
    rank = np.where(bits >> 15, -(bits & 0x7FFF), bits)
    return np.asarray(np.abs(rank[0] - rank[1]))


class TurboQuant:
    def __init__(self, head_dim: int, layout: str) -> None:
        self._head_dim = head_dim
        self._norm_is_corrected = layout == "soa"
        self._centroids = centroids(head_dim)
        self._midpoints = (self._centroids[:-1] + self._centroids[1:]) / np.float32(2)
        codes = head_dim // 2
        self.field_bytes = {"k_codes": codes, "norm": 2, "v_codes": codes, "scale": 2, "zero": 2}

    def encode(self, key: Array, value: Array) -> Fields:
        key_codes = self._key_codes(key)
        return {
            "k_codes": pack_nibbles(key_codes),
            "v_codes": pack_nibbles(self._value_codes(value)),
            **self._scalars(key, key_codes, value),
        }

    def decode(self, fields: Fields) -> tuple[Array, Array]:
        codes = unpack_nibbles(fields["k_codes"])
        rotated = self._centroids[codes] * _f16_values(fields["norm"])
        if not self._norm_is_corrected:
            rotated /= self._centroid_norm(codes)
        value = unpack_nibbles(fields["v_codes"]) * _f16_values(fields["scale"])
        return rotated @ hadamard(self._head_dim), value + _f16_values(fields["zero"])

    def faults(self, key: Array, value: Array, stored: Fields) -> dict[str, Array]:
        """For each field, which of the stored elements no rounding can explain."""
        key_codes, value_codes = (unpack_nibbles(stored[name]) for name in ("k_codes", "v_codes"))
        faults = {
            "k_codes": (key_codes < self._key_codes(key, -MIDPOINT_TOLERANCE))
            | (key_codes > self._key_codes(key, MIDPOINT_TOLERANCE)),
            "v_codes": (value_codes < self._value_codes(value, -TIE_TOLERANCE))
            | (value_codes > self._value_codes(value, TIE_TOLERANCE)),
        }
        for name, expected in self._scalars(key, key_codes, value).items():
            infinite = ~np.isfinite(_f16_values(stored[name]))
            faults[name] = (_f16_ulps_apart(stored[name], expected) > 1) | infinite
        return faults

    def _key_codes(self, key: Array, nudge: float = 0) -> Array:
        rotated = key.astype(np.float64) @ hadamard(self._head_dim) / (self._norm(key) + 1e-8)
        return np.searchsorted(self._midpoints, rotated + nudge, side="right")

    def _value_codes(self, value: Array, nudge: float = 0) -> Array:
        offsets, scale, _ = self._value_range(value)
        steps = (offsets / scale).astype(np.float64)
        return np.asarray(np.clip(np.floor(steps + 0.5 + nudge), 0, 15), np.int64)

    def _scalars(self, key: Array, key_codes: Array, value: Array) -> Fields:
        norm = self._norm(key)
        if self._norm_is_corrected:
            norm /= self._centroid_norm(key_codes)
        _, scale, zero = self._value_range(value)
        scalars = {"norm": np.minimum(norm, F16_MAX), "scale": scale, "zero": zero}
        return {name: _f16_bytes(scalar) for name, scalar in scalars.items()}

    def _centroid_norm(self, codes: Array) -> Array:
        squares = self._centroids[codes].astype(np.float64) ** 2
        return np.asarray(np.sqrt(squares.sum(axis=-1, keepdims=True) + 1e-16))

    @staticmethod
    def _norm(key: Array) -> Array:
        return np.asarray(np.linalg.norm(key.astype(np.float64), axis=-1, keepdims=True))

    @staticmethod
    def _value_range(value: Array) -> tuple[Array, Array, Array]:
        """Each value's distance from the zero, the scale and the zero, in f32."""
        clamped = np.clip(value.astype(np.float32), -F16_MAX, F16_MAX)
        zero = clamped.min(axis=-1, keepdims=True)
        scale = (clamped.max(axis=-1, keepdims=True) - zero) / np.float32(15)
        return clamped - zero, np.maximum(scale, np.float32(1e-8)), zero
