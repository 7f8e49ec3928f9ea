"""What both formats are made of."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# The parts of a slot by name, each u8 [..., bytes].
Fields = dict[str, Array]


def pack_nibbles(codes: Array) -> Array:
    return np.asarray(codes[..., 0::2] | codes[..., 1::2] << 4, np.uint8)


def unpack_nibbles(packed: Array) -> Array:
    pairs = np.stack([packed & 15, packed >> 4], axis=-1)
    return pairs.reshape(*packed.shape[:-1], 2 * packed.shape[-1]).astype(np.int64)


@functools.cache
def hadamard(size: int) -> Array:
    """The orthonormal Hadamard matrix in Sylvester's order, which is its own inverse."""
    index = np.arange(size)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -1.0, 1.0) / float(size**0.5)
