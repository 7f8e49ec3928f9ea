"""What an attention module's weights say of its keys and values, with no text at all."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvq.calibration import LayerStatistics, SideStatistics
from kvq.tensors import Array

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# Of each head's first row of the key projection.
_SAMPLED_WEIGHTS = 64


@dataclass(frozen=True)
class AttentionWeights:
    """It reads only plain floats in the usual places. Other weights leave the statistics flat."""

    module: torch.nn.Module | None
    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int

    def sample(self) -> Array | None:
        """A few numbers for each KV head that tell this model from another."""
        key = self._projection("k", "weight")
        return None if key is None else _to_numpy(key[:, 0, :_SAMPLED_WEIGHTS])

    def output_weight(self) -> Array:
        """How much each channel of a value counts in the layer's output."""
        weight = self._tensor("o_proj", "weight")
        if weight is None or weight.shape[1:] != (self.q_heads * self.value_dim,):
            return np.ones((self.kv_heads, self.value_dim), np.float32)
        squares = weight.float().square().sum(0)
        return _to_numpy(squares.view(self.kv_heads, -1, self.value_dim).sum(1))

    def statistics(self) -> LayerStatistics:
        """For inputs whose channels are independent, of mean 0 and of one size.

        RoPE mixes a key's channels in a way that the weights do not tell, so keys stay flat.
        """
        weight, bias = self._projection("v", "weight"), self._projection("v", "bias")
        variance = np.ones((self.kv_heads, self.value_dim), np.float32)
        # A norm's own weights would count too, and models differ in what they mean.
        if weight is not None and not hasattr(self.module, "v_norm"):
            variance = _to_numpy(weight.float().square().sum(-1))
        mean = None if bias is None else _to_numpy(bias)
        flat = np.ones((self.kv_heads, self.head_dim), np.float32)
        value = SideStatistics(mean, variance, self.output_weight())
        return LayerStatistics(SideStatistics(None, flat, flat), value)

    def _projection(self, name: str, kind: str) -> torch.Tensor | None:
        """The weight or the bias of the projection q, k or v, as [heads, channels, ...]."""
        shapes = {
            "q": (self.q_heads, self.head_dim),
            "k": (self.kv_heads, self.head_dim),
            "v": (self.kv_heads, self.value_dim),
        }
        rows = {each: heads * channels for each, (heads, channels) in shapes.items()}
        tensor, fused = self._tensor(f"{name}_proj", kind), self._tensor("qkv_proj", kind)
        if fused is not None and len(fused) == sum(rows.values()):
            tensor = dict(zip(rows, fused.split(list(rows.values())), strict=True))[name]
        if tensor is None or len(tensor) != rows[name]:
            return None
        return tensor.unflatten(0, shapes[name])

    def _tensor(self, child: str, kind: str) -> torch.Tensor | None:
        tensor: Any = getattr(getattr(self.module, child, None), kind, None)
        # vLLM's parameters have classes of their own. Other subclasses are quantized.
        is_vllms = hasattr(tensor, "weight_loader")
        is_plain = is_vllms or type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not is_plain or tensor.is_meta or tensor.dtype not in _FLOATS:
            return None
        return tensor.detach() if tensor.dim() == (2 if kind == "weight" else 1) else None


def _to_numpy(tensor: torch.Tensor) -> Array:
    return np.array(tensor.float().cpu().numpy())
