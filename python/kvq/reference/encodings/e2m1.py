"""The 4-bit floats of MXFP4 and NVFP4."""

import ml_dtypes
import numpy as np

from kvq.tensors import Array

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
LEVELS = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
NEGATIVE_ZERO = 8


def nearest_even(numbers: Array) -> Array:
    """The codes of f32 numbers, which saturate and keep their signs."""
    within = np.clip(np.nan_to_num(np.asarray(numbers, np.float32)), -6, 6)
    return np.asarray(within.astype(ml_dtypes.float4_e2m1fn).view(np.uint8))


def rank(codes: Array) -> Array:
    """Integers in the levels' order, with −0 just below 0."""
    return np.where(codes < NEGATIVE_ZERO, codes, NEGATIVE_ZERO - 1 - codes.astype(int))
