"""The attention and mask functions that Transformers calls under the name "kvq"."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from kvq.transformers.layer import owner_of

IMPLEMENTATION = "kvq"
# Arguments with which a model changes its logits or its batch in ways that the kernels lack.
_UNSUPPORTED = ("position_bias", "alibi", "head_mask", "cu_seq_lens_q", "indices")


@dataclass(frozen=True)
class CausalMask:
    """Stands for the dense mask, which is never built."""

    is_token: torch.Tensor | None
    window: int | None


def describe_mask(
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    **_: Any,
) -> CausalMask:
    # Transformers withdraws this permission whenever it lays another pattern over the causal one.
    if not allow_is_causal_skip:
        raise ValueError(
            "expected a causal mask, got a bidirectional, packed or otherwise custom pattern"
        )
    return CausalMask(attention_mask, local_size)


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    dropout: float = 0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    layer = owner_of(key, value)
    if not isinstance(attention_mask, CausalMask):
        actual = getattr(attention_mask, "shape", attention_mask)
        raise ValueError(f"expected an attention_mask of shape [batch, positions], got {actual}")
    if attention_mask.window != layer.allocator.window:
        raise ValueError(
            f"expected the config's sliding window of {layer.allocator.window}, "
            f"got a mask with {attention_mask.window}"
        )
    if dropout:
        raise ValueError(f"expected no attention dropout, got {dropout}. Call model.eval()")
    if others.get("output_attentions"):
        raise ValueError("expected output_attentions=False: the kernels keep no attention weights")
    if given := [name for name in _UNSUPPORTED if others.get(name) is not None]:
        raise ValueError(f"expected plain causal attention, got {', '.join(given)}")
    options = {"scale": scaling, "soft_cap": softcap}
    if s_aux is not None:
        options["sinks"] = s_aux.float()
    return layer.attend(query, key, value, attention_mask.is_token, **options), None


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
