"""A model's statistics, as a safetensors file."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import save

from kvq.calibration.layer import LayerStatistics, Rope, SideStatistics
from kvq.saving import replacing
from kvq.tensors import Array
from kvq.versioned_files import FileKind

_FILE = FileKind("python -m kvq.calibrate", "kvq.calibration", version=1)
_SIDES = ("key", "value")
# The fields of a config that the same model has in every library.
_IDENTITY = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
# Rounding to bf16 moves weights by a tenth of this.
_LARGEST_DRIFT = 0.02


@dataclass(frozen=True)
class Calibration:
    """`layers` has those with a KV cache, by their index. `name` is for messages."""

    model: dict[str, Any]
    layers: dict[int, LayerStatistics]
    name: str = "the calibration"

    @staticmethod
    def identify(config: Any) -> dict[str, Any]:
        """`model`, from a Transformers config of a decoder."""
        rope = getattr(config, "rope_parameters", None) or {}
        fields = {name: getattr(config, name, None) for name in _IDENTITY}
        return fields | {name: rope.get(name) for name in ("rope_theta", "rope_type", "factor")}

    def check_model(self, config: Any) -> None:
        for field, actual in self.identify(config).items():
            if (expected := self.model.get(field)) != actual:
                raise ValueError(
                    f"{self.name} is for another model: expected a {field} of {expected!r}, "
                    f"got {actual!r}"
                )

    def layer(
        self, index: int, shape: tuple[int, int], weights: Array | None, heads: slice = slice(None)
    ) -> LayerStatistics:
        """Those `heads` of a layer, whose keys must have this shape and these `weights`."""
        if index not in self.layers:
            raise ValueError(f"{self.name} is for another model: expected layer {index}, got none")
        layer = self.layers[index].of_heads(heads)
        if (expected := layer.key.variance.shape) != shape:
            raise ValueError(
                f"{self.name} is for another model: expected keys of shape {expected} in layer "
                f"{index}, got {shape}"
            )
        if weights is not None and layer.weights is not None:
            drift = np.linalg.norm(weights - layer.weights)
            if not drift <= _LARGEST_DRIFT * (size := np.linalg.norm(layer.weights)):
                raise ValueError(
                    f"{self.name} is for another model: expected layer {index}'s key weights "
                    f"within {_LARGEST_DRIFT:.0%} of its own, got {drift / size:.0%}. "
                    "Run python -m kvq.calibrate on this one"
                )
        return layer

    def save(self, path: str | os.PathLike[str]) -> None:
        tensors: dict[str, Array | None] = {}
        for index, layer in self.layers.items():
            tensors[f"{index}.weights"] = layer.weights
            for side in _SIDES:
                arrays = dict(vars(getattr(layer, side)))
                arrays |= {f"centroids.{b}": each for b, each in arrays.pop("centroids").items()}
                tensors |= {f"{index}.{side}.{name}": each for name, each in arrays.items()}
        ropes = {index: layer.rope and asdict(layer.rope) for index, layer in self.layers.items()}
        kept = {n: np.ascontiguousarray(t, np.float32) for n, t in tensors.items() if t is not None}
        with replacing(Path(path)) as draft:
            draft.write_bytes(save(kept, _FILE.metadata(model=self.model, rope=ropes)))

    @classmethod
    def load(cls, source: "Calibration | str | os.PathLike[str]") -> "Calibration":
        """Reads a file of `python -m kvq.calibrate`. A Calibration is returned as it is."""
        if isinstance(source, Calibration):
            return source

        def parse(header: Any, file: Any) -> Calibration:
            keys = file.keys()
            tensors = {key: file.get_tensor(key) for key in keys}
            return cls._read(header, tensors, f"'{os.fspath(source)}'")

        return _FILE.read(source, "numpy", parse)

    @classmethod
    def _read(cls, header: Mapping[str, Any], tensors: Mapping[str, Array], name: str) -> Self:
        for key, tensor in tensors.items():
            if not np.isfinite(tensor).all():
                raise ValueError(f"its {key} is not finite")

        def side(prefix: str) -> SideStatistics:
            tables = {bits: tensors.get(f"{prefix}.centroids.{bits}") for bits in (2, 3, 4)}
            return SideStatistics(
                tensors.get(f"{prefix}.mean"),
                tensors[f"{prefix}.variance"],
                tensors[f"{prefix}.weight"],
                tensors.get(f"{prefix}.covariance"),
                {bits: table for bits, table in tables.items() if table is not None},
            )

        layers = {
            int(index): LayerStatistics(
                side(f"{index}.key"),
                side(f"{index}.value"),
                rope and Rope(rope["pairs"], tuple(rope["frequencies"])),
                tensors.get(f"{index}.weights"),
            )
            for index, rope in header["rope"].items()
        }
        return cls(dict(header["model"]), layers, name)
