"""The tables of a run."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from h100 import cases, targets
from h100.cases import BASE, FORMATS, OTHER_KERNELS, PEERS, VLLM, WORKLOADS, K, Workload, named
from h100.targets import Target, Times
from pages import table


def _microseconds(time: float) -> str:
    return f"{time:,.0f}" if time >= 100 else f"{time:.1f}"


def _judged(target: Target, times: Times) -> str:
    return f"{target.ratio(times):.2f}" + ("" if target.is_met(times) else " (missed)")


def _tokens(counts: Sequence[int]) -> str:
    ends = sorted({min(counts), max(counts)})
    return " to ".join(f"{count // K}K" if count % K == 0 else str(count) for count in ends)


def _shape(workload: Workload) -> list[str]:
    return [
        f"{workload.q_heads} / {workload.kv_heads} × {workload.head_dim}",
        f"{len(workload.lengths)} × {_tokens(workload.lengths)}",
        _tokens(workload.queries),
    ]


def _by_workload(judged: Iterable[Target], times: Times) -> dict[str, list[str]]:
    """The first format's target, then each format's time and ratio."""
    rows = {}
    for label, group in groupby(judged, lambda target: target.workload):
        row = list(group)
        cells = (f"{_microseconds(times[each.case])}<br>{_judged(each, times)}" for each in row)
        rows[label] = [f"≤ {row[0].limit:.2f} of {row[0].peer}", *cells]
    return rows


def _times_of(label: str, kernels: Iterable[str], times: Times) -> list[str]:
    names = (named(label, kernel) for kernel in kernels)
    return [_microseconds(times[name]) if name in times else "" for name in names]


def _verdicts(judged: Iterable[Target], times: Times) -> str:
    rows = [
        [
            each.case,
            _microseconds(times[each.case]),
            each.peer,
            f"≤ {each.limit:.2f}",
            _judged(each, times),
        ]
        for each in judged
    ]
    return table(["Case", "Measured µs", "Over", "Target", "Ratio"], rows)


def _latent_table(times: Times) -> str:
    kernels = (cases.FLASH_MLA, *cases.LATENT_FORMATS)
    rows = [
        [
            each.workload,
            *_times_of(each.workload, kernels, times),
            f"≤ {each.limit:.2f}",
            _judged(each, times),
        ]
        for each in targets.LATENT
    ]
    return table(["Query heads", *kernels, "Target", "TurboQuant's ratio"], rows)


def tables(machine: str, times: Times) -> dict[str, str]:
    """Of a whole run, by the name of the page's marker."""
    measured = f"Measured in one run on: {machine}."
    if "H200" in machine:
        return {"h200": f"{measured}\n\n{_verdicts(targets.ON_H200, times)}"}
    attention = [
        [label, *_shape(WORKLOADS[label]), *_times_of(label, PEERS, times), *cells]
        for label, cells in _by_workload(targets.ATTENTION, times).items()
    ]
    stores = [
        [label.capitalize(), *_times_of(label, [VLLM], times), *cells]
        for label, cells in _by_workload(targets.STORES, times).items()
    ]
    others = [[name, *_times_of(BASE, [name], times)] for name in OTHER_KERNELS]
    calibrated = ("TurboQuant soa", *cases.CALIBRATED)
    ratios = {each.workload: _judged(each, times) for each in targets.CALIBRATED}
    by_workload = [
        [label, *_times_of(label, calibrated, times), ratios.get(label, "")]
        for label in cases.CALIBRATED_WORKLOADS
    ]
    shape = ("Hq / Hk × D", "Batch × context", "Query tokens")
    return {
        "machine": measured,
        "attention": table(["Shape", *shape, *PEERS, "Target", *FORMATS], attention),
        "bytes": _verdicts(targets.BYTES, times),
        "calibrated": table(["Shape", *calibrated, "kvq_4bit's ratio"], by_workload),
        "latent": _latent_table(times),
        "others": table([f"Shape {BASE}", "Measured µs"], others),
        "stores": table(["Tokens", VLLM, "Target", *FORMATS], stores),
    }


def decided_targets(times: Times) -> list[Target]:
    return [target for target in targets.TARGETS if target.cases <= times.keys()]


def summary(times: Times) -> str:
    """Of any part of a run: its times, and the targets that they decide."""
    rows = [[name, _microseconds(time)] for name, time in times.items()]
    return f"{table(['Case', 'Measured µs'], rows)}\n\n{_verdicts(decided_targets(times), times)}"
