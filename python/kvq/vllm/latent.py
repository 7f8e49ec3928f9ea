"""A layer of multi-head latent attention (MLA) on a 4-bit cache.

vLLM absorbs the projections, and prefills on expanded heads. kvq stores, decodes and verifies.
"""

import functools
from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention as mla
from vllm.v1.attention.backend import MultipleOf, max_decode_query_len
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend, TritonMLAImpl
from vllm.v1.kv_cache_interface import AttentionSpec

from kvq.config import Config
from kvq.formats import Format
from kvq.torch.binding import ELEMENT_TYPES
from kvq.torch.devices import chip_of, launch, load_bundle
from kvq.vllm.engine import engine_config, note_engine, shared_workspace
from kvq.vllm.entries import load_entry
from kvq.vllm.plugin import LATENT_CACHE_TYPE
from kvq.vllm.routes import DirectRoute
from kvq.vllm.step import Requests, Step
from kvq.vllm.trial import Trial

# Under aos a token's bytes lie together, as vLLM's connectors suppose of a latent.
FORMAT = Format.preset("turboquant_4bit_nc", "aos", latent=True)
# vLLM splits larger blocks into these.
BLOCK_SIZE = 64


class LatentKernels:
    """`config` describes a verification, which has at most that many rows and requests."""

    def __init__(self, config: Config, rows: int, requests: int, device: torch.device) -> None:
        one_token = replace(config, max_query_len=1)
        self.store = load_bundle(one_token, device)["store"]
        Trial(one_token, device).try_store(self.store)
        self.load = load_entry(one_token, device)
        self.decode = self.verify = DirectRoute(one_token, rows, requests, device)
        if config != one_token:
            self.verify = DirectRoute(config, rows, requests, device)
        self.workspace_bytes = max(1, self.decode.workspace_bytes, self.verify.workspace_bytes)


@functools.cache
def _kernels_on(chip: str, *arguments: Any) -> LatentKernels:
    return LatentKernels(*arguments)


class KvqLatentImpl(mla.MLACommonImpl):
    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        """A layer with any other cache type is vLLM's own."""
        if named["kv_cache_dtype"] != LATENT_CACHE_TYPE:
            return TritonMLAImpl(*arguments, **named)
        return super().__new__(cls)

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.supports_quant_query_input = False
        self._vllm_config = config = get_current_vllm_config()
        note_engine(config)
        unsupported = {
            "a sliding window": named["sliding_window"],
            "decode context parallelism": self.dcp_world_size > 1,
            "batch invariance": envs.VLLM_BATCH_INVARIANT,
            "FP8 queries": config.attention_config.use_prefill_query_quantization,
        }
        if asked := [name for name, is_asked in unsupported.items() if is_asked]:
            raise ValueError(f"kvq expected plain MLA with {LATENT_CACHE_TYPE}, got {asked[0]}")
        # That fused kernel would store the latents itself.
        config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        engine = self._vllm_config
        decode_len = max_decode_query_len(engine)
        captured_rows = engine.compilation_config.max_cudagraph_capture_size or 0
        requests = engine.scheduler_config.max_num_seqs
        config = Config(
            FORMAT,
            FORMAT.layout,
            self.head_size,
            self.num_heads,
            1,
            BLOCK_SIZE,
            ELEMENT_TYPES[act_dtype],
            max_query_len=decode_len,
            scale=self.scale,
            value_dim=self.kv_lora_rank,
        )
        device = torch.empty(0, device=engine.device_config.device).device
        most = max(requests * decode_len, captured_rows), max(requests, captured_rows)
        self._kernels = _kernels_on(chip_of(device), config, *most, device)

    def reserve_workspace(self) -> None:
        self._workspace()

    def _workspace(self) -> torch.Tensor:
        return shared_workspace(self._kernels.workspace_bytes)

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        slots = slot_mapping.flatten()
        # Either side may be padded, and there is no cache yet while vLLM measures memory.
        rows = min(len(kv_c_normed), len(slots))
        if rows == 0 or kv_cache.numel() == 0:
            return
        tensors = {"key": k_pe[:rows], "value": kv_c_normed[:rows, None], "cache": _bytes(kv_cache)}
        launch(self._kernels.store, tensors | {"slot_mapping": slots[:rows]})

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, None]:
        if not attn_metadata.causal:
            raise ValueError(f"kvq expected causal MLA, got other in {layer.layer_name}")
        query = torch.cat(q, -1) if isinstance(q, tuple) else q
        output = query.new_empty(*query.shape[:2], self.kv_lora_rank)
        route, starts, decodes = self._kernels.decode, None, attn_metadata.decode
        if attn_metadata.max_query_len > 1 and self._kernels.verify is not route:
            route = self._kernels.verify
            starts = attn_metadata.query_start_loc[: attn_metadata.num_decodes + 1]
        requests = Requests(0, len(query), decodes.block_table, decodes.seq_lens, starts)
        cached = {"cache": _bytes(kv_c_and_k_pe_cache)}
        route.attend(
            requests, Step(query, None, None, output, None, None, cached), self._workspace()
        )
        return output, None

    def _compute_prefill_context(
        self, q: torch.Tensor, cache: torch.Tensor, attn_metadata: Any, k_scale: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Attention to the cached tokens, and its LSE. They are decoded a chunk at a time."""
        prefill, merged = attn_metadata.prefill, None
        for chunk in prefill.chunked_context.chunks:
            key, value = self._expand(*self._decode_chunk(_bytes(cache), prefill, chunk))
            part = prefill.prefill_backend.run_prefill_context_chunk(
                chunk=chunk, q=q[chunk.token_slice], k=key, v=value
            )
            merged = merged or mla.init_mla_context_partial(prefill.chunked_context, *part, len(q))
            mla.accumulate_mla_context_chunk(chunk, *part, *merged)
        assert merged
        return merged[0], merged[1]

    def _decode_chunk(
        self, cache: torch.Tensor, prefill: Any, chunk: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = chunk.num_context_tokens
        request = chunk.token_to_seq[:tokens].long()
        position = torch.arange(tokens, device=cache.device)
        position += (chunk.starts - chunk.cu_seq_lens[:-1])[request]
        blocks = prefill.block_table[chunk.request_slice][request, position // BLOCK_SIZE]
        slots = blocks.long() * BLOCK_SIZE + position % BLOCK_SIZE
        rows = prefill.chunked_context.workspace[:tokens].view(-1)
        latent = rows[: tokens * self.kv_lora_rank].view(tokens, 1, self.kv_lora_rank)
        rope = rows[tokens * self.kv_lora_rank :].view(tokens, 1, self.qk_rope_head_dim)
        tensors = {"cache": cache, "slot_mapping": slots, "key": rope, "value": latent}
        launch(self._kernels.load, tensors)
        return latent[:, 0], rope

    def _expand(
        self, latent: torch.Tensor, rope: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        heads = self.kv_b_proj(latent)[0].unflatten(-1, (self.num_heads, -1))
        split = self.qk_nope_head_dim
        return self._concat_k_nope_k_pe(heads[..., :split], rope), heads[..., split:]


def _bytes(cache: torch.Tensor) -> torch.Tensor:
    """vLLM takes any quantized cache for FP8, and leaves out the axis of its one head."""
    return cache.view(torch.uint8).unsqueeze(2)


class KvqLatentBackend(TritonMLABackend):
    """vLLM asks it on every GPU. It adds one cache type, and leaves the others as they are."""

    supported_kv_cache_dtypes: ClassVar = [
        *TritonMLABackend.supported_kv_cache_dtypes,
        LATENT_CACHE_TYPE,
    ]

    @staticmethod
    def get_impl_cls() -> type[KvqLatentImpl]:
        return KvqLatentImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int | MultipleOf]:
        if _is_ours(kv_cache_spec):
            return [BLOCK_SIZE]
        return list(TritonMLABackend.get_supported_kernel_block_sizes(kv_cache_spec))

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        if _is_ours(None):
            return (block_size or 0) % BLOCK_SIZE == 0
        return bool(super().supports_block_size(block_size))

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if not _is_ours(spec):
            return super().customize_spec(spec)
        latent = engine_config().model_config.hf_text_config.kv_lora_rank
        return replace(spec, state_content_bytes=FORMAT.slot_bytes(spec.head_size, latent))


def _is_ours(spec: Any) -> bool:
    if spec is not None:
        return bool(getattr(spec, "cache_dtype_str", None) == LATENT_CACHE_TYPE)
    config = engine_config()
    return bool(config and config.cache_config.cache_dtype == LATENT_CACHE_TYPE)
