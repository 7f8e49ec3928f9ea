"""Runs a model on passages, and sums up each layer's rows."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from transformers import PreTrainedModel

from kvq.calibrate.means import densest_centre, importances
from kvq.calibrate.turning import find_ropes, turn
from kvq.calibration import Calibration, LayerStatistics, Rope, SideStatistics
from kvq.calibration.tuning import channel_scales
from kvq.reference.encodings.centroids import default_centroids
from kvq.reference.rotations import hadamard_matrix
from kvq.tensors import Array
from kvq.torch.weights import AttentionWeights
from kvq.transformers.observing import ObservedCache, observing
from kvq.transformers.support import check_model

# A sequence's first tokens are attention sinks, which are like no others and are kept raw.
_SKIPPED_TOKENS = 4
_SHORTEST_PASSAGE = 32
# The elements of each head that its centroids are fitted to, and the rounds of that.
_FITTED_ELEMENTS, _LLOYD_ROUNDS = 1 << 16, 20


@dataclass
class _Rows:
    """One layer's, each [tokens, Hk, D] for a passage."""

    weights: AttentionWeights | None = None
    keys: list[Array] = field(default_factory=list)
    values: list[Array] = field(default_factory=list)
    query_squares: list[Array] = field(default_factory=list)
    importances: list[tuple[Array, Array]] = field(default_factory=list)

    def add(self, module: torch.nn.Module, *rows: torch.Tensor) -> None:
        query, key, value = (
            each[0, :, _SKIPPED_TOKENS:].transpose(0, 1).float().cpu().numpy() for each in rows
        )
        sizes = query.shape[1], key.shape[1], key.shape[2], value.shape[2]
        self.weights = AttentionWeights(module, *sizes)
        scale = getattr(module, "scaling", None) or key.shape[2] ** -0.5
        self.importances.append(
            importances(rows[0][0].float() * scale, rows[1][0], rows[2][0], _SKIPPED_TOKENS)
        )
        self.keys.append(key.copy())
        self.values.append(value.copy())
        self.query_squares.append(
            (query**2).mean(0).reshape(key.shape[1], -1, key.shape[2]).mean(1)
        )


def _fit_centroids(elements: Array, start: Array) -> Array:
    """Lloyd's algorithm, on sorted elements."""
    sums, centroids = np.r_[0, elements.cumsum()], start.astype(np.float64)
    for _ in range(_LLOYD_ROUNDS):
        middles = np.searchsorted(elements, (centroids[:-1] + centroids[1:]) / 2)
        edges = np.r_[0, middles, len(elements)]
        # One element more at the old centroid keeps an empty cell where it is.
        centroids = (np.diff(sums[edges]) + centroids) / (np.diff(edges) + 1)
    return centroids


def _summarize(
    unturned: Array, mean: Array, cached: Array, shares: Array, weight: Array
) -> SideStatistics:
    """`cached` are the rows as they are cached, less their mean. A head's `shares` sum to 1."""
    heads = cached.swapaxes(0, 1)
    covariance = heads.swapaxes(1, 2) @ (shares * cached).swapaxes(0, 1)
    side = SideStatistics(mean, (shares * (unturned - mean) ** 2).sum(0), weight, covariance)
    size = cached.shape[2]
    some = heads[:, :: max(1, cached[:, 0].size // _FITTED_ELEMENTS)]
    rotated = some / channel_scales(side)[:, None] @ hadamard_matrix(size)
    unit = rotated / (np.linalg.norm(rotated, axis=-1, keepdims=True) + 1e-8)
    elements = np.sort(unit.reshape(len(unit), -1))
    centroids = {
        bits: np.stack([_fit_centroids(head, default_centroids(bits, size)) for head in elements])
        for bits in (2, 3, 4)
    }
    return replace(side, centroids=centroids)


def _layer(rows: _Rows, rope: Rope | None, knows_turn: bool) -> LayerStatistics:
    assert rows.weights
    keys, values = (np.concatenate(each, dtype=np.float64) for each in (rows.keys, rows.values))
    positions = np.concatenate([np.arange(len(each)) for each in rows.keys]) + _SKIPPED_TOKENS
    unturned = turn(keys, rope, -positions) if rope else keys
    counts = (
        np.concatenate(each, dtype=np.float64) for each in zip(*rows.importances, strict=True)
    )
    shares, value_shares = (each / each.sum(0) for each in counts)
    mean = (shares * unturned).sum(0)
    cached = turn(unturned - mean, rope, positions) if rope else unturned - mean
    key = _summarize(unturned, mean, cached, shares, np.mean(rows.query_squares, axis=0))
    if not knows_turn:
        key = replace(key, mean=None, variance=(shares * keys**2).sum(0))
    centre = densest_centre(values, value_shares)
    value = _summarize(values, centre, values - centre, value_shares, rows.weights.output_weight())
    return LayerStatistics(key, value, rope, rows.weights.sample())


@torch.inference_mode()  # type: ignore[untyped-decorator]
def calibrate(model: PreTrainedModel, passages: Iterable[torch.Tensor]) -> Calibration:
    """Each passage is a vector of token ids, which starts a sequence."""
    check_model(model.config)
    layers: dict[int, _Rows] = defaultdict(_Rows)
    token = None
    with observing(model, lambda index, *seen: layers[index].add(*seen)):
        for passage in passages:
            if len(passage) < _SHORTEST_PASSAGE:
                raise ValueError(
                    f"expected passages of at least {_SHORTEST_PASSAGE} tokens, got {len(passage)}"
                )
            cache = ObservedCache(config=model.config)
            model.base_model(passage[None].to(model.device), cache=cache, use_cache=True)
            token = int(passage[-1])
    if token is None:
        raise ValueError("expected at least one passage, got none")
    for index, rows in layers.items():
        if not all(
            np.isfinite(each).all() for each in rows.keys + rows.values + rows.query_squares
        ):
            raise ValueError(
                f"expected finite queries, keys and values in layer {index}, got others"
            )
    ropes = find_ropes(model, token)
    found = {
        index: _layer(rows, ropes.get(index), index in ropes) for index, rows in layers.items()
    }
    return Calibration(Calibration.identify(model.config.get_text_config(decoder=True)), found)
