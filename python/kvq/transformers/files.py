"""A PagedCache as a safetensors file. It holds the cached tokens, and nothing that was dropped."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file

import kvq
from kvq.saving import replacing
from kvq.transformers import states
from kvq.transformers.layer import PagedLayer
from kvq.versioned_files import FileKind

_FILE = FileKind("PagedCache.save", "kvq.paged_cache", version=1)


def save(
    path: Path,
    model: Mapping[str, Any],
    layers: Mapping[int, PagedLayer],
    with_states: states.StateLayers,
) -> None:
    tensors: dict[str, torch.Tensor] = {}
    described = {}
    for index, layer in layers.items():
        own, described[index] = layer.export()
        tensors |= {f"{index}.{name}": tensor for name, tensor in own.items()}
    for index, state in with_states.items():
        own = states.without_past(state)
        tensors |= {f"state.{index}.{name}": each.cpu().contiguous() for name, each in own.items()}
    header = _FILE.metadata(model=model, layers=described, states=list(with_states))
    with replacing(path) as draft:
        save_file(tensors, draft, kvq.cache_metadata(tensors) | header)


@dataclass(frozen=True)
class SavedCache:
    model: dict[str, Any]
    # Each layer's tensors, and its description.
    layers: dict[int, tuple[dict[str, torch.Tensor], dict[str, Any]]]
    # Those of each layer with a state.
    states: dict[int, dict[str, torch.Tensor]]

    @classmethod
    def read(cls, path: Path, device: torch.device) -> Self:
        def parse(header: Any, file: Any) -> Any:
            names = file.keys()
            # A copy, so that the file may be replaced.
            tensors = {name: file.get_tensor(name).to(device, copy=True) for name in names}
            kvq.restore_labels(tensors, file.metadata())
            layers = {int(i): (_of_layer(tensors, i), each) for i, each in header["layers"].items()}
            kept = {int(i): _of_layer(tensors, f"state.{i}") for i in header.get("states", ())}
            return cls(dict(header["model"]), layers, kept)

        saved: Self = _FILE.read(path, "pt", parse)
        return saved


def _of_layer(tensors: Mapping[str, torch.Tensor], index: str) -> dict[str, torch.Tensor]:
    prefix = f"{index}."
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
