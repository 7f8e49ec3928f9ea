"""The mask function that Transformers calls under the name "kvq", and how kvq reads masks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.masking_utils import eager_mask, sdpa_mask

from kvq.transformers.stand_in import StandIn


class CausalMask(StandIn):
    """A causal mask with padding and perhaps a window. It is built only if a model looks at it."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.dense: torch.Tensor | None = None

    def as_tensor(self, use: str) -> torch.Tensor:
        if self.dense is None:
            self.dense = eager_mask(**self.arguments)
        return self.dense

    def for_sdpa(self) -> torch.Tensor | None:
        return sdpa_mask(**self.arguments) if self.dense is None else self.dense

    @cached_property
    def is_token(self) -> NDArray[np.bool_]:
        if (padding_mask := self.arguments["attention_mask"]) is None:
            return np.ones((self.arguments["batch_size"], self.arguments["kv_length"]), bool)
        return np.array(padding_mask.cpu().numpy(), bool)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _causal_mask(arguments: dict[str, Any]) -> CausalMask:
    return CausalMask(arguments)


def describe_mask(**arguments: Any) -> CausalMask | torch.Tensor | None:
    if isinstance(prepared := arguments["attention_mask"], CausalMask):
        return prepared
    # Transformers withdraws this permission when it may lay another pattern over the causal one.
    if arguments.get("allow_is_causal_skip"):
        return _causal_mask(arguments)
    return eager_mask(**arguments)


@dataclass(frozen=True)
class Pattern:
    # [batch, positions], and false at padding.
    is_token: NDArray[np.bool_]
    # Whether the kernels' own rule gives all that the mask says.
    is_causal: bool = True
    # Whether it shows only what the cache keeps: no padding, and nothing before the window.
    shows_only_kept: bool = True


def pattern_of(mask: object, cached: NDArray[np.bool_], count: int, window: int | None) -> Pattern:
    """What `mask` says of a pass of `count` positions. `cached` is `is_token` of those before."""
    if isinstance(mask, CausalMask):
        if mask.dense is None:
            _check_fits(mask, cached.shape[1], window)
            return Pattern(mask.is_token)
        mask = mask.dense
    if not isinstance(mask, torch.Tensor):
        raise ValueError(f"expected a causal mask, got {mask}, with which every token sees all")
    return _read_dense(mask, cached, count, window)


def check_window(mask: CausalMask, window: int | None) -> None:
    if (actual := mask.arguments.get("local_size")) != window:
        raise ValueError(
            f"expected the sliding window of the cache's config, {window}, got a mask with {actual}"
        )


def _check_fits(mask: CausalMask, past: int, window: int | None) -> None:
    check_window(mask, window)
    if (offset := int(mask.arguments["q_offset"])) != past:
        raise ValueError(
            f"expected every layer to hold {offset} positions, got one with {past}. "
            "After a forward pass that failed, call reset() or use a new cache"
        )


def _read_dense(
    mask: torch.Tensor, cached: NDArray[np.bool_], count: int, window: int | None
) -> Pattern:
    batch, past = cached.shape
    if (
        mask.dim() != 4
        or mask.shape[0] not in (1, batch)
        or mask.shape[2:] != (count, past + count)
    ):
        raise ValueError(
            f"expected a mask of shape {(batch, 1, count, past + count)}, got {tuple(mask.shape)}"
        )
    bias = as_bias(mask).expand(batch, -1, -1, -1)
    visible = bias != -torch.inf
    columns = torch.arange(past + count, device=mask.device)
    distance = columns[past:, None] - columns
    in_window = distance < (window or past + count)

    # The new positions tell of the cached ones in their window, and each new one of itself.
    known = torch.tensor(cached, device=mask.device)
    earlier = torch.where(in_window[0, :past], visible[..., :past].any((1, 2)), known)
    is_token = torch.cat([earlier, visible.any(1).diagonal(past, 1, 2)], dim=1)
    kept = in_window & is_token[:, None, None]
    is_causal = torch.where(kept & (distance >= 0), bias == 0, ~visible).all()
    return Pattern(is_token.cpu().numpy(), bool(is_causal), bool((kept | ~visible).all()))


def as_bias(mask: torch.Tensor) -> torch.Tensor:
    """What the mask adds to the logits, which is −∞ where it hides a token."""
    if not mask.is_floating_point():
        return torch.where(mask.bool(), 0.0, -torch.inf)
    # Models hide a token with the least number of their dtype, which may be float16.
    return mask.float().masked_fill(mask <= torch.finfo(torch.float16).min, -torch.inf)
