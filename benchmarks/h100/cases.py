"""What is timed, and the bundles that it needs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kvq.benchmark import SHAPES, Shape
from kvq.compiler import Config, cached_bundle

CHIP = "sm_90"
TURBOQUANT, ULTRAQUANT = "turboquant_4bit_nc", "ultraquant_4bit"
FORMATS = {
    "TurboQuant soa": (TURBOQUANT, "soa"),
    "TurboQuant aos": (TURBOQUANT, "aos"),
    "UltraQuant soa": (ULTRAQUANT, "soa"),
    "UltraQuant aos": (ULTRAQUANT, "aos"),
}
# The format that vLLM serves on this card.
VLLM_FORMAT = "TurboQuant aos"
# The ragged batch and the stores have this shape's heads.
BASE_SHAPE = SHAPES["A"]
RAGGED_LENGTHS = [1024 * thousands for thousands in range(1, 65)]
STORED_TOKENS = (64, 8192)
SPECULATIVE_SHAPES = "BG"
SPECULATIVE_TOKENS = 3
SINKS_SHAPE = replace(SHAPES["C"], head_dim=64)


def plain(shape: Shape, format_name: str) -> Config:
    return shape.config(*FORMATS[format_name])


def speculative(shape: Shape, format_name: str) -> Config:
    return replace(plain(shape, format_name), max_query_len=SPECULATIVE_TOKENS)


def with_sinks(format_name: str) -> Config:
    return replace(plain(SINKS_SHAPE, format_name), sinks=True)


def all_configs() -> Iterator[Config]:
    for name in FORMATS:
        yield from (plain(shape, name) for shape in SHAPES.values())
        yield from (speculative(SHAPES[label], name) for label in SPECULATIVE_SHAPES)
        yield with_sinks(name)


def bundle_folder(config: Config, bundles: Path) -> Path:
    return cached_bundle(config, CHIP, bundles)
