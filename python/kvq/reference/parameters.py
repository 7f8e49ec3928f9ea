"""What a format's means and scales do to rows."""

from collections.abc import Mapping

import numpy as np

from kvq.formats import ROPE_PERIOD, Format
from kvq.tensors import Array

Parameters = Mapping[str, Array | None]


def declared_names(cache_format: Format) -> list[str]:
    """The parameters of a store or a load."""
    of_rope = ["rope_table", "positions"] * (cache_format.rope != "none")
    return [*cache_format.parameter_shapes(1, 1), *of_rope]


def check(cache_format: Format, parameters: Parameters) -> None:
    given = sorted(name for name, tensor in parameters.items() if tensor is not None)
    if given != (declared := sorted(declared_names(cache_format))):
        raise ValueError(f"expected the format's parameters {declared}, got {given}")


def turned_mean(pairs: str, mean: Array, table: Array, positions: Array) -> Array:
    """[tokens, Hk, D], as f32 rounds it. It is NaN where the table has no row."""
    is_inside = (positions >= 0) & (positions // ROPE_PERIOD < len(table))
    rows = np.full((len(positions), 1, table.shape[1]), np.nan, np.float32)
    rows[is_inside, 0] = table[positions[is_inside] // ROPE_PERIOD]
    channels = np.arange(table.shape[1])
    x, y = np.split(channels, 2) if pairs == "halves" else (channels[::2], channels[1::2])
    turned = np.repeat(mean[None], len(positions), axis=0)
    turned[..., x] += mean[:, x] * rows[..., x] - mean[:, y] * rows[..., y]
    turned[..., y] += mean[:, y] * rows[..., x] + mean[:, x] * rows[..., y]
    return turned


class Standardizer:
    """One side's mean and scale, for rows [tokens, Hk, D]."""

    def __init__(self, cache_format: Format, side: str, parameters: Parameters) -> None:
        scale, mean = parameters.get(f"{side}_scale"), parameters.get(f"{side}_mean")
        self._scale = None if scale is None else np.asarray(scale, "f").reshape(len(scale), -1)
        self._mean = None if mean is None else np.asarray(mean, "f")
        table, positions = parameters.get("rope_table"), parameters.get("positions")
        if side == "key" and not (self._mean is None or table is None or positions is None):
            self._mean = turned_mean(cache_format.rope, self._mean, table, positions)

    def apply(self, rows: Array) -> Array:
        rows = rows if self._mean is None else rows.astype(np.float32) - self._mean
        return rows if self._scale is None else rows.astype(np.float32) / self._scale

    def undo(self, rows: Array) -> Array:
        rows = rows if self._scale is None else rows * self._scale
        return rows if self._mean is None else rows + self._mean
