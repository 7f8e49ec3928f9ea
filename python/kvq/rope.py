"""The table by which a key's mean turns with RoPE."""

import numpy as np
from numpy.typing import ArrayLike

from kvq.formats import ROPE_PERIOD
from kvq.tensors import Array, aligned_full


def pair_channels(pairs: str, channels: int) -> tuple[Array, Array]:
    """The first channel of each pair that RoPE turns, and the second."""
    order = np.arange(channels).reshape((2, -1) if pairs == "halves" else (-1, 2))
    first, second = order if pairs == "halves" else order.T
    return first, second


def average_turn(frequencies: ArrayLike, tokens: int) -> Array:
    """Each pair's turn as a complex number, averaged over the first `tokens` positions."""
    angles = np.asarray(frequencies, np.float64)
    shrunk = np.sinc(angles * tokens / (2 * np.pi)) / np.sinc(angles / (2 * np.pi))
    return np.asarray(shrunk * np.exp(0.5j * (tokens - 1) * angles))


def rope_table(pairs: str, frequencies: ArrayLike, tokens: int) -> Array:
    """For sequences of up to `tokens`. `frequencies` are in radians a token, one for each pair."""
    starts = np.arange(0, tokens, ROPE_PERIOD)
    turns = np.exp(1j * np.outer(starts, np.asarray(frequencies))) * average_turn(
        frequencies, ROPE_PERIOD
    )
    table = aligned_full((len(turns), 2 * turns.shape[1]), np.float16)
    first, second = pair_channels(pairs, table.shape[1])
    table[:, first], table[:, second] = turns.real - 1, turns.imag
    return table
