"""The ratios of times that the kernels are tuned to."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import geometric_mean

from h100 import cases
from h100.cases import BF16, FLASH, FORMATS, PLAIN_CACHES, READ, VLLM, VLLM_FORMAT, named
from kvq.formats import LAYOUTS
from low_bits import KEY_AND_VALUE_BITS

# Microseconds, by the name of the case.
Times = Mapping[str, float]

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
    # The kernel that it judges, where others have the same target.
    kernel: str
    # Cases, as numerator and denominator.
    pairs: list[tuple[str, str]]
    # None for a ratio that is only reported.
    limit: float | None
    is_upper_limit: bool = False
    combine: Callable[[Iterable[float]], float] = geometric_mean

    @property
    def cases(self) -> set[str]:
        return {name for pair in self.pairs for name in pair}

    def ratio(self, times: Times) -> float:
        return self.combine(times[above] / times[below] for above, below in self.pairs)

    def is_met(self, times: Times) -> bool:
        if self.limit is None:
            return True
        ratio = self.ratio(times)
        return ratio <= self.limit if self.is_upper_limit else ratio >= self.limit


def _speedups(workloads: Iterable[str], kernel: str, over: str) -> list[tuple[str, str]]:
    return [(named(workload, over), named(workload, kernel)) for workload in workloads]


def _decode_and_store() -> Iterator[Target]:
    for name, least in _LEAST_MEAN_SPEEDUP.items():
        what = "Speed over BF16, geometric mean of A, B, C, D and G"
        yield Target(what, name, _speedups(_LARGE_SHAPES, name, BF16), least)
    for name in (name for name, (_, layout) in FORMATS.items() if layout == "soa"):
        pairs = _speedups(_SMALL_SHAPES, name, BF16)
        yield Target("Speed over BF16, the lower of E and F", name, pairs, 2.0, combine=min)
    pairs = _speedups(_LARGE_SHAPES, VLLM_FORMAT, VLLM)
    yield Target("Speed over vLLM's, geometric mean of A, B, C, D and G", VLLM_FORMAT, pairs, None)
    pairs = [(named("ragged", name), named("even", name)) for name in FORMATS]
    yield Target("Time of a ragged batch over an even one", "Worst", pairs, 1.15, True, max)
    for count, least in zip(cases.STORED_TOKENS, (4.0, 5.0), strict=True):
        pairs = [pair for name in FORMATS for pair in _speedups([f"store {count}"], name, VLLM)]
        what = f"Store of {count:,} tokens: speed over vLLM's"
        yield Target(what, "Worst", pairs, least, combine=min)


def _variants() -> Iterator[Target]:
    for name in FORMATS:
        for label in cases.SPECULATIVE_SHAPES:
            what = f"Time of {cases.SPECULATIVE_TOKENS} query tokens over one's, shape {label}"
            pair = named(f"speculative {label}", name), named(label, name)
            yield Target(what, name, [pair], 1.5, True)
        yield Target("Speed over BF16 with sinks", name, _speedups(["sinks"], name, BF16), 2.7)
        for workload, source in (
            ("prefill", "from the cache"),
            ("raw prefill", "with a raw chunk"),
        ):
            pair = named("prefill", FLASH), named(workload, name)
            yield Target(f"Prefill {source}: speed over BF16 flash", name, [pair], 0.7)


def _other_formats() -> Iterator[Target]:
    for layout in LAYOUTS:
        for bits in KEY_AND_VALUE_BITS:
            name = cases.low_bit_kernel(bits, layout)
            pair = named("B", name), named("B", f"TurboQuant {layout}")
            yield Target("Time over 4-bit TurboQuant's, shape B", name, [pair], 1.0, True)
    for name in (f"UltraQuant {layout}" for layout in LAYOUTS):
        pairs = _speedups("G", name, PLAIN_CACHES["fp8"])
        yield Target("Speed over kvq's FP8 cache, shape G", name, pairs, 1.5)
    for name in PLAIN_CACHES.values():
        pairs = _speedups("B", name, f"{READ} of {name}")
        yield Target("Speed over a plain read of its bytes, shape B", name, pairs, 0.85)


# By the page's table.
GROUPS = {
    "targets": list(_decode_and_store()),
    "variants": list(_variants()),
    "formats": list(_other_formats()),
}
TARGETS = [target for group in GROUPS.values() for target in group]
