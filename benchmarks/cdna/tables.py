"""The results as Markdown tables."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import pages
from cdna import ablation, count_peers, targets
from cdna.cases import (
    AGAINST_FP8,
    DECODES,
    FORMATS,
    FP8,
    LOW_BITS,
    PREFILLS,
    PRESET_NAMES,
    SPECULATIVE,
    STORES,
    Case,
)
from cdna.cost_model import CHIPS, TokenCost, load, matrix_share
from cdna.count_kvq import Decode
from cdna.results import Results
from kvq.reference import attention_bound
from peers.vllm_kernels import PEERS

_FORMAT = ("Chip", "Format")
_CASE = (*_FORMAT, "D", "G")
_CLASSES = ("vector", "transcendental", "mfma", "lds", "memory", "scalar")


def _text(cell: object) -> str:
    return f"{cell:.2f}" if isinstance(cell, float) else str(cell)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return pages.table(header, ([_text(cell) for cell in row] for row in rows))


def _format(case: Case) -> list[object]:
    return [case.chip, f"{PRESET_NAMES[case.preset]} `{case.layout}`"]


def _case(case: Case) -> list[object]:
    return [*_format(case), case.head_dim, case.group]


def _judged(verdict: targets.Verdict) -> str:
    text = _text(verdict.value)
    return text if verdict.met else f"**{text}**"


def _targets(results: Results) -> str:
    groups = defaultdict(list)
    for verdict in results.verdicts():
        groups[verdict.target].append(verdict)
    rows = []
    for name, verdicts in groups.items():
        first = verdicts[0]
        best, *_, worst = sorted(verdicts, key=lambda v: v.value, reverse=first.at_least)
        limit = f"{'≥' if first.at_least else '≤'} {first.limit:.3g}"
        met = f"{sum(verdict.met for verdict in verdicts)} of {len(verdicts)}"
        rows.append([name, first.source, limit, _judged(best), _judged(worst), met])
    return _table(("Target", "Source", "Limit", "Best", "Worst", "Cases that meet it"), rows)


def _decode(results: Results) -> str:
    rows = []
    for case, decode in results.decodes.items():
        row = [*_case(case), decode.token.slots]
        row += map(_judged, (targets.issue_load(case, decode), targets.lds_load(case, decode)))
        for peer in PEERS:
            if cost := results.peer_decode(peer, case):
                row += [cost.slots, decode.token.slots / cost.slots]
            else:
                row += ["Exceeds LDS" if count_peers.counterpart(peer, case) else "", ""]
        rows.append(row)
    peers = ("Triton's slots", "kvq / Triton", "FlyDSL's slots", "kvq / FlyDSL")
    return _table((*_CASE, "Slots", "Issue load", "LDS load", *peers), rows)


def _instructions(results: Results) -> str:
    rows = []
    for case in STORES:
        costs = {"kvq": results.decodes[case].token}
        for peer, name in zip(PEERS, ("Triton", "FlyDSL"), strict=True):
            if cost := results.peer_decodes.get((peer, case)):
                costs[name] = cost
        rows += [
            [*_format(case), case.head_dim, name, *(cost.classes[unit] for unit in _CLASSES)]
            for name, cost in costs.items()
        ]
    units = ("Vector", "Transcendental", "MFMA", "LDS", "Memory", "Scalar")
    return _table((*_FORMAT, "D", "Kernel", *units), rows)


def _launch_loads(results: Results) -> str:
    rows = []
    for case in FORMATS:
        row = _format(case)
        for name in "AEF":
            launch, shaped = results.launches[case, name], case.with_heads_of(name)
            row += [load(shaped, launch.slots), load(shaped, launch.lds_clocks)]
        rows.append(row)
    columns = (f"{name}: {unit}" for name in "AEF" for unit in ("issue", "LDS"))
    return _table((*_FORMAT, *columns), rows)


def _launch_shares(results: Results) -> str:
    launches = results.launches
    rows = [
        [
            *_format(case),
            *(_judged(targets.fetched(case, launches[case, name])) for name in "AE"),
            CHIPS[case.chip].compute_units,
            *(launches[case, name].busy_workgroups for name in "EF"),
            _judged(targets.balance(case, launches[case, "skewed"])),
        ]
        for case in FORMATS
    ]
    columns = ("A: fetched", "E: fetched", "CUs", "E: busy", "F: busy", "Skewed: largest")
    return _table((*_FORMAT, *columns), rows)


def _store(results: Results) -> str:
    rows = []
    for case, slots in results.stores.items():
        peer_slots = results.peer_store(case)
        ratio = _judged(targets.store_against_vllm(case, slots, peer_slots))
        rows.append([*_format(case), case.head_dim, slots, peer_slots, ratio])
    return _table((*_FORMAT, "D", "Slots", "Triton's slots", "kvq / Triton"), rows)


def _resources(results: Results) -> str:
    rows = []
    for case in DECODES:
        report, decode = results.reports[case], results.decodes[case]
        kernels = [
            "{vgprs} / {sgprs} / {lds_bytes} / {waves_per_cu}".format(**resources)
            for resources in report.resources.values()
        ]
        peak = _judged(targets.in_flight(case, decode, report))
        mean = decode.mean_bytes_in_flight * report.resident_waves / 1024
        rows.append([*_case(case), *kernels, targets.spills(case, report).value, peak, mean])
    columns = ("Decode", "Merge", "Store", "Spills", "Peak KiB", "Mean KiB")
    return _table((*_CASE, *columns), rows)


def _ablation(results: Results) -> str:
    rows = [
        [
            *_format(case),
            case.head_dim,
            f"`{options}`" if options else "Default",
            decode.token.slots,
            decode.token.slots / results.variants[case, ""].token.slots,
            load(case, decode.token.slots),
            load(case, decode.token.lds_clocks),
            decode.mean_bytes_in_flight,
        ]
        for (case, options), decode in results.variants.items()
    ]
    columns = ("Slots", "Over default", "Issue load", "LDS load", "A wave's mean bytes in flight")
    return _table((*_FORMAT, "D", "Option", *columns), rows)


def _published(results: Results) -> str:
    def slots(options: str) -> float:
        return results.variants[ablation.PUBLISHED_CASE, options].token.slots

    rows = []
    before = 1.0
    for step in ablation.PUBLISHED:
        row = [step.technique, step.cumulative_speedup, step.cumulative_speedup / before, "", ""]
        if option := step.nearest_option:
            row[-2:] = f"`{option}`", slots(f"{option}=false") / slots("")
        rows.append(row)
        before = step.cumulative_speedup
    published = ("AMD's step", "Published: cumulative", "Published: this step")
    return _table((*published, "kvq's nearest option", "Modelled: slots off / on"), rows)


def _precision(results: Results) -> str:
    rows = []
    for (case, options), decode in results.precisions.items():
        row = [f"`{options}`", decode.token.slots, load(case, decode.token.slots)]
        for logit in ablation.LARGEST_LOGITS:
            error = results.errors[case, options, logit]
            row.append(f"{error:.1e}" if error <= attention_bound(logit) else f"**{error:.1e}**")
        rows.append(row)
    errors = (f"Error at ±{logit}" for logit in ablation.LARGEST_LOGITS)
    return _table(("Option", "Slots", "Issue load", *errors), rows)


def _speculative(counts: Mapping[Case, Decode]) -> str:
    judges = (targets.speculative_slots, targets.speculative_reads)
    rows = [
        [
            *_case(case),
            counts[case].token.slots,
            *(_judged(judge(case, counts[case], counts[case.plain])) for judge in judges),
        ]
        for case in SPECULATIVE
    ]
    return _table((*_CASE, "Slots", "Over one token's (≤ 2.2)", "Bytes over one's (≤ 1)"), rows)


def _low_bits(counts: Mapping[Case, Decode]) -> str:
    rows = [
        [
            *_format(case),
            " / ".join(map(str, case.bits or ())),
            counts[case].token.slots,
            load(case, counts[case].token.slots),
            _judged(targets.low_bit_slots(case, counts[case], counts[case.plain])),
        ]
        for case in LOW_BITS
    ]
    columns = ("Key / value bits", "Slots", "Issue load", "Slots over 4 bits' (≤ 1.25)")
    return _table((*_FORMAT, *columns), rows)


def _prefill(counts: Mapping[Case, Decode], peers: Mapping[Case, TokenCost]) -> str:
    rows: list[list[object]] = []
    for plain, peer in peers.items():
        share = matrix_share(plain, peer)
        rows.append([plain.chip, "BF16, vLLM's Triton", peer.slots, peer.lds_clocks, share, ""])
        rows += [
            [
                *_format(case),
                counts[case].token.slots,
                counts[case].token.lds_clocks,
                _judged(targets.prefill_on_matrix_cores(case, counts[case])),
                counts[case].token.slots / peer.slots,
            ]
            for case in PREFILLS
            if case.chip == plain.chip
        ]
    columns = ("Slots", "LDS clocks", "MFMA's share of the slots (≥ 0.6)", "Slots over Triton's")
    return _table((*_FORMAT, *columns), rows)


def _fp8(counts: Mapping[Case, Decode]) -> str:
    rows = []
    for case in (FP8, *AGAINST_FP8):
        token = counts[case].token
        speedup = (
            "" if case == FP8 else _judged(targets.against_fp8(case, counts[case], counts[FP8]))
        )
        loads = (load(case, clocks) for clocks in (token.slots, token.lds_clocks))
        rows.append([*_format(case), case.config.slot_bytes, *loads, speedup])
    columns = ("Slot bytes", "Issue load", "LDS load", "Speed over FP8's (≥ 1.8)")
    return _table((*_FORMAT, *columns), rows)


def render_variants(
    counts: Mapping[Case, Decode], peer_prefills: Mapping[Case, TokenCost]
) -> dict[str, str]:
    return {
        "speculative": _speculative(counts),
        "low-bits": _low_bits(counts),
        "prefill": _prefill(counts, peer_prefills),
        "fp8": _fp8(counts),
    }


def render(results: Results) -> dict[str, str]:
    """By name, which is also the page's marker."""
    return {
        "targets": _targets(results),
        "decode": _decode(results),
        "instructions": _instructions(results),
        "launch-loads": _launch_loads(results),
        "launch-shares": _launch_shares(results),
        "store": _store(results),
        "resources": _resources(results),
        "ablation": _ablation(results),
        "published": _published(results),
        "precision": _precision(results),
        **render_variants(results.decodes | results.others, results.peer_prefills),
    }
