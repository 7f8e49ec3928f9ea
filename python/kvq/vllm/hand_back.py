"""Hands a layer that kvq cannot serve back to vLLM's own attention.

vLLM chooses each layer's backend before it loads the weights, but sizes the caches and compiles the
model only afterwards.
"""

from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group, model_parallel_is_initialized
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from kvq.formats import Format, NoRotation
from kvq.vllm.layout import exchanges_blocks, stock_layout
from kvq.vllm.plugin import BACKENDS, logger, stock_backend

# All that a layer derives from its cache type.
_FIELDS = ("kv_cache_dtype", "kv_cache_torch_dtype", "attn_backend", "backend", "impl")


class Obstacle(NamedTuple):
    reason: str
    rules_out_quantizing: bool = False


def is_bidirectional(layer: Attention, config: VllmConfig) -> bool:
    """Whether some batch may let the layer's rows see later tokens."""
    sees_images = layer.use_mm_prefix and config.model_config.is_mm_prefix_lm
    return bool(sees_images or config.attention_config.use_non_causal)


def worst_of_all_ranks(own: Obstacle | None) -> Obstacle | None:
    """Each rank has other heads and another GPU, and all must give a layer the same cache."""
    if not model_parallel_is_initialized() or get_tp_group().world_size == 1:
        return own
    found: list[Obstacle | None] = [None] * get_tp_group().world_size
    torch.distributed.all_gather_object(found, own, get_tp_group().cpu_group)
    return max(filter(None, found), key=lambda each: each.rules_out_quantizing, default=None)


def hand_back(layer: Attention, config: VllmConfig, obstacle: Obstacle) -> None:
    """With it go all layers that use the same cache."""
    layers = config.compilation_config.static_forward_context
    owner = layer.kv_sharing_target_layer_name or layer.layer_name
    family = [
        each
        for name, each in layers.items()
        if owner in (name, getattr(each, "kv_sharing_target_layer_name", None))
        and type(each.impl) is type(layer.impl)
    ]
    stays_quantized = not obstacle.rules_out_quantizing and all(
        _stock_is_right_for(each, config) for each in family
    )
    for each in family:
        _replace_backend(each, config, stays_quantized, obstacle.reason)


def _stock_is_right_for(layer: Attention, config: VllmConfig) -> bool:
    """vLLM's quantized backends ignore what they do not implement, such as ALiBi or a soft cap."""
    preset, stock = layer.kv_cache_dtype, stock_backend(layer.backend.name)
    if not stock.supports_kv_cache_dtype(preset) or not stock.supports_dtype(layer.dtype):
        return False
    is_plain = (
        not layer.impl.options
        and layer.sliding_window is None
        and layer.head_size_v == layer.head_size
        and not is_bidirectional(layer, config)
        and layer.attn_type == AttentionType.DECODER
        and config.parallel_config.decode_context_parallel_size == 1
        and not envs.VLLM_BATCH_INVARIANT
    )
    # Its rotation exists only for a power of two.
    can_rotate = (
        Format.preset(preset, "aos").key_rotation == NoRotation()
        or layer.head_size.bit_count() == 1
    )
    # Another engine may have kept this layer.
    writes_alike = not exchanges_blocks(config) or layer.impl.layout == stock_layout(preset)
    return bool(is_plain and can_rotate and writes_alike)


def _replace_backend(layer: Attention, config: VllmConfig, is_quantized: bool, reason: str) -> None:
    index = str(extract_layer_index(layer.layer_name))
    # Some layers wrap their backend. Weights that are loaded again find the cache allocated.
    is_wrapped = ".".join(layer.attn_backend.full_cls_name()) not in BACKENDS.values()
    if is_wrapped or layer.impl.is_prepared:
        raise ValueError(
            f"kvq cannot serve {layer.layer_name}, nor hand it back any more: {reason}. "
            f"Start vLLM with --kv-cache-dtype-skip-layers {index}"
        )
    # Without a cache config, vLLM makes a layer as it does the ones that it skips.
    choices: dict[str, Any] = {}
    if is_quantized:
        stock = stock_backend(layer.backend.name)
        choices = {"cache_config": config.cache_config, "attn_backend": stock}
    elif layer.head_size_v != layer.head_size:
        # vLLM's own choice does not look at the values' size.
        choices = {"attn_backend": AttentionBackendEnum.TRITON_ATTN_DIFFKV.get_class()}
        choices["attn_backend"].set_head_size_v(layer.head_size_v)
    name = f"{layer.layer_name}.twin"
    with set_current_vllm_config(config), set_default_torch_dtype(layer.dtype):
        twin = Attention(
            layer.num_heads,
            layer.head_size,
            layer.impl.scale,
            layer.num_kv_heads,
            per_layer_sliding_window=layer.sliding_window,
            prefix=name,
            attn_type=layer.attn_type,
            head_size_v=layer.head_size_v,
            use_mm_prefix=layer.use_mm_prefix,
            **layer.impl.options,
            **choices,
        )
    del config.compilation_config.static_forward_context[name]
    twin.impl.kv_sharing_target_layer_name = layer.kv_sharing_target_layer_name
    for field in _FIELDS:
        setattr(layer, field, getattr(twin, field))
    vars(layer).pop("get_kv_cache_config", None)
    layer.impl.process_weights_after_loading(layer.dtype)
    if not is_quantized:
        # vLLM aligns its pages, and names its compiled graphs, by this list.
        skipped = config.cache_config.kv_cache_dtype_skip_layers
        config.cache_config.kv_cache_dtype_skip_layers = sorted({*skipped, index})
    how = "to vLLM's own kernels" if is_quantized else "unquantized"
    logger.warning("kvq leaves %s %s: %s", layer.layer_name, how, reason)
