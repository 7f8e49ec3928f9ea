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


# Each case's score in each window, by the case's name.
Scores = dict[str, list[Score]]


def mean_and_error(samples: Sequence[float]) -> tuple[float, float]:
    """The mean and its standard error."""
    return float(np.mean(samples)), float(np.std(samples, ddof=1) / np.sqrt(len(samples)))


def paired_difference(scores: Scores, name: str, baseline: str, metric: str) -> tuple[float, float]:
    """Pairing by window removes the noise that comes from the text's difficulty."""
    pairs = zip(scores[name], scores[baseline], strict=True)
    return mean_and_error([getattr(own, metric) - getattr(other, metric) for own, other in pairs])
