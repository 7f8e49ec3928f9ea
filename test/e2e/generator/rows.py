"""Random numbers and their arrangement in memory."""

import numpy as np

from batch_edits import padded
from kvq.tensors import NUMPY_DTYPES
from kvq_testing import aligned_copy

ROW_DTYPES = ("bf16", "bf16", "f16", "f16", "f32")
LARGEST_F16 = 65504


def numpy_rng(rng):
    return np.random.default_rng(rng.getrandbits(64))


def cast(values, dtype):
    if dtype == "f16":
        values = np.clip(values, -LARGEST_F16, LARGEST_F16)
    return aligned_copy(np.asarray(values).astype(NUMPY_DTYPES[dtype]))


class Distribution:
    """Rows [tokens, heads, D] with a size, an offset, large channels and unequal tokens."""

    def __init__(self, rng, sizes, spreads):
        self._size = rng.choice(sizes)
        self._spread = rng.choice(spreads)
        self._offset = rng.choice((0, 0, 0, 0.5, -3))
        self._outlier = rng.choice((1, 1, 8))

    def draw(self, rng, shape, dtype):
        numbers = numpy_rng(rng)
        rows = numbers.standard_normal(shape) + self._offset
        rows[..., 1::37] *= self._outlier
        rows *= self._size * 2 ** (self._spread * numbers.uniform(-1, 0, (*shape[:-1], 1)))
        rows[numbers.random(shape[:-1]) < 0.01] = 0
        return cast(rows, dtype)


def head_major(array, axis=0):
    return aligned_copy(array.swapaxes(axis, axis + 1)).swapaxes(axis, axis + 1)


def strided(rng, array):
    """The same rows: as they are, as a slice of a fused tensor, or head by head."""
    order = rng.choice(("dense", "dense", "slice", "head-major"))
    if order == "slice":
        return padded(array, 1, rng.randint(1, 3))[0]
    return head_major(array) if order == "head-major" else array
