"""One layer's statistics. Every array has a row for each KV head."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from kvq.tensors import Array


@dataclass(frozen=True)
class Rope:
    """How a layer turns its keys. A frequency is in radians a token, and is one pair's."""

    pairs: str
    frequencies: tuple[float, ...]


@dataclass(frozen=True)
class SideStatistics:
    """Of the keys, before RoPE turns them, or of the values. None is unknown."""

    mean: Array | None
    variance: Array
    # How much each channel's error counts: a query's mean square, or the output projection's.
    weight: Array
    # Of the rows as they are cached, less their mean.
    covariance: Array | None = None
    # Those that fit the presets' rotated rows best, by their bits.
    centroids: dict[int, Array] = field(default_factory=dict)

    def of_heads(self, heads: slice) -> Self:
        arrays = {name: each for name, each in vars(self).items() if name != "centroids"}
        own: dict[str, Any] = {
            n: None if each is None else each[heads] for n, each in arrays.items()
        }
        centroids = {bits: each[heads] for bits, each in self.centroids.items()}
        return replace(self, **own, centroids=centroids)


@dataclass(frozen=True)
class LayerStatistics:
    key: SideStatistics
    value: SideStatistics
    # None if the keys do not turn. If they turn in an unknown way, the key has no mean.
    rope: Rope | None = None
    # A few of the key projection's weights, which tell one model from another.
    weights: Array | None = None

    def of_heads(self, heads: slice) -> Self:
        """For one rank of tensor parallelism."""
        weights = None if self.weights is None else self.weights[heads]
        sides = self.key.of_heads(heads), self.value.of_heads(heads)
        return replace(self, key=sides[0], value=sides[1], weights=weights)
