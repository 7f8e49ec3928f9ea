"""The ratios of times that the kernels are tuned to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from h100 import cases
from h100.cases import CASES, FA3_BF16, FA3_FP8, FORMATS, VLLM, WORKLOADS, XQA_FP8, named

# Microseconds, by the name of the case.
Times = Mapping[str, float]

BEST_FP8 = "Best FP8"
# What the other formats may take, over the limit of TurboQuant soa.
_ALLOWANCE = 1.15
_LIMITS = {
    **dict.fromkeys(("P1", "P2", "P3", "P4"), (FA3_BF16, 1.10)),
    "M": (BEST_FP8, 0.85),
    **dict.fromkeys(("V1", "V2", "V3"), (BEST_FP8, 0.65)),
    **dict.fromkeys(("L1", "L2", "L3"), (BEST_FP8, 0.55)),
    **dict.fromkeys(("S1", "S2"), (XQA_FP8, 1.0)),
}


@dataclass(frozen=True)
class Target:
    """The most that a kernel's time may be, over its peer's."""

    workload: str
    kernel: str
    peer: str
    limit: float

    @property
    def case(self) -> str:
        return named(self.workload, self.kernel)

    @property
    def peer_cases(self) -> set[str]:
        kernels = (FA3_FP8, XQA_FP8) if self.peer == BEST_FP8 else (self.peer,)
        return {named(self.workload, kernel) for kernel in kernels} & CASES.keys()

    @property
    def cases(self) -> set[str]:
        return {self.case, *self.peer_cases}

    def ratio(self, times: Times) -> float:
        return times[self.case] / min(times[name] for name in self.peer_cases)

    def is_met(self, times: Times) -> bool:
        return self.ratio(times) <= self.limit


def _attention() -> Iterator[Target]:
    for label, workload in WORKLOADS.items():
        peer, limit = _LIMITS.get(label, (BEST_FP8, 1.0))
        first, *others = FORMATS
        yield Target(label, first, peer, limit)
        # No decode may be slower than FP8's.
        allowed = min(limit * _ALLOWANCE, 1.0) if workload.is_decode else limit * _ALLOWANCE
        yield from (Target(label, name, peer, allowed) for name in others)


ATTENTION = list(_attention())
BYTES = [
    Target(label, name, FA3_BF16, 0.9 * allowance)
    for label in cases.BYTE_WORKLOADS
    for name, allowance in zip(cases.BYTE_FORMATS, (1, _ALLOWANCE), strict=True)
]
STORES = [
    Target(f"store {tokens}", name, VLLM, limit)
    for tokens, limit in zip(cases.STORED_TOKENS, (0.25, 0.2), strict=True)
    for name in FORMATS
]
# An H200 has more bandwidth for the same arithmetic, so there `aos` is bound by its instructions.
LAYOUTS = [
    Target(cases.BASE, f"{preset} aos", f"{preset} soa", _ALLOWANCE)
    for preset in ("TurboQuant", "UltraQuant")
]
CALIBRATED = [
    Target(label, "kvq_4bit", "TurboQuant soa", 1.08)
    for label in cases.CALIBRATED_WORKLOADS
    if WORKLOADS[label].is_decode
]
LATENT = [
    Target(label, "TurboQuant", cases.FLASH_MLA, limit)
    for label, limit in zip(cases.LATENT_WORKLOADS, (0.5, 0.5, 0.75, 1.05, 1, 1), strict=True)
]
ON_H200 = [*LAYOUTS, *CALIBRATED]
TARGETS = [*ATTENTION, *BYTES, *STORES, *LATENT, *ON_H200]
