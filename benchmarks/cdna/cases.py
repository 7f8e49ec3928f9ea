"""The kernels and the batches that are counted."""

from dataclasses import dataclass, replace

from kvq.benchmark import BLOCK_SIZE, SHAPES
from kvq.config import Config

TURBOQUANT = "turboquant_4bit_nc"
ULTRAQUANT = "ultraquant_4bit"
PRESET_NAMES = {TURBOQUANT: "TurboQuant", ULTRAQUANT: "UltraQuant"}


@dataclass(frozen=True)
class Case:
    chip: str
    preset: str
    layout: str
    head_dim: int = 128
    group: int = 8
    kv_heads: int = 2

    @property
    def config(self) -> Config:
        heads = (self.group * self.kv_heads, self.kv_heads)
        return Config(self.preset, self.layout, self.head_dim, *heads, BLOCK_SIZE)

    def with_heads_of(self, shape_name: str) -> "Case":
        shape = SHAPES[shape_name]
        group = shape.q_heads // shape.kv_heads
        return replace(self, head_dim=shape.head_dim, group=group, kv_heads=shape.kv_heads)

    def __str__(self) -> str:
        return f"{self.chip}-{self.preset}-{self.layout}-d{self.head_dim}-g{self.group}"


@dataclass(frozen=True)
class Batch:
    shape: str
    lengths: tuple[int, ...]


FORMATS = [
    Case(chip, preset, layout)
    for chip in ("gfx950", "gfx942")
    for preset in PRESET_NAMES
    for layout in ("soa", "aos")
]
DECODES = [
    variant
    for case in FORMATS
    for variant in (replace(case, group=6), case, case.with_heads_of("F"))
]
STORES = [case for case in DECODES if case.group == 8]

BATCHES = {name: Batch(name, (SHAPES[name].context,) * SHAPES[name].batch) for name in "AEF"}
BATCHES["skewed"] = Batch("G", (1 << 10,) * 31 + (128 << 10,) + (1 << 10,) * 32)
