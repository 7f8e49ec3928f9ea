"""Settles one layer's format and parameters, for Transformers and vLLM alike."""

import functools
from dataclasses import dataclass, field

import torch

import kvq
from kvq.calibration import Calibration, tune
from kvq.formats import Float, Format
from kvq.torch import key_bias
from kvq.torch.weights import AttentionWeights

_UNQUANTIZED = (Float("bf16"), Float("f16"))


@dataclass(frozen=True)
class LayerFormat:
    format: Format
    parameters: dict[str, torch.Tensor] = field(default_factory=dict)
    frequencies: tuple[float, ...] = ()

    def tensors_for(self, tokens: int, device: torch.device) -> dict[str, torch.Tensor]:
        """The parameters, with a rope table for sequences of that many tokens if it takes one."""
        if not self.frequencies:
            return self.parameters
        # Tables grow by doubling, so few are ever made.
        table = _rope_table(self.format.rope, self.frequencies, 1 << tokens.bit_length(), device)
        return self.parameters | {"rope_table": table}


class LargeKeyBiasError(ValueError):
    """The format would drown the layer's keys in the error of their bias."""


def settle(
    wanted: Format,
    weights: AttentionWeights,
    device: torch.device,
    context: int,
    calibration: Calibration | None = None,
    index: int = 0,
    heads: slice = slice(None),
) -> LayerFormat:
    """`index` and `heads` are the layer's within the calibration. Without one, weights decide."""
    shape = weights.kv_heads, weights.head_dim
    bias = 0.0
    if weights.module is not None and wanted.key not in _UNQUANTIZED:
        bias = key_bias.key_bias_size(weights.module, weights.q_heads, *shape)
    settled = LayerFormat(wanted)
    if wanted.parameter_shapes(
        shape[0], wanted.head_dim(shape[1], weights.value_dim), weights.value_dim
    ):
        statistics = (
            calibration.layer(index, shape, weights.sample(), heads)
            if calibration
            else weights.statistics()
        )
        tuned = tune(wanted, statistics, context)
        tensors = {
            name: torch.tensor(each, device=device) for name, each in tuned.parameters.items()
        }
        settled = LayerFormat(tuned.format, tensors, tuned.frequencies)
        bias = min(bias, tuned.bias_left) if tuned.format.key_mean else bias
    if bias > key_bias.LIMIT:
        raise LargeKeyBiasError(
            f"a head's key bias has a root mean square of {bias:.3g}, above {key_bias.LIMIT:g}"
        )
    return settled


@functools.lru_cache(maxsize=16)
def _rope_table(
    pairs: str, frequencies: tuple[float, ...], tokens: int, device: torch.device
) -> torch.Tensor:
    return torch.tensor(kvq.rope_table(pairs, frequencies, tokens), device=device)
