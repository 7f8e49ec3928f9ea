"""The techniques that are turned off one at a time, and the ablation that AMD published."""

from dataclasses import dataclass

from cdna.cases import TURBOQUANT, ULTRAQUANT, Case

_TURBOQUANT = Case("gfx950", TURBOQUANT, "soa")
_ULTRAQUANT = Case("gfx950", ULTRAQUANT, "aos").with_heads_of("F")

# Each case's default comes first.
VARIANTS = [
    (case, options)
    for case, changes in {
        _TURBOQUANT: ("group-queries", "pair-lut", "wide-mfma", "prefetch"),
        Case("gfx942", TURBOQUANT, "soa"): ("group-queries", "pair-lut", "prefetch"),
        _ULTRAQUANT: ("group-queries", "scaled-mfma", "wide-mfma", "prefetch"),
    }.items()
    for options in ("", *(f"{change}=false" for change in changes))
]

PRECISION_CASE = Case("gfx950", ULTRAQUANT, "aos")
PRECISION_OPTIONS = (
    *("query-terms=1", "query-terms=2", "query-terms=3", "scaled-mfma=false"),
    *("product-bits=8", "product-bits=8 query-terms=1"),
)
LARGEST_LOGITS = (10, 40)


@dataclass(frozen=True)
class PublishedStep:
    technique: str
    cumulative_speedup: float
    nearest_option: str = ""


PUBLISHED = [
    PublishedStep("GQA grouping", 3.30, "group-queries"),
    PublishedStep("SoA, pair LUT and bf16 dot", 3.63, "pair-lut"),
    PublishedStep("Native MFMA", 3.73),
    PublishedStep("Four waves, and V in LDS", 4.09),
    PublishedStep("bf16 query, and matrix PV", 8.53),
    PublishedStep("Wide MFMA, softmax in registers and transposed V", 12.68, "wide-mfma"),
]
PUBLISHED_CASE = _TURBOQUANT
