"""What is timed. A case's name is `workload: kernel`."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvq.benchmark import SHAPES, Shape
from kvq.config import Config
from kvq.formats import LAYOUTS
from low_bits import KEY_AND_VALUE_BITS, with_bits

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
BF16, FLASH, VLLM, READ = (
    "BF16, PyTorch",
    "BF16 flash, PyTorch",
    "TurboQuant aos, vLLM",
    "Plain read",
)
# kvq's unquantized and FP8 caches, by preset.
PLAIN_CACHES = {"bf16": "BF16, kvq", "fp8": "FP8, kvq"}

# The ragged batch, the prefill and the stores have this shape's heads.
BASE_SHAPE = SHAPES["A"]
RAGGED_LENGTHS = tuple(random.Random(0).sample(range(1 << 10, 65 << 10, 1 << 10), 64))
STORED_TOKENS = (64, 8192)
SPECULATIVE_SHAPES = "BG"
SPECULATIVE_TOKENS = 3
SINKS_SHAPE = replace(SHAPES["C"], head_dim=64)
PREFILL_TOKENS = 2048
PREFILL_SHAPE = replace(BASE_SHAPE, batch=1, context=(25 << 10) + PREFILL_TOKENS)


@dataclass(frozen=True)
class Attention:
    """Every sequence has as many query tokens as the configuration allows."""

    config: Config
    lengths: tuple[int, ...]
    by_vllm: bool = False


@dataclass(frozen=True)
class Store:
    config: Config
    tokens: int
    by_vllm: bool = False


@dataclass(frozen=True)
class TorchDecode:
    shape: Shape


@dataclass(frozen=True)
class TorchPrefill:
    shape: Shape
    tokens: int


@dataclass(frozen=True)
class Read:
    data_bytes: int


Case = Attention | Store | TorchDecode | TorchPrefill | Read


def named(workload: str, kernel: str) -> str:
    return f"{workload}: {kernel}"


def low_bit_kernel(bits: tuple[int, int], layout: str) -> str:
    return f"TurboQuant {bits[0]}/{bits[1]} {layout}"


def _even(shape: Shape, config: Config, by_vllm: bool = False) -> Attention:
    return Attention(config, (shape.context,) * shape.batch, by_vllm)


def _read_of(shape: Shape, config: Config) -> Read:
    return Read(shape.batch * shape.context * shape.kv_heads * config.slot_bytes)


def _decodes() -> Iterator[tuple[str, str, Case]]:
    for label, shape in SHAPES.items():
        for name, cache_format in FORMATS.items():
            yield label, name, _even(shape, shape.config(*cache_format))
        served = shape.config(*FORMATS[VLLM_FORMAT])
        yield label, BF16, TorchDecode(shape)
        yield label, VLLM, _even(shape, served, by_vllm=True)
        yield label, READ, _read_of(shape, served)


def _other_formats() -> Iterator[tuple[str, str, Case]]:
    shape = SHAPES["B"]
    for layout in LAYOUTS:
        for bits in KEY_AND_VALUE_BITS:
            config = with_bits(shape.config(TURBOQUANT, layout), *bits)
            yield "B", low_bit_kernel(bits, layout), _even(shape, config)
    for preset, name in PLAIN_CACHES.items():
        yield "B", name, _even(shape, shape.config(preset, "aos"))
        yield "B", f"{READ} of {name}", _read_of(shape, shape.config(preset, "aos"))
    yield "G", PLAIN_CACHES["fp8"], _even(SHAPES["G"], SHAPES["G"].config("fp8", "aos"))


def _variants() -> Iterator[tuple[str, str, Case]]:
    yield "sinks", BF16, TorchDecode(SINKS_SHAPE)
    yield "prefill", FLASH, TorchPrefill(PREFILL_SHAPE, PREFILL_TOKENS)
    for name, cache_format in FORMATS.items():
        for label in SPECULATIVE_SHAPES:
            config = replace(SHAPES[label].config(*cache_format), max_query_len=SPECULATIVE_TOKENS)
            yield f"speculative {label}", name, _even(SHAPES[label], config)
        config = replace(SINKS_SHAPE.config(*cache_format), sinks=True)
        yield "sinks", name, _even(SINKS_SHAPE, config)
        config = replace(PREFILL_SHAPE.config(*cache_format), max_query_len=PREFILL_TOKENS)
        yield "prefill", name, _even(PREFILL_SHAPE, config)
        yield "raw prefill", name, _even(PREFILL_SHAPE, replace(config, raw_chunk=True))


def _ragged_and_stores() -> Iterator[tuple[str, str, Case]]:
    even = (sum(RAGGED_LENGTHS) // len(RAGGED_LENGTHS),) * len(RAGGED_LENGTHS)
    for name, cache_format in FORMATS.items():
        config = BASE_SHAPE.config(*cache_format)
        yield "ragged", name, Attention(config, RAGGED_LENGTHS)
        yield "even", name, Attention(config, even)
        for tokens in STORED_TOKENS:
            yield f"store {tokens}", name, Store(config, tokens)
            if name == VLLM_FORMAT:
                yield f"store {tokens}", VLLM, Store(config, tokens, by_vllm=True)


CASES = {
    named(workload, kernel): case
    for group in (_decodes, _other_formats, _variants, _ragged_and_stores)
    for workload, kernel, case in group()
}
