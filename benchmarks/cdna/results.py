"""Runs every count, in parallel."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, TypeVar

from cdna import ablation, baseline, count_kvq, count_peers, targets
from cdna.cases import (
    AGAINST_FP8,
    BATCHES,
    BF16_PREFILLS,
    CALIBRATED,
    DECODES,
    FORMATS,
    FP8,
    LATENTS,
    LOW_BITS,
    PREFILLS,
    SPECULATIVE,
    STORES,
    VARIANTS,
    Case,
)
from cdna.cost_model import TokenCost
from cdna.count_kvq import Decode, Launch, Report
from peers.vllm_kernels import PEERS, Peer

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


def variant_verdicts(counts: Mapping[Case, Decode]) -> list[targets.Verdict]:
    """`counts` holds the variants, and the plain decodes that they are compared with."""
    verdicts = [
        judge(case, counts[case], counts[case.plain])
        for judge, cases in (
            (targets.speculative_slots, SPECULATIVE),
            (targets.speculative_reads, SPECULATIVE),
            (targets.low_bit_slots, LOW_BITS),
            (targets.calibrated_slots, CALIBRATED),
        )
        for case in cases
    ]
    verdicts += [targets.latent_issue_load(case, counts[case]) for case in LATENTS]
    verdicts += [targets.prefill_on_matrix_cores(case, counts[case]) for case in PREFILLS]
    return verdicts + [targets.against_fp8(case, counts[case], counts[FP8]) for case in AGAINST_FP8]


@dataclass(frozen=True)
class Results:
    decodes: dict[Case, Decode]
    reports: dict[Case, Report]
    stores: dict[Case, float]
    launches: dict[tuple[Case, str], Launch]
    variants: dict[tuple[Case, str], Decode]
    precisions: dict[tuple[Case, str], Decode]
    errors: dict[tuple[Case, str, int], float]
    peer_decodes: dict[tuple[Peer, Case], TokenCost | None]
    peer_stores: dict[Case, float]
    peer_prefills: dict[Case, TokenCost]
    # Several query tokens, other formats and prefill.
    others: dict[Case, Decode]

    def peer_decode(self, peer: Peer, case: Case) -> TokenCost | None:
        counterpart = count_peers.counterpart(peer, case)
        return self.peer_decodes[peer, counterpart] if counterpart else None

    def peer_store(self, case: Case) -> float:
        return self.peer_stores[count_peers.counterpart("triton", case) or case]

    def verdicts(self) -> list[targets.Verdict]:
        decodes = self.decodes.items()
        verdicts = [targets.issue_load(*pair) for pair in decodes]
        verdicts += [
            targets.lean_issue_load(case, decode)
            for case, decode in decodes
            if (case.chip, case.layout) == ("gfx950", "soa")
        ]
        verdicts += [targets.lds_load(*pair) for pair in decodes]
        for case, decode in decodes:
            if flydsl := self.peer_decode("flydsl", case):
                verdicts.append(targets.against_flydsl(case, decode, flydsl.slots))
        for case in STORES:
            slots = (self.stores[case], self.peer_store(case))
            verdicts.append(targets.store_against_vllm(case, *slots))
        for case, decode in decodes:
            verdicts.append(targets.in_flight(case, decode, self.reports[case]))
            verdicts.append(targets.spills(case, self.reports[case]))
        for judge, names in (
            (targets.fetched, ("A", "E")),
            (targets.every_cu_works, ("E", "F")),
            (targets.balance, ("skewed",)),
        ):
            verdicts += [
                judge(case.with_heads_of(BATCHES[name].shape), launch)
                for (case, name), launch in self.launches.items()
                if name in names
            ]
        return verdicts + variant_verdicts(self.decodes | self.others)


def _count(pool: Executor, function: Callable[..., Value], keys: Iterable[Key]) -> dict[Key, Value]:
    """Calls `function` on each key, or on its elements if it is a tuple."""
    arguments: dict[Key, Any] = {key: key if isinstance(key, tuple) else (key,) for key in keys}
    futures = {key: pool.submit(function, *values) for key, values in arguments.items()}
    return {key: future.result() for key, future in futures.items()}


def count_baseline(pool: Executor) -> dict[Case, dict[str, float]]:
    decodes = _count(pool, count_kvq.decode, DECODES)
    stores = _count(pool, count_kvq.store, DECODES)
    return {case: baseline.figures(decodes[case], stores[case]) for case in DECODES}


def count_variants(pool: Executor) -> dict[Case, Decode]:
    plain = [*(case.plain for case in SPECULATIVE + LOW_BITS + CALIBRATED), *AGAINST_FP8]
    return _count(pool, count_kvq.decode, plain + VARIANTS)


def count_peer_prefills(pool: Executor) -> dict[Case, TokenCost]:
    return _count(pool, count_peers.bf16_prefill, BF16_PREFILLS.values())


def count_all(pool: Executor) -> Results:
    def exists(peer: Peer, case: Case) -> bool:
        return count_peers.counterpart(peer, case) == case

    precisions = [(ablation.PRECISION_CASE, options) for options in ablation.PRECISION_OPTIONS]
    errors = [(*variant, logit) for variant in precisions for logit in ablation.LARGEST_LOGITS]
    peer_decodes = [(peer, case) for peer in PEERS for case in DECODES if exists(peer, case)]
    return Results(
        _count(pool, count_kvq.decode, DECODES),
        _count(pool, count_kvq.report, DECODES),
        _count(pool, count_kvq.store, STORES),
        _count(pool, count_kvq.launch, [(case, name) for name in BATCHES for case in FORMATS]),
        _count(pool, count_kvq.decode, ablation.VARIANTS),
        # Some of these miss the bound by design, so their errors are reported instead.
        _count(pool, functools.partial(count_kvq.decode, checked=False), precisions),
        _count(pool, count_kvq.error, errors),
        _count(pool, count_peers.decode, peer_decodes),
        _count(pool, count_peers.store, [case for case in STORES if exists("triton", case)]),
        count_peer_prefills(pool),
        _count(pool, count_kvq.decode, VARIANTS),
    )
