"""The tables and the plot of a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from pages import table
from serving.caches import CACHES

# Each cache's figures, by name.
Results = Mapping[str, Mapping[str, Any]]

_ROWS = {
    "tokens": ("Tokens that fit", ",.0f"),
    "first_token": ("First token, 25K prompt, ms", ",.0f"),
    "cached_first_token": ("First token, 2K over a cached 25K, ms", ".1f"),
    "short_first_token": ("First token, 48 over a cached 25K, ms", ".1f"),
    "small_decode": ("Decode step, 1 × 1K, ms", ".2f"),
    "large_decode": ("Decode step, 24 × 12K, ms", ".2f"),
    "hits": ("Replay: prefix cache hits, %", ".1f"),
    "replay_first_token": ("Replay: first token after round 1, s", ".2f"),
    "replay": ("Replay: whole time, s", ".1f"),
}


class Target(NamedTuple):
    """kvq's figure, over that of the cache `over` if there is one."""

    title: str
    figure: str
    limit: float
    over: str | None = None
    is_speed: bool = False

    def measured(self, results: Results) -> float | None:
        ours = results.get("kvq", {}).get(self.figure)
        theirs = results.get(self.over, {}).get(self.figure) if self.over else 1
        if ours is None or theirs is None:
            return None
        return float(round(theirs / ours if self.is_speed else ours / theirs, 2))

    def is_missed(self, results: Results) -> bool:
        if (measured := self.measured(results)) is None:
            return False
        return measured < self.limit if self.is_speed else measured > self.limit


TARGETS = [
    Target("First token, 25K prompt, over BF16's", "first_token", 1.03, "bf16"),
    Target("First token, 2K over a cached 25K, over BF16's", "cached_first_token", 1.10, "bf16"),
    Target("Decode step, 24 × 12K, over FP8's", "large_decode", 0.79, "fp8"),
    Target("Decode step, 1 × 1K, over BF16's", "small_decode", 1.00, "bf16"),
    Target("The replay's throughput over FP8's", "replay", 1.8, "fp8", is_speed=True),
    Target("Workspace for 8,192 tokens of 24 heads, MiB", "workspace", 200),
    Target("Host time of a store through `Entry`, µs", "entry_store", 10),
    Target("Host time of attention through `Entry`, µs", "entry_attention", 10),
    Target("Host time of `torch.ops.kvq.store_`, µs", "op_store", 30),
    Target("Host time of `torch.ops.kvq.paged_attention`, µs", "op_attention", 30),
]


def _machines(results: Results) -> str:
    return "; ".join(sorted({each["machine"] for each in results.values() if "machine" in each}))


def _measured_rows(results: Results) -> list[str]:
    return [name for name in _ROWS if any(name in each for each in results.values())]


def tables(results: Results) -> dict[str, str]:
    """By the name of the page's marker."""
    figures = []
    for name in _measured_rows(results):
        title, digits = _ROWS[name]
        cells = (format(each[name], digits) if name in each else "" for each in results.values())
        figures.append([title, *cells])
    verdicts = [
        [
            target.title,
            f"{'≥' if target.is_speed else '≤'} {target.limit:g}",
            f"{measured:.2f}" + " (missed)" * target.is_missed(results),
        ]
        for target in TARGETS
        if (measured := target.measured(results)) is not None
    ]
    return {
        "machine": f"Measured on: {_machines(results)}.",
        "figures": table(["Measured", *(CACHES[name].title for name in results)], figures),
        "targets": table(["kvq", "Target", "Measured"], verdicts),
    }


def draw(results: Results, path: Path) -> None:
    colours = dict(zip(CACHES, ("#999999", "#56b4e9", "#e69f00", "#0072b2"), strict=True))
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    for index, name in enumerate(_measured_rows(results), 1):
        title, digits = _ROWS[name]
        caches = [cache for cache in results if name in results[cache]]
        axes = figure.add_subplot(3, 3, index)
        values = [results[cache][name] for cache in caches]
        bars = axes.bar(caches, values, color=[colours[cache] for cache in caches])
        axes.bar_label(bars, [format(value, digits) for value in values], fontsize=7)
        axes.set_title(title, fontsize=9)
        axes.set(yticks=[], ymargin=0.15)
    figure.suptitle(_machines(results), fontsize=10)
    figure.savefig(path, dpi=100, metadata={"Software": None})
