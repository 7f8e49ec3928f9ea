"""The tables and the plot of a run."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from h100.cases import BF16, FORMATS, READ, STORED_TOKENS, VLLM, named
from h100.targets import GROUPS, TARGETS, Target, Times
from kvq.benchmark import SHAPES
from pages import table


def _limit(target: Target) -> str:
    if target.limit is None:
        return ""
    return f"{'≤' if target.is_upper_limit else '≥'} {target.limit}"


def _judged(target: Target, times: Times) -> str:
    return f"{target.ratio(times):.2f}" + ("" if target.is_met(times) else " (missed)")


def _quotient(target: Target, times: Times) -> str:
    return " / ".join(f"{times[name]:,.0f}" for name in target.pairs[0])


def _verdicts(targets: Iterable[Target], times: Times, with_times: bool = False) -> str:
    rows = [
        [target.what, target.kernel, _limit(target), _judged(target, times)]
        + ([_quotient(target, times)] if with_times else [])
        for target in targets
    ]
    return table(["Ratio", "Format", "Target", "Measured", *["From µs"] * with_times], rows)


def _by_format(targets: Sequence[Target], times: Times) -> str:
    rows: dict[str, list[str]] = {}
    for target in targets:
        row = rows.setdefault(target.what, [target.what, _limit(target)])
        row.append(f"{_judged(target, times)}<br>{_quotient(target, times)}")
    return table(["Measured ratio, and its µs", "Target", *FORMATS], rows.values())


def tables(machine: str, times: Times) -> dict[str, str]:
    """Of a whole run, by the name of the page's marker."""
    decodes = [
        [name, *(f"{times[named(shape, name)]:,.0f}" for shape in SHAPES)]
        for name in (*FORMATS, BF16, VLLM, READ)
    ]
    stores = [
        [name, *(f"{times[named(f'store {count}', name)]:.1f}" for count in STORED_TOKENS)]
        for name in (*FORMATS, VLLM)
    ]
    return {
        "machine": f"Measured in one run on: {machine}.",
        "targets": _verdicts(GROUPS["targets"], times),
        "decode": table(["Measured µs", *SHAPES], decodes),
        "variants": _by_format(GROUPS["variants"], times),
        "formats": _verdicts(GROUPS["formats"], times, with_times=True),
        "store": table(["Measured µs", *(f"{count:,} tokens" for count in STORED_TOKENS)], stores),
    }


def decided_targets(times: Times) -> list[Target]:
    return [target for target in TARGETS if target.cases <= times.keys()]


def summary(times: Times) -> str:
    """Of any part of a run: its times, and the targets that they decide."""
    rows = [[name, f"{time:,.1f}"] for name, time in times.items()]
    return f"{table(['Case', 'Measured µs'], rows)}\n\n{_verdicts(decided_targets(times), times)}"


def draw(machine: str, times: Times, path: Path) -> None:
    def speedups(name: str) -> list[float]:
        return [times[named(shape, BF16)] / times[named(shape, name)] for shape in SHAPES]

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    colours = ("#0072b2", "#56b4e9", "#d55e00", "#e69f00", "#999999")
    names = (*FORMATS, VLLM)
    width = 0.85 / len(names)
    for index, (name, colour) in enumerate(zip(names, colours, strict=True)):
        positions = [at + (index - (len(names) - 1) / 2) * width for at in range(len(SHAPES))]
        bars = axes.bar(positions, speedups(name), width, label=name, color=colour)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.plot(speedups(READ), "k_", markersize=70)
    axes.plot([], "k-", linewidth=1, label=READ)
    axes.axhline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set_xticks(range(len(SHAPES)), [f"Shape {shape}" for shape in SHAPES])
    axes.set(ylabel="Measured speed over BF16", title=machine)
    figure.legend(loc="outside lower center", ncols=len(names) + 1, frameon=False, fontsize=8)
    figure.savefig(path, dpi=100, metadata={"Software": None})
