"""The tables and the plot of a run."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from h100.cases import FORMATS, SPECULATIVE_SHAPES, SPECULATIVE_TOKENS, STORED_TOKENS, VLLM_FORMAT
from h100.results import BF16, READ, VLLM, Results
from kvq.benchmark import SHAPES
from pages import table

_LARGE_SHAPES = "ABCDG"
_SMALL_SHAPES = "EF"
_LEAST_MEAN_SPEEDUP = {
    "TurboQuant soa": 3.1,
    "TurboQuant aos": 2.4,
    "UltraQuant soa": 2.8,
    "UltraQuant aos": 2.8,
}


@dataclass(frozen=True)
class Target:
    what: str
    ratio: float
    limit: float
    is_upper_limit: bool = False

    @property
    def met(self) -> bool:
        return self.ratio <= self.limit if self.is_upper_limit else self.ratio >= self.limit


def _mean_speedup(results: Results, name: str, over: str = BF16) -> float:
    return geometric_mean(results.speedup(name, shape, over) for shape in _LARGE_SHAPES)


def targets(results: Results) -> Iterator[Target]:
    for name, least in _LEAST_MEAN_SPEEDUP.items():
        what = f"{name}: speed over BF16, geometric mean of A, B, C, D and G"
        yield Target(what, _mean_speedup(results, name), least)
    for name in (name for name, (_, layout) in FORMATS.items() if layout == "soa"):
        slower = min(results.speedup(name, shape) for shape in _SMALL_SHAPES)
        yield Target(f"{name}: speed over BF16, the lower of E and F", slower, 2.0)
    worst = max(ragged / even for ragged, even in results.ragged.values())
    yield Target("Time of a ragged batch over an even one, worst format", worst, 1.15, True)
    for count, least in zip(STORED_TOKENS, (4.0, 5.0), strict=True):
        slowest = max(results.stores[name][count] for name in FORMATS)
        what = f"Store of {count:,} tokens: speed over vLLM's, worst format"
        yield Target(what, results.stores[VLLM][count] / slowest, least)


def _variants(results: Results) -> str:
    rows = [
        [
            f"Time of {SPECULATIVE_TOKENS} query tokens over one's, shape {shape}",
            *(f"{results.speculative[n][shape] / results.decodes[n][shape]:.2f}" for n in FORMATS),
        ]
        for shape in SPECULATIVE_SHAPES
    ]
    speedups = (results.with_sinks[BF16] / results.with_sinks[name] for name in FORMATS)
    rows.append(["Speed over BF16 with sinks", *(f"{speedup:.2f}" for speedup in speedups)])
    return table(["Measured ratio", *FORMATS], rows)


def tables(results: Results) -> dict[str, str]:
    kernels = (*FORMATS, BF16, VLLM, READ)
    times = [[name, *(f"{results.decodes[name][s]:,.0f}" for s in SHAPES)] for name in kernels]
    stores = [
        [name, *(f"{time:.1f}" for time in by_count.values())]
        for name, by_count in results.stores.items()
    ]
    verdicts = [
        [
            target.what,
            f"{'≤' if target.is_upper_limit else '≥'} {target.limit}",
            f"{target.ratio:.2f}" + ("" if target.met else " (missed)"),
        ]
        for target in targets(results)
    ]
    over_vllm = _mean_speedup(results, VLLM_FORMAT, VLLM)
    verdicts.append([f"{VLLM_FORMAT}: speed over vLLM's, the same mean", "", f"{over_vllm:.1f}"])
    return {
        "machine": f"Measured in one run on: {results.machine}.",
        "targets": table(["Ratio", "Target", "Measured"], verdicts),
        "decode": table(["Measured µs", *SHAPES], times),
        "variants": _variants(results),
        "store": table(["Measured µs", *(f"{count:,} tokens" for count in STORED_TOKENS)], stores),
    }


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    colours = ("#0072b2", "#56b4e9", "#d55e00", "#e69f00", "#999999")
    names = (*FORMATS, VLLM)
    width = 0.85 / len(names)
    for index, (name, colour) in enumerate(zip(names, colours, strict=True)):
        positions = [at + (index - (len(names) - 1) / 2) * width for at in range(len(SHAPES))]
        speedups = [results.speedup(name, shape) for shape in SHAPES]
        bars = axes.bar(positions, speedups, width, label=name, color=colour)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    limits = [results.speedup(READ, shape) for shape in SHAPES]
    axes.plot(limits, "k_", markersize=70)
    axes.plot([], "k-", linewidth=1, label=READ)
    axes.axhline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set_xticks(range(len(SHAPES)), [f"Shape {shape}" for shape in SHAPES])
    axes.set(ylabel="Measured speed over BF16", title=results.machine)
    figure.legend(loc="outside lower center", ncols=len(names) + 1, frameon=False, fontsize=8)
    figure.savefig(path, dpi=100, metadata={"Software": None})
