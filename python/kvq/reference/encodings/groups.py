"""What the encodings with a scale for each group of channels share."""

import numpy as np

from kvq.reference.rotations import Rows
from kvq.tensors import Array

# A group of this magnitude stores NaN, as attention's weights could not hold its scale.
UNSTORABLE = 2.0**64


def absmax(rows: Array, group: int) -> Array:
    groups = np.abs(rows).reshape(*rows.shape[:-1], rows.shape[-1] // group, group)
    return np.asarray(groups.max(axis=-1), np.float32)


def absmax_range(rows: Rows, group: int) -> tuple[Array, Array]:
    """The least and the most that the rows' slack allows."""
    least = np.maximum(np.abs(rows.values) - rows.slack, 0)
    return absmax(least, group), absmax(np.abs(rows.values) + rows.slack, group)


def value_range(rows: Rows) -> tuple[Array, Array]:
    """The same for each element. With no slack, both keep the sign of a zero."""
    return rows.values - rows.slack, -(-rows.values - rows.slack)
