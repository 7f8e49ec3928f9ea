"""The states of Mamba, linear attention and convolutions, which Transformers updates in place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers.cache_utils import LinearAttentionLayer

StateLayers = Mapping[int, LinearAttentionLayer]
DISAGREE = (
    "expected every layer's state to be that of the cached positions, got one that an interrupted "
    "pass has changed or left out. Call reset() or use a new cache"
)
_KINDS = ("conv_states", "recurrent_states")
_COUNT = "cumulative_length_linear"


def started(layers: Sequence[Any]) -> StateLayers:
    return {
        index: layer
        for index, layer in enumerate(layers)
        if isinstance(layer, LinearAttentionLayer) and any(layer.has_previous_state.values())
    }


def positions(layers: StateLayers) -> list[int]:
    """How many each has seen, after one wait for the device."""
    each = [getattr(layer, _COUNT) for layer in layers.values()]
    return list(torch.stack([count.to(each[0].device) for count in each]).tolist()) if each else []


def assert_in_step(layers: StateLayers, position: torch.Tensor) -> None:
    """On the device, at a step's last store.

    After an interrupted step, the first state has run twice, or the last one has missed a token.
    """
    if each := [getattr(layer, _COUNT) for layer in layers.values()]:
        torch._assert_async((each[0] <= position + 1) & (each[-1] >= position), DISAGREE)


def export(layer: LinearAttentionLayer) -> dict[str, torch.Tensor]:
    """The layer's own tensors, by name."""
    states = {
        f"{kind}.{index}": state
        for kind in _KINDS
        for index, state in getattr(layer, kind).items()
        if state is not None
    }
    return states | {_COUNT: getattr(layer, _COUNT)}


def without_past(layer: LinearAttentionLayer) -> dict[str, torch.Tensor]:
    """The same, less the inputs that a convolution has kept for a crop."""
    tensors = export(layer)
    for index, size in layer.conv_kernel_size.items():
        if size is not None:
            kept = tensors[f"conv_states.{index}"][..., -size:]
            tensors[f"conv_states.{index}"] = torch.nn.functional.pad(
                kept, (size - kept.shape[-1], 0)
            )
    return tensors


def restore(layer: LinearAttentionLayer, tensors: Mapping[str, torch.Tensor]) -> None:
    LinearAttentionLayer.__init__(layer, layer.number_of_states)
    for index in range(layer.number_of_states):
        states = {kind: tensors.get(f"{kind}.{index}") for kind in _KINDS}
        LinearAttentionLayer.lazy_initialization(layer, **states, state_idx=index)
        layer.has_previous_state[index] = states["conv_states"] is not None
    for name, tensor in export(layer).items():
        tensor.copy_(tensors[name])


@dataclass(frozen=True)
class Checkpoint:
    """A copy of the states between two passes."""

    positions: int
    tensors: dict[int, dict[str, torch.Tensor]]
    # For each layer, how many recurrent states it had recorded for a crop.
    recorded: dict[int, dict[int, int]]

    @classmethod
    def of(cls, layers: StateLayers, positions: int) -> Self:
        tensors = {
            index: {name: tensor.detach().clone() for name, tensor in export(layer).items()}
            for index, layer in layers.items()
        }
        recorded = {
            index: {state: len(history) for state, history in _histories(layer).items()}
            for index, layer in layers.items()
        }
        return cls(positions, tensors, recorded)

    def roll_back(self, layers: StateLayers) -> None:
        for index, tensors in self.tensors.items():
            layer = layers[index]
            for name, tensor in export(layer).items():
                # A graph may know the address. Only a convolution that records its past grows.
                if tensor.shape == tensors[name].shape:
                    tensor.copy_(tensors[name])
                else:
                    layer.conv_states[int(name.partition(".")[2])] = tensors[name].clone()
            for state, history in _histories(layer).items():
                del history[self.recorded[index].get(state, 0) :]


def _histories(layer: LinearAttentionLayer) -> dict[int, list[torch.Tensor]]:
    return getattr(layer, "recurrent_states_history", {})
