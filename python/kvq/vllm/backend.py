"""What kvq tells vLLM that it can serve. The base class denies whatever is not claimed here."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm import platforms
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, KVQuantMode

from kvq.formats import Format
from kvq.vllm.attention import BLOCK_SIZES, CACHE_TYPES, DTYPES, KvqAttentionImpl
from kvq.vllm.engine import engine_config, newest_engine_config
from kvq.vllm.metadata import KvqMetadataBuilder
from kvq.vllm.options import Options
from kvq.vllm.page import RAW_BLOCK_SIZE, bytes_per_slot
from kvq.vllm.plugin import OWN_CACHE_TYPES, chip_with


def _formats_of(mode: KVQuantMode, head_size: int) -> list[Format]:
    """vLLM's own types each have a mode. The others share one, and only the engine tells."""
    name = mode.name.lower()
    if mode != KVQuantMode.CUSTOM and not mode.is_octave:
        return [Format.preset(name, "aos")] if name in CACHE_TYPES else []
    config = engine_config()
    cache_type = name if mode.is_octave else config.cache_config.cache_dtype
    return Options.of(config, cache_type).all_formats(head_size)


def _packs_better(config: VllmConfig) -> bool:
    """Whether vLLM should keep all layers' pages of a block together.

    It then need not pad sliding layers' pages to one size, and fits twice the conversations. But it
    can no longer split a block for the kernels, as it must with the large blocks beside Mamba.
    """
    layers = config.compilation_config.static_forward_context.values()
    has_window = any(getattr(layer, "sliding_window", None) for layer in layers)
    is_hybrid = config.model_config.is_hybrid
    return has_window and not is_hybrid and config.cache_config.block_size in BLOCK_SIZES


class _KvqBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES
    supported_kv_cache_dtypes: ClassVar[list[str]]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[KvqAttentionImpl]:
        return KvqAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[KvqMetadataBuilder]:
        return KvqMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        config = engine_config()
        if config and config.cache_config.cache_dtype in OWN_CACHE_TYPES:
            formats = _formats_of(KVQuantMode.CUSTOM, config.model_config.get_head_size())
            if any(each.raw_first for each in formats):
                return [RAW_BLOCK_SIZE]
        return list(BLOCK_SIZES)

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return max(default_block_size, min(cls.get_supported_kernel_block_sizes()))

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        by_layer, by_block = KVCacheLayout.LBNHC, KVCacheLayout.BLNHC
        config = newest_engine_config()
        return (by_block, by_layer) if config and _packs_better(config) else (by_layer, by_block)

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return kv_cache_dtype in cls.supported_kv_cache_dtypes

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return chip_with(capability) is not None

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """vLLM names no layer here, so this fits the largest of the engine's formats."""
        if spec.state_content_bytes is not None:
            return spec
        formats = _formats_of(spec.kv_quant_mode, spec.head_size)
        sizes = (bytes_per_slot(each, spec.head_size, spec.head_size_v) for each in formats)
        return replace(spec, state_content_bytes=max(sizes, default=None))


class KvqTurboQuantBackend(_KvqBackend):
    """vLLM asks it on every GPU, and before its Octave backend, so it takes those types too."""

    supported_kv_cache_dtypes: ClassVar = [name for name in CACHE_TYPES if "ultra" not in name]

    @staticmethod
    def get_name() -> str:
        # vLLM looks this up among the registry's members.
        return "TURBOQUANT"

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        if KvqUltraQuantBackend.supports_kv_cache_dtype(kv_cache_dtype):
            # On NVIDIA GPUs, vLLM never asks the ULTRAQUANT backend.
            return bool(platforms.current_platform.is_cuda())
        return super().supports_kv_cache_dtype(kv_cache_dtype)


class KvqUltraQuantBackend(_KvqBackend):
    supported_kv_cache_dtypes: ClassVar = ["ultraquant_4bit"]

    @staticmethod
    def get_name() -> str:
        return "ULTRAQUANT"

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        # As without kvq, so that the two can exchange blocks.
        return 64
