"""Codes and f16 scalars as bytes."""

import numpy as np

from kvq.tensors import Array

F16_MAX = 65504.0
# Parts of a row or a slot by name, each u8 [..., bytes].
Fields = dict[str, Array]


def pack(codes: Array, bits: int) -> Array:
    """The bit stream in which element i starts at bit i · bits, least significant first."""
    stream = codes.astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    rows = stream.reshape(*codes.shape[:-1], codes.shape[-1] * bits)
    return np.packbits(rows, axis=-1, bitorder="little")


def unpack(packed: Array, bits: int) -> Array:
    stream = np.unpackbits(packed, axis=-1, bitorder="little")
    return np.asarray(sum(stream[..., bit::bits] << bit for bit in range(bits)), np.int64)


def f16_bytes(values: Array) -> Array:
    return np.ascontiguousarray(np.clip(values, -F16_MAX, F16_MAX), "<f2").view(np.uint8)


def f16_values(field: Array) -> Array:
    return np.ascontiguousarray(field).view("<f2").astype(np.float64)


def f16_faults(stored: Array, expected: Array, slack: Array) -> Array:
    """Which scalars are over an ulp from the f16s of expected ± slack, or differ in being NaN."""
    low, high = (_f16_rank(f16_bytes(expected + sign * slack)) for sign in (-1, 1))
    rank = _f16_rank(stored)
    is_off = (rank < low - 1) | (rank > high + 1) | ~np.isfinite(f16_values(stored))
    return np.where(np.isnan(expected), ~np.isnan(f16_values(stored)), is_off)


def _f16_rank(field: Array) -> Array:
    bits = np.ascontiguousarray(field).view("<u2").astype(np.int64)
    return np.where(bits >> 15, -(bits & 0x7FFF), bits)
