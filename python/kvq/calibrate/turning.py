"""Finds how each layer turns its keys, from one token at several positions.

A lone token attends only to itself, so its keys differ in nothing but their turn.
"""

from collections.abc import Iterator

import numpy as np
import torch
from transformers import PreTrainedModel

from kvq import models
from kvq.calibration import Rope
from kvq.rope import pair_channels
from kvq.tensors import Array
from kvq.transformers.observing import ObservedCache, observing

# The share of the keys' movement that a RoPE may leave unexplained. bf16 leaves far less.
_TOLERANCE = 0.1
# With these, the angle depends on the sequence's length, or on its images.
_UNSTEADY = ("'dynamic'", "'longrope'", "mrope")


def turn(rows: Array, rope: Rope, positions: Array) -> Array:
    """Rows [tokens, heads, D], each turned to its position."""
    x, y = pair_channels(rope.pairs, 2 * len(rope.frequencies))
    turns = np.exp(1j * np.outer(positions, rope.frequencies))[:, None]
    pairs = (rows[..., x] + 1j * rows[..., y]) * turns
    turned = rows.astype(np.float64)
    turned[..., x], turned[..., y] = pairs.real, pairs.imag
    return turned


def _candidates(model: PreTrainedModel, head_dim: int) -> Iterator[Rope]:
    parameters = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
    if any(word in parameters for word in _UNSTEADY):
        return
    for name, buffer in model.named_buffers():
        if name.endswith("inv_freq") and buffer.dim() == 1 and 2 * len(buffer) <= head_dim:
            yield from (Rope(pairs, tuple(buffer.tolist())) for pairs in ("halves", "neighbours"))


def _explain(model: PreTrainedModel, keys: Array, positions: Array) -> tuple[bool, Rope | None]:
    start = np.broadcast_to(keys[0], keys.shape)
    moved, sizes = np.linalg.norm(keys - start), np.linalg.norm(keys, axis=-1)
    has_rope = any(name.endswith("inv_freq") for name, _ in model.named_buffers())
    if not has_rope:
        # Learned positions change a key's length, and a turn does not.
        return bool(np.linalg.norm(sizes - sizes[0]) >= _TOLERANCE * moved), None
    if moved <= 1e-4 * np.linalg.norm(keys):
        return True, None
    errors = {
        rope: float(np.linalg.norm(keys - turn(start, rope, positions)))
        for rope in _candidates(model, keys.shape[-1])
    }
    best = min(errors, key=errors.__getitem__, default=None)
    return (True, best) if best and errors[best] <= _TOLERANCE * moved else (False, None)


def find_ropes(model: PreTrainedModel, token: int) -> dict[int, Rope | None]:
    """By layer, and None where the keys do not turn. A layer that is not understood is left out."""
    last = models.context_of(model.config.get_text_config()) - 1
    positions = np.unique(np.r_[0, np.geomspace(1, last, 8).astype(int)])
    keys: dict[int, Array] = {}

    def record(index: int, _: torch.nn.Module, *rows: torch.Tensor) -> None:
        keys[index] = rows[1][:, :, 0].double().cpu().numpy()

    position_ids = torch.tensor(positions, device=model.device)[:, None]
    tokens, cache = torch.full_like(position_ids, token), ObservedCache(config=model.config)
    with observing(model, record):
        model(tokens, position_ids=position_ids, cache=cache, use_cache=True)
    found = {index: _explain(model, each, positions) for index, each in keys.items()}
    return {index: rope for index, (is_known, rope) in found.items() if is_known}
