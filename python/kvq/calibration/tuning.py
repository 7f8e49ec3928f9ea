"""From a layer's statistics to the parameters of a format."""

from dataclasses import dataclass, replace

import numpy as np

from kvq.calibration.layer import LayerStatistics, Rope, SideStatistics
from kvq.formats import ROPE_PERIOD, Codebook, Format, NoRotation
from kvq.reference.encodings.centroids import default_centroids
from kvq.reference.rotations import hadamard_matrix
from kvq.rope import average_turn, pair_channels
from kvq.tensors import Array, aligned_full

# Added to each channel's variance and weight, as a share of its head's mean. A channel that the
# calibration text left idle would otherwise get an extreme scale.
_FLOOR = 0.01
# GPU kernels take the turning channels in multiples of this.
_ROPE_CHANNELS = 16


@dataclass(frozen=True)
class TunedLayer:
    format: Format
    parameters: dict[str, Array]
    # For `kvq.rope_table`. Empty unless the format has `rope`.
    frequencies: tuple[float, ...]
    # The largest root mean square, among the heads, of the keys' mean that is not removed.
    bias_left: float


def tune(wanted: Format, layer: LayerStatistics, context: int) -> TunedLayer:
    """Fits the format to the layer's RoPE, and leaves out a mean that is not known.

    A mean that does not turn is its average over the first `context` positions.
    """
    (heads, key_dim), value_dim = layer.key.variance.shape, layer.value.variance.shape[1]
    cache_format = _fitted(wanted, layer)
    key, bias_left = _as_cached(layer.key, layer.rope, cache_format, context)
    shapes = cache_format.parameter_shapes(heads, wanted.head_dim(key_dim, value_dim), value_dim)
    parameters = {}
    for name, shape in shapes.items():
        side, kind = name.split("_")
        found = _find(kind, key if side == "key" else layer.value, cache_format, side)
        parameters[name] = aligned_full(shape, np.float32)
        parameters[name][...] = found
    frequencies = layer.rope.frequencies if layer.rope and cache_format.rope != "none" else ()
    return TunedLayer(cache_format, parameters, frequencies, bias_left)


def _fitted(wanted: Format, layer: LayerStatistics) -> Format:
    rope, head_dim = layer.rope, layer.key.variance.shape[1]
    fields = replace(wanted, rope="none", rope_channels=None)
    fields = replace(
        fields,
        key_mean=wanted.key_mean and layer.key.mean is not None,
        value_mean=wanted.value_mean and layer.value.mean is not None,
    )
    if wanted.rope == "none" or rope is None or not fields.key_mean:
        return fields
    if (channels := 2 * len(rope.frequencies)) % _ROPE_CHANNELS:
        return fields
    return replace(
        fields, rope=rope.pairs, rope_channels=None if channels == head_dim else channels
    )


def _as_cached(
    key: SideStatistics, rope: Rope | None, cache_format: Format, context: int
) -> tuple[SideStatistics, float]:
    """The statistics of the turned keys, less the mean that the format removes."""
    mean = np.zeros(key.variance.shape) if key.mean is None else key.mean.astype(np.float64)
    left = mean**2 * (not cache_format.key_mean)
    variance, weight = key.variance.copy(), key.weight.copy()
    if rope:
        x, y = pair_channels(rope.pairs, 2 * len(rope.frequencies))
        turns = cache_format.rope != "none"
        turn = average_turn(rope.frequencies, ROPE_PERIOD if turns else context)
        if cache_format.key_mean:
            for half in (x, y):
                left[:, half] = mean[:, half] ** 2 * np.maximum(1 - np.abs(turn) ** 2, 0)
        if not turns:
            averaged = (mean[:, x] + 1j * mean[:, y]) * turn
            mean[:, x], mean[:, y] = averaged.real, averaged.imag
        # Over a long context, each channel of a pair takes on the other's.
        for each in (left, variance, weight):
            each[:, x] = each[:, y] = (each[:, x] + each[:, y]) / 2
    cached = replace(key, mean=mean, variance=variance + left, weight=weight)
    return cached, float(np.sqrt(left.mean(-1).max()))


def _floored(squares: Array) -> Array:
    return np.asarray(squares + _FLOOR * squares.mean(-1, keepdims=True) + 1e-30, np.float64)


def channel_scales(side: SideStatistics) -> Array:
    """They minimize the product of a row's variance and its error's weight, and average to 1."""
    exponents = np.log(_floored(side.variance) / _floored(side.weight)) / 4
    return np.asarray(np.exp(exponents - exponents.mean(-1, keepdims=True)))


def _find(kind: str, statistics: SideStatistics, cache_format: Format, side: str) -> Array | float:
    granularity = getattr(cache_format, f"{side}_scale")
    scales = channel_scales(statistics) if granularity == "per_channel" else np.ones((1, 1))
    match kind, getattr(cache_format, side):
        case "mean", _:
            return 0 if statistics.mean is None else statistics.mean
        case "scale", _ if granularity == "per_channel":
            return scales
        case "scale", _:
            # Rows then have a size near 1, which suits every float.
            sizes = np.sqrt(_floored(statistics.variance).mean(-1))
            return np.asarray(sizes if granularity == "per_head" else sizes.max())
        case "centroids", Codebook(bits):
            usual = default_centroids(bits, statistics.variance.shape[1])
            return statistics.centroids.get(bits, usual)
    is_rotated = getattr(cache_format, f"{side}_rotation") != NoRotation()
    return _rotation(statistics, scales, is_rotated)


def _rotation(statistics: SideStatistics, scales: Array, is_rotated: bool) -> Array:
    """Makes the channels independent. A Hadamard matrix then gives them all the same variance."""
    heads, size = statistics.variance.shape
    axes = np.broadcast_to(np.eye(size), (heads, size, size))
    if statistics.covariance is not None:
        axes = np.linalg.eigh(statistics.covariance / scales[:, None] / scales[..., None])[1]
    # Hadamard's blocks may be shorter than a row, so each gets axes of all sizes.
    block = size & -size
    axes = axes[..., np.arange(size).reshape(block, -1).T.flatten()]
    return axes if is_rotated else axes @ hadamard_matrix(size)
