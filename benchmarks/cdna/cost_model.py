"""Turns the emulator's stats into costs for a token, and costs into loads."""

from collections.abc import Callable
from dataclasses import dataclass

from cdna import workloads
from cdna.cases import Case
from kvq.tensors import Array
from peers.emulator import Stats

CONTEXTS = (1024, 2048)
STORED_TOKENS = 32
LINE_BYTES = 128
LANES = 64


@dataclass(frozen=True)
class Chip:
    """From AMD's data sheets, and not from the compiler, whose table these figures judge."""

    compute_units: int
    clock_hertz: float
    hbm_bytes_per_second: float
    transcendental_slots: int


CHIPS = {"gfx950": Chip(256, 2.4e9, 8.0e12, 2), "gfx942": Chip(304, 2.1e9, 5.3e12, 4)}


def load(case: Case, clocks_per_token: float) -> float:
    """A CU's clocks for one token and KV head, over those in which HBM delivers it."""
    chip = CHIPS[case.chip]
    bytes_per_clock = chip.hbm_bytes_per_second / chip.compute_units / chip.clock_hertz
    return clocks_per_token * bytes_per_clock / case.config.slot_bytes


@dataclass(frozen=True)
class TokenCost:
    """What one more cached token of one KV head adds."""

    slots: float
    lds_clocks: float
    classes: dict[str, float]
    instructions: dict[str, float]
    # By every wave, so twice the slot if two waves load it.
    cache_bytes_loaded: float


def matrix_share(case: Case, token: TokenCost) -> float:
    """The part of the issue slots that MFMAs take: all that the other classes leave."""
    transcendental = token.classes["transcendental"] * CHIPS[case.chip].transcendental_slots
    return 1 - (token.classes["vector"] + transcendental) / token.slots


def modelled_time(case: Case, token: TokenCost) -> float:
    """Of the slowest of HBM, issue and LDS for a token, in the time that HBM takes for a byte."""
    return case.config.slot_bytes * max(1, load(case, token.slots), load(case, token.lds_clocks))


def count_token(
    case: Case, attend: Callable[[dict[str, Array]], Stats], sequences: int = 1
) -> tuple[TokenCost, Stats]:
    """Also gives the longer run's stats. `attend` must cut both contexts into as many parts."""
    step = workloads.decode_step(case.config, [max(CONTEXTS)] * sequences)
    runs = []
    for context in CONTEXTS:
        workloads.set_lengths(case.config, step, [context] * sequences)
        runs.append(attend(step))
    short, long = runs
    tokens = (CONTEXTS[1] - CONTEXTS[0]) * case.kv_heads * sequences

    def added(before: Stats, after: Stats, key: str) -> float:
        return float(after[key] - before.get(key, 0)) / tokens

    def each_added(key: str) -> dict[str, float]:
        return {name: added(short[key], long[key], name) for name in long[key]}

    slots, lds_clocks = (added(short, long, key) for key in ("issue_slots", "lds_clocks"))
    loaded = sum(
        added(short["buffers"][name], buffer, "bytes_read")
        for name, buffer in long["buffers"].items()
        if "cache" in name
    )
    counts = each_added("classes"), each_added("instructions")
    return TokenCost(slots, lds_clocks, *counts, loaded), long
