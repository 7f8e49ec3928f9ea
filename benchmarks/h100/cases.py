"""What is timed. A case's name is `workload: kernel`."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from kvq.benchmark import SHAPES
from kvq.config import Config
from low_bits import KEY_AND_VALUE_BITS, with_bits

CHIP = "sm_90"
# vLLM's default, and the only size that FlashMLA takes.
BLOCK_SIZE, LATENT_BLOCK_SIZE = 16, 64
TURBOQUANT, ULTRAQUANT = "turboquant_4bit_nc", "ultraquant_4bit"
FORMATS = {
    "TurboQuant soa": (TURBOQUANT, "soa"),
    "TurboQuant aos": (TURBOQUANT, "aos"),
    "UltraQuant soa": (ULTRAQUANT, "soa"),
    "UltraQuant aos": (ULTRAQUANT, "aos"),
}
# Timed on these workloads alone.
CALIBRATED = "kvq_4bit", "kvq_3bit"
CALIBRATED_WORKLOADS = "L1", "L2", "L3", "L4", "V1", "P1", "P3", "P4"
# With product-bits=8, on these workloads.
BYTE_FORMATS = {f"TurboQuant {layout}, 8 bits": (TURBOQUANT, layout) for layout in ("soa", "aos")}
BYTE_WORKLOADS = ("P3", "P4")
# The format that vLLM serves on this card.
VLLM_FORMAT = "TurboQuant aos"
PEERS = FA3_BF16, FA3_FP8, XQA_FP8 = "FA3 BF16", "FA3 FP8", "XQA FP8"
FLASH_MLA = "FlashMLA"
# The first has the targets. FlashMLA reads the last two, for dense and for sparse attention.
LATENT_FORMATS = {
    "TurboQuant": (TURBOQUANT, "soa"),
    "mxfp4_mla": ("mxfp4_mla", "aos"),
    "nvfp4_ds_mla": ("nvfp4_ds_mla", "aos"),
    "BF16": ("bf16", "aos"),
    "fp8_ds_mla": ("fp8_ds_mla", "aos"),
}
VLLM, READ = "TurboQuant aos, vLLM", "Plain read"
K = 1024


@dataclass(frozen=True)
class Workload:
    """One step of one layer. A sequence's query tokens are its last."""

    q_heads: int
    kv_heads: int
    head_dim: int
    lengths: tuple[int, ...]
    queries: tuple[int, ...]
    raw_chunk: bool = False
    # The channels that a key shares with its value.
    latent: int | None = None
    # For sparse attention, how many of its tokens a query sees.
    chosen: int | None = None

    @classmethod
    def even(cls, heads: tuple[int, int, int], batch: int, context: int, queries: int = 1) -> Self:
        """More query tokens than a draft has are a prefill, which has a raw chunk."""
        return cls(*heads, (context,) * batch, (queries,) * batch, raw_chunk=queries > 16)

    @property
    def is_decode(self) -> bool:
        return max(self.queries) == 1

    @property
    def block_size(self) -> int:
        return LATENT_BLOCK_SIZE if self.latent else BLOCK_SIZE

    def config(self, preset: str, layout: str) -> Config:
        config = Config(preset, layout, self.head_dim, self.q_heads, self.kv_heads, self.block_size)
        if self.latent:
            config = replace(config, value_dim=self.latent, latent=True, sparse=bool(self.chosen))
        if self.is_decode:
            return config
        return replace(config, max_query_len=max(self.queries), raw_chunk=self.raw_chunk)


_LLAMA, _MINIMAX, _QWEN = (32, 8, 128), (24, 4, 128), (16, 2, 256)
_RAGGED = tuple(random.Random(0).sample(range(K, 65 * K, K), 64))
WORKLOADS = {
    "P1": Workload.even(_LLAMA, 1, 8 * K, 8 * K),
    "P2": Workload.even(_LLAMA, 16, 512, 512),
    "P3": Workload.even(_MINIMAX, 1, 27 * K, 2 * K),
    "P4": Workload.even(_QWEN, 1, 32 * K, 2 * K),
    "M": Workload(*_LLAMA, (16 * K,) * 32, (1,) * 31 + (K,), raw_chunk=True),
    "V1": Workload.even((64, 8, 128), 32, 16 * K, 4),
    "V2": Workload.even((64, 4, 128), 32, 16 * K, 3),
    "V3": Workload.even(_QWEN, 32, 16 * K, 3),
    "L1": Workload.even(_LLAMA, 32, 16 * K),
    "L2": Workload.even(_LLAMA, 256, K),
    "L3": Workload.even((32, 8, 64), 64, 8 * K),
    "L4": Workload.even((32, 1, 128), 64, 32 * K),
    "S1": Workload.even(_LLAMA, 1, K),
    "S2": Workload.even(_LLAMA, 1, 8 * K),
    **{
        name: Workload.even((s.q_heads, s.kv_heads, s.head_dim), s.batch, s.context)
        for name, s in SHAPES.items()
    },
    "Ragged": Workload(*_MINIMAX, _RAGGED, (1,) * len(_RAGGED)),
}
LATENT_WORKLOADS = {
    f"{kind} {heads}": Workload(heads, 1, 576, (16 * K,) * 64, (1,) * 64, latent=512, chosen=chosen)
    for kind, chosen, counts in (("Dense", None, (16, 32, 64, 128)), ("Sparse", 2 * K, (64, 128)))
    for heads in counts
}
# Other formats, vLLM's own kernel and a plain read are timed on this one.
BASE = "L1"
STORED_TOKENS = (64, 8192)


@dataclass(frozen=True)
class Attention:
    config: Config
    workload: Workload
    by_vllm: bool = False
    product_bits: int = 16


@dataclass(frozen=True)
class Store:
    config: Config
    tokens: int
    by_vllm: bool = False


@dataclass(frozen=True)
class Peer:
    name: str
    workload: Workload


@dataclass(frozen=True)
class Read:
    data_bytes: int


Case = Attention | Store | Peer | Read


def named(workload: str, kernel: str) -> str:
    return f"{workload}: {kernel}"


def _attentions() -> Iterator[tuple[str, str, Case]]:
    for label, workload in WORKLOADS.items():
        for name, cache_format in FORMATS.items():
            yield label, name, Attention(workload.config(*cache_format), workload)
        for name in CALIBRATED * (label in CALIBRATED_WORKLOADS):
            yield label, name, Attention(workload.config(name, "soa"), workload)
        if label in BYTE_WORKLOADS:
            for name, cache_format in BYTE_FORMATS.items():
                yield (
                    label,
                    name,
                    Attention(workload.config(*cache_format), workload, product_bits=8),
                )
        for name in (FA3_BF16, FA3_FP8, *[XQA_FP8] * workload.is_decode):
            yield label, name, Peer(name, workload)
    for label, workload in LATENT_WORKLOADS.items():
        for name, cache_format in LATENT_FORMATS.items():
            yield label, name, Attention(workload.config(*cache_format), workload)
        config = workload.config(*LATENT_FORMATS["fp8_ds_mla" if workload.chosen else "BF16"])
        yield label, FLASH_MLA, Attention(config, workload, by_vllm=True)


def _other_kernels() -> dict[str, Case]:
    workload = WORKLOADS[BASE]
    served, soa = (workload.config(TURBOQUANT, layout) for layout in ("aos", "soa"))
    return {
        **{
            f"TurboQuant {key}/{value} soa": Attention(with_bits(soa, key, value), workload)
            for key, value in KEY_AND_VALUE_BITS
        },
        "BF16, kvq": Attention(workload.config("bf16", "aos"), workload),
        "FP8, kvq": Attention(workload.config("fp8", "aos"), workload),
        VLLM: Attention(served, workload, by_vllm=True),
        READ: Read(sum(workload.lengths) * workload.kv_heads * served.slot_bytes),
    }


def _stores() -> Iterator[tuple[str, str, Case]]:
    for name, cache_format in FORMATS.items():
        config = WORKLOADS["A"].config(*cache_format)
        for tokens in STORED_TOKENS:
            yield f"store {tokens}", name, Store(config, tokens)
            if name == VLLM_FORMAT:
                yield f"store {tokens}", VLLM, Store(config, tokens, by_vllm=True)


OTHER_KERNELS = _other_kernels()
CASES = {
    named(workload, kernel): case
    for group in (_attentions(), ((BASE, *each) for each in OTHER_KERNELS.items()), _stores())
    for workload, kernel, case in group
}
