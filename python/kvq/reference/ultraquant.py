"""ultraquant_4bit: MXFP4 keys and values, with the keys rotated."""

import numpy as np

from kvq.reference.common import Array, Fields, hadamard, pack_nibbles, unpack_nibbles

GROUP = 32
SCALE_FACTOR = np.float32(0.156)
E8M0_BIAS = 127

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E2M1 = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
# The codes by rising value, without negative zero.
_ASCENDING = np.array([*range(15, 8, -1), *range(8)])
_MIDPOINTS = (_E2M1[_ASCENDING[:-1]] + _E2M1[_ASCENDING[1:]]) / 2


def rotate(key: Array) -> Array:
    """The butterflies in f32, rounding after every operation as the format requires."""
    rows = key.astype(np.float32)
    size = rows.shape[-1]
    for stage in range(size.bit_length() - 1):
        pairs = rows.reshape(*key.shape[:-1], size >> (stage + 1), 2, 1 << stage)
        low, high = pairs[..., 0, :], pairs[..., 1, :]
        rows = np.stack([low + high, low - high], axis=-2) * np.float32(0.7071067811865476)
    return rows.reshape(key.shape)


def _quantize(rows: Array) -> tuple[Array, Array]:
    groups = rows.reshape(*rows.shape[:-1], rows.shape[-1] // GROUP, GROUP)
    absmax = np.abs(groups).max(axis=-1)
    mantissa, exponent = np.frexp((SCALE_FACTOR * absmax).astype(np.float64))
    biased = np.clip(exponent - (mantissa < np.sqrt(0.5)) + E8M0_BIAS, 1, 254)
    scaled = groups / np.exp2(biased - E8M0_BIAS)[..., None]
    # A value on a midpoint takes the lower neighbour.
    codes = _ASCENDING[np.searchsorted(_MIDPOINTS, scaled, side="left")]
    scales = np.where(absmax == 0, 0, biased).astype(np.uint8)
    return pack_nibbles(codes.reshape(rows.shape)), scales


def _dequantize(codes: Array, scales: Array) -> Array:
    factors = np.exp2(scales.astype(np.float64) - E8M0_BIAS)
    return np.asarray(_E2M1[unpack_nibbles(codes)] * np.repeat(factors, GROUP, axis=-1))


class UltraQuant:
    def __init__(self, head_dim: int) -> None:
        self._head_dim = head_dim
        codes, scales = head_dim // 2, head_dim // GROUP
        self.field_bytes = {
            "k_codes": codes,
            "k_scales": scales,
            "v_codes": codes,
            "v_scales": scales,
        }

    def encode(self, key: Array, value: Array) -> Fields:
        parts = (*_quantize(rotate(key)), *_quantize(value.astype(np.float32)))
        return dict(zip(self.field_bytes, parts, strict=True))

    def decode(self, fields: Fields) -> tuple[Array, Array]:
        key = _dequantize(fields["k_codes"], fields["k_scales"]) @ hadamard(self._head_dim)
        return key, _dequantize(fields["v_codes"], fields["v_scales"])

    def faults(self, key: Array, value: Array, stored: Fields) -> dict[str, Array]:
        """For each field, which of the stored bytes are wrong. There is no tolerance."""
        return {name: stored[name] != field for name, field in self.encode(key, value).items()}
