"""What a study records for each window, and its statistics over windows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

STOCK = "Stock model"


@dataclass(frozen=True)
class Score:
    """Means over one window's tokens. The first two are in nats."""

    loss: float
    divergence: float
    agreement: float


@dataclass(frozen=True)
class Recall:
    """Of one planted fact."""

    found: bool
    # The relative error of attention over the tokens far back, for the query that asks for it.
    far_error: float
    # The cache's size, for each element of its keys and values.
    bits: float


# Each case's score in each window, or for each fact, by the case's name.
Scores = dict[str, list[Score]]
Recalls = dict[str, list[Recall]]
# A 95% interval reaches this many standard errors to each side.
Z_95 = 1.96


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """The 95% interval of a share. Unlike a standard error, it is right near 0 and 1."""
    middle = successes + Z_95**2 / 2
    reach = Z_95 * (successes * (trials - successes) / trials + Z_95**2 / 4) ** 0.5
    return max(middle - reach, 0) / (trials + Z_95**2), (middle + reach) / (trials + Z_95**2)


def mean_and_error(samples: Sequence[float]) -> tuple[float, float]:
    """The mean and its standard error."""
    return float(np.mean(samples)), float(np.std(samples, ddof=1) / np.sqrt(len(samples)))


def paired_difference(scores: Scores, name: str, baseline: str, metric: str) -> tuple[float, float]:
    """Pairing by window removes the noise that comes from the text's difficulty."""
    pairs = zip(scores[name], scores[baseline], strict=True)
    return mean_and_error([getattr(own, metric) - getattr(other, metric) for own, other in pairs])
