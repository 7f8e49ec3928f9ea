"""One of vLLM's attention layers on kvq's kernels."""

from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.compilation import backends
from vllm.config import get_current_vllm_config, set_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionType, max_decode_query_len

import kvq
from kvq.config import Config
from kvq.formats import PRESETS, Format
from kvq.torch.binding import ELEMENT_TYPES
from kvq.torch.devices import launch
from kvq.torch.tuning import LargeKeyBiasError, LayerFormat
from kvq.vllm.engine import note_engine, shared_workspace
from kvq.vllm.hand_back import Obstacle, hand_back, is_bidirectional, worst_of_all_ranks
from kvq.vllm.kernels import LayerKernels, LayerKind, kernels_for
from kvq.vllm.layer_format import UnquantizedError, adopt, settle_layer
from kvq.vllm.layout import layout_for
from kvq.vllm.metadata import KvqMetadata
from kvq.vllm.page import RAW_BLOCK_SIZE, raw_slots_of, split_pages
from kvq.vllm.plugin import OWN_CACHE_TYPES
from kvq.vllm.shard import Shard
from kvq.vllm.step import Bidirectional, Step
from kvq.vllm.trial import Mismatch

# vLLM's own. Under soa the block size decides where bytes lie, so it must be split alike.
BLOCK_SIZES = (16, 32, 64, 128)
DTYPES = [torch.bfloat16, torch.float16]
CACHE_TYPES = (
    *(name for name in PRESETS if name.startswith(("turboquant", "octave"))),
    "ultraquant_4bit",
    *OWN_CACHE_TYPES,
)


class KvqAttentionImpl(AttentionImpl[KvqMetadata]):
    """It takes any layer, and hands back what it cannot serve once the weights are loaded."""

    supports_dcp = True
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        sinks = extras.get("sinks")
        if sinks is not None and sinks.shape != (num_heads,):
            raise ValueError(f"kvq expected {num_heads} sinks, got the shape {tuple(sinks.shape)}")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = scale
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks
        # What makes this more than plain attention, as the arguments of vLLM's layer.
        options = {
            "alibi_slopes": alibi_slopes,
            "logits_soft_cap": logits_soft_cap or None,
            **extras,
        }
        self.options = {name: value for name, value in options.items() if value is not None}
        # The module with the projections.
        self.parent: torch.nn.Module | None = None

        self._vllm_config = get_current_vllm_config()
        note_engine(self._vllm_config)
        self.layout = layout_for(kv_cache_dtype, self.num_kv_heads, self._vllm_config)
        self._f32_sinks = None if sinks is None else torch.empty_like(sinks, dtype=torch.float32)
        self._alibi_slopes = None
        if alibi_slopes is not None:
            device = self._vllm_config.device_config.device
            self._alibi_slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32, device=device)
        self._is_drafter = backends.model_tag != "backbone"
        self.settled: LayerFormat | None = None
        self._positions: torch.Tensor | None = None
        self._kernels: LayerKernels | None = None
        self._workspace_bytes = 1

    @property
    def is_prepared(self) -> bool:
        return self._kernels is not None

    @property
    def turns_mean(self) -> bool:
        return bool(self.settled and self.settled.frequencies)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        layers = self._vllm_config.compilation_config.static_forward_context.values()
        layer = next(each for each in layers if getattr(each, "impl", None) is self)
        if obstacle := worst_of_all_ranks(self._settle(layer) or self._obstacle(layer)):
            hand_back(layer, self._vllm_config, obstacle)

    def _settle(self, layer: Any) -> Obstacle | None:
        # A model that is given this backend by name uses it for its unquantized layers too.
        if self.kv_cache_dtype not in CACHE_TYPES:
            return Obstacle(f"its cache type is {self.kv_cache_dtype}", rules_out_quantizing=True)
        try:
            settled = self._owners_format(layer) or settle_layer(
                layer, self._vllm_config, is_drafter=self._is_drafter
            )
        except (LargeKeyBiasError, UnquantizedError) as error:
            return Obstacle(str(error), rules_out_quantizing=True)
        # With weights that are loaded again, captured graphs still hold the first parameters.
        if not self.is_prepared:
            self.settled = settled
            adopt(layer, settled)
        return None

    def _owners_format(self, layer: Any) -> LayerFormat | None:
        layers = self._vllm_config.compilation_config.static_forward_context
        owner = _cache_owner_of(layer)
        return getattr(layers[owner].impl, "settled", None) if owner else None

    @property
    def _format(self) -> Format:
        assert self.settled
        return self.settled.format

    def _obstacle(self, layer: Any) -> Obstacle | None:
        if unknown := sorted(self.options.keys() - {"sinks", "logits_soft_cap", "alibi_slopes"}):
            return Obstacle(f"kvq has no kernel for {unknown[0]}")
        shard = Shard.of(self._vllm_config)
        if shard.ranks > 1 and self._alibi_slopes is not None:
            return Obstacle("kvq has no ALiBi with decode context parallelism")
        if is_bidirectional(layer, self._vllm_config) and (
            shard.ranks > 1 or envs.VLLM_BATCH_INVARIANT
        ):
            return Obstacle(
                "kvq has only causal attention with batch invariance or decode context parallelism"
            )
        if layer.attn_type != AttentionType.DECODER:
            return Obstacle(f"expected decoder attention, got {layer.attn_type}")
        if layer.dtype not in DTYPES:
            return Obstacle(f"expected activations in {DTYPES}, got {layer.dtype}")
        try:
            # vLLM settles on one only after the last moment at which a layer can change hands.
            for block_size in (RAW_BLOCK_SIZE,) if self._format.raw_first else BLOCK_SIZES:
                self._load_kernels(layer, block_size, shard)
        except (kvq.CompileError, kvq.KvqError, Mismatch) as error:
            return Obstacle(str(error).partition("\n")[0])
        return None

    def prepare(self, layer: Any, kv_cache_spec: Any, positions: torch.Tensor | None) -> None:
        """Settles on the kernels for the cache that vLLM has planned, and reserves workspace."""
        _check_sharers(layer, self._vllm_config.compilation_config.static_forward_context)
        self.settled = self._owners_format(layer) or self.settled
        self._positions = positions if self.turns_mean and not _cache_owner_of(layer) else None
        shard = Shard.of(self._vllm_config) if kv_cache_spec.dcp_sharded else Shard()
        self._kernels = self._load_kernels(layer, kv_cache_spec.block_size, shard)
        self._workspace()

    def _load_kernels(self, layer: Any, block_size: int, shard: Shard) -> LayerKernels:
        vllm_config = self._vllm_config
        requests = vllm_config.scheduler_config.max_num_seqs
        decode_len = max_decode_query_len(vllm_config)
        # A drafter adds rows of its own to the scheduler's.
        rows = vllm_config.scheduler_config.max_num_batched_tokens + requests * (decode_len - 1)
        captured_rows = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        config = Config(
            self._format,
            self._format.layout,
            self.head_size,
            self.num_heads,
            self.num_kv_heads,
            block_size,
            ELEMENT_TYPES[layer.dtype],
            max_query_len=max(rows, 2),
            sinks=self.sinks is not None,
            scale=self.scale,
            soft_cap=self.options.get("logits_soft_cap"),
            # A layer that reads another's cache is not handed that layer's keys.
            raw_chunk=_cache_owner_of(layer) is None,
            value_dim=None if layer.head_size_v == self.head_size else layer.head_size_v,
            alibi=self._alibi_slopes is not None,
        )
        # Some models give a window that no sequence reaches, which would only cost workspace.
        if self.sliding_window and self.sliding_window < vllm_config.model_config.max_model_len:
            config = replace(config, window=self.sliding_window)
        kind = LayerKind(
            config,
            max_requests=max(requests, captured_rows),
            max_decode_len=decode_len,
            max_decode_rows=max(min(rows, requests * decode_len), captured_rows),
            is_batch_invariant=envs.VLLM_BATCH_INVARIANT,
            is_bidirectional=is_bidirectional(layer, vllm_config),
            shard=shard,
            device=torch.empty(0, device=vllm_config.device_config.device).device,
        )
        with set_current_vllm_config(vllm_config):
            kernels = kernels_for(kind)
        self._workspace_bytes = max(self._workspace_bytes, kernels.workspace_bytes)
        return kernels

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        # Either side may be padded, and there is no cache yet while vLLM measures memory.
        rows = min(key.shape[0], slot_mapping.shape[0])
        if rows == 0 or kv_cache.numel() == 0:
            return
        tensors = {
            "key": key[:rows],
            "value": value[:rows],
            "slot_mapping": slot_mapping[:rows],
            **self._cached(kv_cache),
        }
        if self._positions is not None:
            tensors["positions"] = self._positions[:rows]
        if self._format.raw_first:
            tensors["raw_slot_mapping"] = raw_slots_of(slot_mapping[:rows], RAW_BLOCK_SIZE)
        launch(self._prepared_kernels().store, tensors)

    def _cached(self, kv_cache: torch.Tensor) -> dict[str, torch.Tensor]:
        assert self.settled
        return split_pages(kv_cache, self._prepared_kernels().config) | self.settled.parameters

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: KvqMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("kvq expected no scale for its output, got one")
        # Also while vLLM measures memory, so that it does not give this share to the cache.
        workspace = self._workspace()
        if attn_metadata is None:
            return output.zero_()

        kernels = self._prepared_kernels()
        if self.sinks is not None and self._f32_sinks is not None:
            # At every step, and so in a captured graph too: a trainer writes weights in place.
            self._f32_sinks.copy_(self.sinks.detach())
        if self._positions is not None and attn_metadata.positions is not self._positions:
            raise RuntimeError(
                "kvq expected metadata of this layer's latest builder, got another's"
            )
        cached = self._cached(kv_cache)
        step = Step(query, key, value, output, self._f32_sinks, self._alibi_slopes, cached)
        if (batch := attn_metadata.bidirectional) and (batch := self._as_seen_by(layer, batch)):
            if kernels.bidirectional is None:
                raise ValueError(
                    "kvq expected causal attention, as the engine's configuration says, "
                    f"got a batch that is not causal in {layer.layer_name}"
                )
            kernels.bidirectional.attend(batch, step, workspace)
            return output
        # The prefills go first, because their route may write zeros to the decodes' rows.
        if prefills := attn_metadata.prefills:
            kernels.prefill.attend(prefills, step, workspace)
        if decodes := attn_metadata.decodes:
            route = kernels.decode if decodes.query_start_loc is None else kernels.verify
            route.attend(decodes, step, workspace)
        return output

    def _as_seen_by(self, layer: Any, batch: Bidirectional) -> Bidirectional | None:
        """None if the batch is causal for this layer."""
        if not layer.use_mm_prefix:
            return None if batch.is_causal is True else replace(batch, image_ends=None)
        # vLLM makes a longer image causal, unless the layer's window also holds within an image.
        window = self.sliding_window
        if window and window < batch.longest_image and not layer.mm_prefix_clamp_sliding_window:
            raise ValueError(
                f"kvq expected images of at most the window of {layer.layer_name}, {window} "
                f"tokens, got one of {batch.longest_image}"
            )
        return batch

    def _prepared_kernels(self) -> LayerKernels:
        if self._kernels is None:
            raise RuntimeError("kvq expected a metadata builder for this layer, got none yet")
        return self._kernels

    def _workspace(self) -> torch.Tensor:
        """Always the largest, so that the workspace, which all layers share, grows only once."""
        return shared_workspace(self._workspace_bytes)


def _cache_owner_of(layer: Any) -> str | None:
    """A drafter names it late, on the layer or on its implementation."""
    names = (getattr(each, "kv_sharing_target_layer_name", None) for each in (layer, layer.impl))
    return next(filter(None, names), None)


def _check_sharers(layer: Any, layers: dict[str, Any]) -> None:
    """Layers that came to share a cache after one of them was handed back would misread it."""
    pairs = [(each, layer) for each in layers.values() if hasattr(each, "impl")]
    pairs = [pair for pair in pairs if _cache_owner_of(pair[0]) == layer.layer_name]
    if owner := _cache_owner_of(layer):
        pairs.append((layer, layers[owner]))
    for reader, writer in pairs:
        if type(reader.impl) is not type(writer.impl):
            raise ValueError(
                f"kvq expected to serve both {reader.layer_name} and {writer.layer_name}, whose "
                "cache it reads, but vLLM has one. List both in --kv-cache-dtype-skip-layers"
            )


def _note_parent(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """vLLM tells a backend nothing of the weights around it, but PyTorch tells of each child."""
    impl = getattr(child, "impl", None)
    if isinstance(impl, KvqAttentionImpl) and impl.parent is None:
        impl.parent = parent


torch.nn.modules.module.register_module_module_registration_hook(_note_parent)
