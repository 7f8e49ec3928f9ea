"""The signs and matrices that a seed stands for."""

import numpy as np

from kvq.tensors import Array


def splitmix64(seed: int, count: int) -> Array:
    """The generator's first outputs. NumPy's u64 arrays wrap, as its state does."""
    steps = np.arange(1, count + 1, dtype=np.uint64)
    mixed = np.uint64(seed) + steps * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))


def signs(seed: int, size: int) -> Array:
    return np.where(splitmix64(seed, size) >> 63, -1, 1).astype(np.float32)


def gaussian_matrix(seed: int, size: int) -> Array:
    return _gaussians(seed, size).astype(np.float32)


def orthogonal_matrix(seed: int, size: int) -> Array:
    # Gram-Schmidt on the rows is the QR of the transpose whose R has a positive diagonal.
    q, r = np.linalg.qr(_gaussians(seed, size).T)
    return np.asarray((q * np.sign(np.diag(r))).T, np.float32)


def _gaussians(seed: int, size: int) -> Array:
    draws = (splitmix64(seed, 2 * size * size) >> 11).astype(np.float64).reshape(size, size, 2)
    radius = np.sqrt(-2 * np.log((draws[..., 0] + 1) / 2**53))
    return np.asarray(radius * np.cos(2 * np.pi * (draws[..., 1] / 2**53)))
