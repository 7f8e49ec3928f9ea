"""Draws the issue load of kvq and of its peers."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from cdna.cases import PRESET_NAMES, STORES
from cdna.cost_model import CHIPS, load
from cdna.results import Results

_COLOURS = {"kvq": "#0072b2", "AMD's FlyDSL": "#e69f00", "vLLM's Triton": "#999999"}
_BAR = 0.28


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    panels = figure.subplots(1, len(CHIPS), sharex=True, sharey=True)
    legend = {}
    for axes, chip in zip(panels, CHIPS, strict=True):
        cases = [case for case in STORES if case.chip == chip]
        for row, case in enumerate(cases):
            peers = (results.peer_decode("flydsl", case), results.peer_decode("triton", case))
            costs = zip(_COLOURS, (results.decodes[case].token, *peers), strict=True)
            loads = {name: load(case, cost.slots) for name, cost in costs if cost}
            for index, (name, value) in enumerate(loads.items()):
                position = row + (index - (len(loads) - 1) / 2) * _BAR
                legend[name] = axes.barh(position, value, _BAR, color=_COLOURS[name])
                axes.bar_label(legend[name], fmt="%.2f", padding=2, fontsize=7)
        labels = [f"{PRESET_NAMES[c.preset]} {c.layout}, D {c.head_dim}" for c in cases]
        axes.set_yticks(range(len(cases)), labels)
        axes.set(title=chip, xscale="log", xlim=(0.2, 120), ylim=(len(cases) - 0.5, -0.5))
        axes.set_xticks([0.3, 1, 3, 10, 30], ["0.3", "1", "3", "10", "30"])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.axvline(1, color="black", linewidth=0.6, linestyle=":", zorder=0)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel(
        "Issue load at G 8 (log scale), modelled from emulator counts and not measured."
        " Under 1, HBM can be the limit.",
        fontsize=10,
    )
    figure.savefig(path, dpi=100, metadata={"Software": None})
