"""The kernels and the batches that are counted."""

from dataclasses import dataclass, replace

from kvq.benchmark import BLOCK_SIZE, SHAPES
from kvq.config import Config
from low_bits import KEY_AND_VALUE_BITS, with_bits

TURBOQUANT = "turboquant_4bit_nc"
ULTRAQUANT = "ultraquant_4bit"
PRESET_NAMES = {
    TURBOQUANT: "TurboQuant",
    ULTRAQUANT: "UltraQuant",
    "fp8": "FP8",
    "kvq_4bit": "kvq_4bit",
}
SPECULATIVE_TOKENS = 3
# Whole tiles of query tokens, whatever size the compiler gives them.
PREFILL_TOKENS = 128


@dataclass(frozen=True)
class Case:
    chip: str
    preset: str
    layout: str
    head_dim: int = 128
    group: int = 8
    kv_heads: int = 2
    query_tokens: int = 1
    # TurboQuant's key and value bits, in place of the preset's.
    bits: tuple[int, int] | None = None
    # The channels of a latent.
    latent: int | None = None

    @property
    def config(self) -> Config:
        heads = (self.group * self.kv_heads, self.kv_heads)
        config = Config(self.preset, self.layout, self.head_dim, *heads, BLOCK_SIZE)
        if self.latent:
            config = replace(config, value_dim=self.latent, latent=True)
        if self.bits:
            config = with_bits(config, *self.bits)
        return replace(config, max_query_len=self.query_tokens if self.query_tokens > 1 else None)

    @property
    def plain(self) -> "Case":
        """The usual decode of one token, with the same heads."""
        preset = TURBOQUANT if self.preset == "kvq_4bit" else self.preset
        return replace(self, preset=preset, query_tokens=1, bits=None)

    def with_heads_of(self, shape_name: str) -> "Case":
        shape = SHAPES[shape_name]
        group = shape.q_heads // shape.kv_heads
        return replace(self, head_dim=shape.head_dim, group=group, kv_heads=shape.kv_heads)

    def __str__(self) -> str:
        name = f"{self.chip}-{self.preset}-{self.layout}-d{self.head_dim}-g{self.group}"
        name += f"-k{self.bits[0]}v{self.bits[1]}" if self.bits else ""
        return name + (f"-m{self.query_tokens}" if self.query_tokens > 1 else "")


@dataclass(frozen=True)
class Batch:
    shape: str
    lengths: tuple[int, ...]


FORMATS = [
    Case(chip, preset, layout)
    for chip in ("gfx950", "gfx942")
    for preset in (TURBOQUANT, ULTRAQUANT)
    for layout in ("soa", "aos")
]
DECODES = [
    variant
    for case in FORMATS
    for variant in (replace(case, group=6), case, case.with_heads_of("F"))
]
STORES = [case for case in DECODES if case.group == 8]

# With the heads of shapes B and G.
SPECULATIVE = [
    replace(case, query_tokens=SPECULATIVE_TOKENS)
    for case in DECODES
    if case.group == 6 or case.head_dim == 256
]
LOW_BITS = [
    replace(case, group=6, bits=bits)
    for case in FORMATS
    if case.preset == TURBOQUANT
    for bits in KEY_AND_VALUE_BITS
]
PREFILLS = [replace(case, group=6, kv_heads=1, query_tokens=PREFILL_TOKENS) for case in FORMATS]
BF16_PREFILLS = {case.chip: replace(case, preset="bf16", layout="aos") for case in PREFILLS}
FP8 = Case("gfx950", "fp8", "aos").with_heads_of("G")
AGAINST_FP8 = [replace(FP8, preset=ULTRAQUANT, layout=layout) for layout in ("soa", "aos")]
CALIBRATED = [
    replace(case, preset="kvq_4bit")
    for case in DECODES
    if (case.preset, case.layout) == (TURBOQUANT, "soa")
]
LATENTS = [Case("gfx950", TURBOQUANT, layout, 576, 16, 1, latent=512) for layout in ("soa", "aos")]
VARIANTS = [*LATENTS, *SPECULATIVE, *LOW_BITS, *CALIBRATED, *PREFILLS, FP8]

BATCHES = {name: Batch(name, (SHAPES[name].context,) * SHAPES[name].batch) for name in "AEF"}
BATCHES["skewed"] = Batch("G", (1 << 10,) * 31 + (128 << 10,) + (1 << 10,) * 32)
