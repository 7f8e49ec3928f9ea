"""Writes a study's scores as Markdown tables and as a heat map."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from kvq.accuracy.cases import GRID_BITS, Comparison, cell
from kvq.accuracy.scores import (
    STOCK,
    Z_95,
    Recalls,
    Scores,
    mean_and_error,
    paired_difference,
    wilson_interval,
)

# The colour scale ends here, or plain BF16 would take most of it.
_LEAST_COLOURED = 1e-3


def _printable(name: str) -> str:
    """Spells out line breaks, control codes and the bytes of a path that is not UTF-8."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def code_span(name: str) -> str:
    """Markdown that shows a user's name as it is, whatever markup it resembles."""
    fence = "`" * (1 + max(map(len, re.findall("`+", name)), default=0))
    padding = " " if "`" in name else ""
    return f"{fence}{padding}{_printable(name)}{padding}{fence}"


def _cell(name: str) -> str:
    """A case's name, which may be the user's own."""
    is_plain = re.fullmatch(r"[A-Za-z0-9]+([ ,._/-]{1,2}(?<! _)(?<!__)[A-Za-z0-9]+)*", name)
    return name if is_plain else code_span(name).replace("|", "\\|")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _divergence(scores: Scores, name: str) -> tuple[float, float]:
    return mean_and_error([score.divergence for score in scores[name]])


def _perplexity_change(scores: Scores, name: str, baseline: str) -> str:
    mean, error = paired_difference(scores, name, baseline, "loss")
    return f"{100 * math.expm1(mean):+.1f} ± {100 * math.exp(mean) * error:.1f}"


def case_table(scores: Scores) -> str:
    def row(name: str) -> list[str]:
        return [
            _cell(name),
            f"{np.exp(np.mean([score.loss for score in scores[name]])):.2f}",
            _perplexity_change(scores, name, STOCK),
            "{:.4f} ± {:.4f}".format(*_divergence(scores, name)),
            "{:.1f} ± {:.1f}".format(*mean_and_error([100 * s.agreement for s in scores[name]])),
        ]

    header = ["Cache", "Perplexity", "Change, %", "KL, nats", "Top-1 agreement, %"]
    return _table(header, map(row, scores))


def recall_table(recalls: Recalls) -> str:
    def row(name: str) -> list[str]:
        facts = recalls[name]
        error, spread = mean_and_error([100 * fact.far_error for fact in facts])
        found = sum(fact.found for fact in facts)
        low, high = wilson_interval(found, len(facts))
        return [
            _cell(name),
            f"{np.mean([fact.bits for fact in facts]):.2f}",
            f"{error:.1f} ({error - Z_95 * spread:.1f} to {error + Z_95 * spread:.1f})",
            f"{100 * found / len(facts):.0f} ({100 * low:.0f} to {100 * high:.0f})",
        ]

    header = ["Cache", "Bits an element", "Error on far tokens, %", "Facts found, %"]
    return _table(header, map(row, recalls))


def comparison_table(scores: Scores, comparisons: Sequence[Comparison]) -> str:
    def row(comparison: Comparison) -> list[str]:
        names = comparison.case.name, comparison.baseline.name
        return [
            comparison.question,
            *names,
            "{:+.4f} ± {:.4f}".format(*paired_difference(scores, *names, "divergence")),
            _perplexity_change(scores, *names),
        ]

    header = ["Question", "Cache", "Against", "Change in KL, nats", "Change in perplexity, %"]
    return _table(header, map(row, comparisons))


def heat_map(scores: Scores, title: str, path: Path) -> None:
    cells = np.array([[_divergence(scores, cell(k, v).name) for v in GRID_BITS] for k in GRID_BITS])
    means = cells[..., 0].clip(_LEAST_COLOURED)
    scale = LogNorm(_LEAST_COLOURED, max(means.max(), 10 * _LEAST_COLOURED))
    figure = Figure(figsize=(6, 4.8), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(means, norm=scale, cmap="Blues")
    for row, column in np.ndindex(means.shape):
        label = "{:.4f}\n± {:.4f}".format(*cells[row, column])
        colour = "white" if scale(means[row, column]) > 0.6 else "black"
        axes.text(column, row, label, ha="center", va="center", color=colour)
    axes.set_xticks(range(len(GRID_BITS)), map(str, GRID_BITS))
    axes.set_yticks(range(len(GRID_BITS)), map(str, GRID_BITS))
    axes.set(xlabel="Value bits", ylabel="Key bits")
    axes.set_title(_printable(title), fontsize="medium", parse_math=False)
    figure.colorbar(image, label="KL divergence from the stock model, nats", extend="min")
    figure.savefig(path)
