"""Settles a layer's format, from the engine's options and the layer's weights."""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group, model_parallel_is_initialized
from vllm.model_executor.models.utils import extract_layer_index

from kvq.calibration import Calibration
from kvq.formats import Format
from kvq.torch.tuning import LayerFormat, settle
from kvq.torch.weights import AttentionWeights
from kvq.vllm.layout import connector_that_cuts
from kvq.vllm.options import Options
from kvq.vllm.page import bytes_per_slot


class UnquantizedError(Exception):
    """The layer has no format."""


def settle_layer(layer: Any, config: VllmConfig, *, is_drafter: bool) -> LayerFormat:
    """Raises `LargeKeyBiasError` or `UnquantizedError` if the layer must stay unquantized."""
    options = Options.of(config, layer.kv_cache_dtype)
    calibration = None if is_drafter else options.calibration
    index = extract_layer_index(layer.layer_name) if calibration or options.formats[1:] else 0
    try:
        wanted = options.format_of(index, layer.impl.layout, layer.head_size)
    except ValueError as error:
        raise UnquantizedError(str(error)) from None
    if wanted is None:
        raise UnquantizedError("its format is null")
    _check_connectors(wanted, layer.num_kv_heads, config)
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.use_ubatching:
        # A token's index in this cache, or its row in this batch, does not give its position.
        wanted = replace(wanted, rope="none", rope_channels=None)
    sizes = layer.num_heads, layer.num_kv_heads, layer.head_size, layer.head_size_v
    weights = AttentionWeights(layer.impl.parent, *sizes)
    heads = _own_heads(calibration, index, layer.num_kv_heads)
    device = torch.empty(0, device=config.device_config.device).device
    longest = config.model_config.max_model_len
    settled = settle(wanted, weights, device, longest, calibration, index, heads)
    # A drafter's rows may lie a little past the longest sequence.
    return replace(settled, parameters=settled.tensors_for(longest + 1024, device))


def adopt(layer: Any, settled: LayerFormat) -> None:
    """Tells vLLM of the layer's tensors, which it then keeps while asleep, and of its page."""
    for name, tensor in settled.parameters.items():
        layer.register_buffer(f"kvq_{name}", tensor, persistent=False)
    size = bytes_per_slot(settled.format, layer.head_size, layer.head_size_v)

    def get_kv_cache_config(config: VllmConfig) -> Any:
        found = type(layer).get_kv_cache_config(layer, config)
        return replace(found, spec=replace(found.spec, state_content_bytes=size))

    layer.get_kv_cache_config = get_kv_cache_config


def _check_connectors(wanted: Format, kv_heads: int, config: VllmConfig) -> None:
    cutting = connector_that_cuts(kv_heads, config)
    if cutting and (wanted.raw_first or wanted.layout == "soa"):
        raise ValueError(
            f"kvq expected a format with layout = aos and raw_first = 0 beside {cutting}, which "
            f"may cut a block by head, got {wanted.layout} and {wanted.raw_first}. Give one with "
            "--kv-cache-dtype kvq_custom"
        )


def _own_heads(calibration: Calibration | None, index: int, count: int) -> slice:
    """Ranks divide the heads, and repeat them if there are too few."""
    if not calibration or index not in calibration.layers or not model_parallel_is_initialized():
        return slice(None)
    total, group = len(calibration.layers[index].key.variance), get_tp_group()
    first = 0 if total == count else group.rank_in_group * total // group.world_size
    return slice(first, first + count)
