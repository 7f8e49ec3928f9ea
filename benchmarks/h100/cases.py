"""What is timed, and the bundles that it needs."""

from pathlib import Path

from kvq.benchmark import SHAPES, Shape
from kvq.compiler import cached_bundle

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


def bundle_folder(shape: Shape, format_name: str, bundles: Path) -> Path:
    return cached_bundle(shape.config(*FORMATS[format_name]), CHIP, bundles)
