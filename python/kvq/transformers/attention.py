"""The attention function that Transformers calls under the name "kvq"."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from transformers import AttentionInterface, AttentionMaskInterface, logging
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kvq.torch.weights import AttentionWeights
from kvq.transformers.blocks import Step
from kvq.transformers.latent import Expansion
from kvq.transformers.layer import PagedLayer
from kvq.transformers.masks import CausalMask, Pattern, as_bias, describe_mask, pattern_of
from kvq.transformers.stand_in import StandIn
from kvq.transformers.static_steps import StaticSteps

IMPLEMENTATION = "kvq"
# The keyword in which the Update of an MLA layer comes.
LATENT_UPDATE = "kvq_latent_update"
# Models hand their attention every keyword that they get. These are known to change no logit.
_BYSTANDERS = frozenset(
    {
        "cache_position",
        "labels",
        "logits_to_keep",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        # The mask has the window.
        "sliding_window",
        "token_type_ids",
        "use_cache",
    }
)
_COMPUTED = frozenset({"is_causal", "scaling", "softcap", "s_aux", "position_bias"})
_BEYOND_SDPA = ("softcap", "s_aux", "output_attentions")

# Transformers shows only the loggers under its own.
logger = logging.get_logger("transformers.kvq")


@dataclass
class Update:
    """One layer's new keys and values. Storing them waits for attention, which has the mask."""

    layer: PagedLayer
    key: torch.Tensor
    value: torch.Tensor
    # What to say if they reach anything but `attend`.
    advice: Callable[[], str]
    # None unless this is a static step.
    static: StaticSteps | None = None
    stored: tuple[Step, Pattern | None] | None = None

    @property
    def is_first(self) -> bool:
        return self.static is None and not self.layer.get_seq_length()


class CachedStates(StandIn):
    """What a PagedCache gives for all its keys, or all its values. Only `attend` can read it."""

    def __init__(self, update: Update, states: torch.Tensor) -> None:
        self.update = update
        self.dtype, self.device = states.dtype, states.device
        batch, heads, count, head_dim = states.shape
        positions = update.static.limit if update.static else update.layer.get_seq_length() + count
        self.shape = torch.Size((batch, heads, positions, head_dim))

    def to(self, *_: Any, **__: Any) -> Self:
        """`attend` brings a query to the cache's device and dtype instead."""
        return self

    def as_tensor(self, use: str) -> NoReturn:
        raise ValueError(
            f"expected a PagedCache's keys and values to go straight to the attention "
            f"{IMPLEMENTATION!r}, got a call of {use} on them. {self.update.advice()}"
        )


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor | CachedStates,
    value: torch.Tensor | CachedStates,
    attention_mask: object,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    options = {name: option for name, option in options.items() if option is not None}
    update = key.update if isinstance(key, CachedStates) else options.get(LATENT_UPDATE)
    run = _attend if update is not None and update.static is not None else _attend_on_host
    return run(module, query, key, value, attention_mask, options)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor | CachedStates,
    value: torch.Tensor | CachedStates,
    attention_mask: object,
    options: dict[str, Any],
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if (update := options.pop(LATENT_UPDATE, None)) is not None:
        update.layer.awaits_attention = False
        _check_options(module, options)
        with update.layer.resident(update.key.device):
            return _attend_latent(module, query, key, value, update, attention_mask, options), None
    if not isinstance(key, CachedStates):
        if key.shape[2] > query.shape[2] == 1 and isinstance(attention_mask, CausalMask):
            logger.warning_once(
                "kvq: this model is decoding from Transformers' own cache, which is not quantized. "
                "Pass cache=PagedCache(model.config, ...) if you did not"
            )
        return attend_raw(module, query, key, value, attention_mask, options)
    if not isinstance(value, CachedStates) or value.update is not key.update:
        raise ValueError("expected the keys and values of one layer, got values from elsewhere")
    _check_options(module, options)
    with key.update.layer.resident(key.device):
        return _attend_cached(module, query, key.update, attention_mask, options), None


_attend_on_host = torch.compiler.disable(_attend)


def _is_causal(module: torch.nn.Module, options: dict[str, Any]) -> bool:
    # BigBirdPegasus says only that its attention is a decoder's.
    own = getattr(module, "is_causal", True) or getattr(module, "is_decoder", False)
    return bool(options.get("is_causal", own))


def _check_options(module: torch.nn.Module, options: dict[str, Any]) -> None:
    others = {name: option for name, option in options.items() if name not in _BYSTANDERS}
    if not _is_causal(module, options):
        raise ValueError(f"expected causal attention, got a bidirectional {type(module).__name__}")
    if dropout := others.pop("dropout", 0):
        raise ValueError(f"expected no attention dropout, got {dropout}. Call model.eval()")
    if others.pop("output_attentions", False):
        raise ValueError("expected output_attentions=False: the kernels keep no attention weights")
    _refuse({name for name in others if name not in _COMPUTED})


def _refuse(arguments: set[str]) -> None:
    if arguments:
        raise ValueError(
            "expected attention with at most a scale, a soft cap, a window, a bias and s_aux, "
            f"a sink for each head, got the argument {', '.join(sorted(arguments))}"
        )


def _attend_latent(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: Any,
    value: Any,
    update: Update,
    mask: object,
    options: dict[str, Any],
) -> torch.Tensor:
    """Only in a first pass are `key` and `value` of any use: they are its expanded heads."""
    expansion = Expansion.of(module, update.value, update.key)
    if update.is_first:
        expansion.check(update.value, update.key, key, value)
        if update.layer.allocator.raw_prefill:
            _store(module, update.layer, *_rows(query, update), mask, options.get("position_ids"))
            return attend_raw(module, query, key, value, mask, options)[0]
    options = {"scaling": query.shape[3] ** -0.5} | options
    return expansion.expand(_attend_cached(module, expansion.absorb(query), update, mask, options))


def _rows(query: torch.Tensor, update: Update) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    # Under autocast, a rotary embedding leaves queries and keys in float32.
    device = update.key.device
    autocast = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if autocast else update.key.dtype
    return query.to(device, dtype), update.key.to(dtype), update.value.to(dtype)


def _attend_cached(
    module: torch.nn.Module,
    query: torch.Tensor,
    update: Update,
    mask: object,
    options: dict[str, Any],
) -> torch.Tensor:
    device, rows = update.key.device, _rows(query, update)
    position_bias = options.get("position_bias")
    if position_bias is not None and isinstance(mask, CausalMask):
        mask = mask.as_tensor("position_bias")
    # Later layers that share this one's keys, as in Gemma 3n and 4, find them stored.
    if update.stored is None:
        position_ids = options.get("position_ids")
        if update.static is None:
            update.stored = _store(module, update.layer, *rows, mask, position_ids)
        else:
            update.stored = update.static.store(update.layer, *rows[1:], mask, position_ids), None
    step, pattern = update.stored
    if pattern is None and position_bias is not None:
        raise ValueError("expected no max_cache_len for a model with a position bias, got one")
    is_plain = pattern is None or (pattern.is_causal and position_bias is None)
    if pattern and not is_plain and _is_all_raw(update.layer, pattern, query.shape[2]):
        output, _ = attend_raw(module, *rows, mask, options)
    else:
        bias = None if is_plain else _bias_of(mask, position_bias).to(device)
        sinks = options.get("s_aux")
        output = update.layer.attend(
            *rows,
            step,
            bias,
            scale=options.get("scaling"),
            soft_cap=options.get("softcap"),
            sinks=None if sinks is None else sinks.to(device, torch.float32),
        )
    autocast = torch.is_autocast_enabled(device.type)
    return output.to(query.device, rows[0].dtype if autocast else query.dtype)


def _is_all_raw(layer: PagedLayer, pattern: Pattern, count: int) -> bool:
    return layer.allocator.raw_prefill and pattern.is_token.shape[1] == count


def _bias_of(mask: Any, position_bias: torch.Tensor | None) -> torch.Tensor:
    bias = as_bias(mask.dense if isinstance(mask, CausalMask) else mask)
    return bias if position_bias is None else bias + position_bias


def _store(
    module: torch.nn.Module,
    layer: PagedLayer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: object,
    position_ids: torch.Tensor | None,
) -> tuple[Step, Pattern]:
    batch, kv_heads, count, head_dim = key.shape
    if value.shape[:3] != key.shape[:3]:
        raise ValueError(
            f"expected values for the keys' {tuple(key.shape[:3])} sequences, heads and positions, "
            f"got {tuple(value.shape[:3])}"
        )
    allocator, past = layer.allocator, layer.get_seq_length()
    pattern = pattern_of(mask, allocator.cached(batch, past), count, allocator.window)
    if (actual := pattern.is_token.shape) != (shape := (batch, past + count)):
        raise ValueError(f"expected an attention_mask of shape {shape}, got {actual}")
    if not pattern.shows_only_kept and not _is_all_raw(layer, pattern, count):
        raise ValueError(
            "expected a mask that shows no padding and nothing before the sliding window, got one "
            "that does, which only the first pass can have, with raw_prefill=True"
        )
    if not layer.is_initialized:
        heads = query.shape[1], kv_heads
        layer.start(AttentionWeights(module, *heads, head_dim, value.shape[3]), key)
    if layer.turns_mean and position_ids is not None:
        allocator.check_positions(pattern.is_token, past, position_ids)
    step = allocator.step(pattern.is_token, past, key.device, layer.record_past)
    layer.store(key, value, step)
    return step, pattern


def attend_raw(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: object,
    options: dict[str, Any],
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Transformers' own attention, for keys that no cache packs: an image encoder's, for one."""
    # Sparse models put their choice of tokens in the mask only for an attention that they know.
    tensors = {name for name, option in options.items() if isinstance(option, torch.Tensor)}
    _refuse(tensors - _BYSTANDERS - _COMPUTED)
    if any(options.get(name, False) is not False for name in _BEYOND_SDPA):
        function = sys.modules[type(module).__module__].eager_attention_forward
        mask = mask.as_tensor("eager") if isinstance(mask, CausalMask) else mask
    else:
        function = sdpa_attention_forward
        if isinstance(mask, CausalMask):
            mask, options = mask.for_sdpa(), options | {"is_causal": _is_causal(module, options)}
    output, weights = function(module, query, key, value, mask, **options)
    return output, weights


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
