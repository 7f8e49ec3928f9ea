"""A PagedCache as a safetensors file. It holds the cached tokens, and nothing that was dropped."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

import kvq
from kvq.saving import replacing
from kvq.transformers.layer import PagedLayer

VERSION = 1
_METADATA = "kvq.paged_cache"


def save(path: Path, model: Mapping[str, Any], layers: Mapping[int, PagedLayer]) -> None:
    tensors: dict[str, torch.Tensor] = {}
    described = {}
    for index, layer in layers.items():
        own, described[index] = layer.export()
        tensors |= {f"{index}.{name}": tensor for name, tensor in own.items()}
    header = json.dumps({"version": VERSION, "model": model, "layers": described})
    with replacing(path) as draft:
        save_file(tensors, draft, kvq.cache_metadata(tensors) | {_METADATA: header})


@dataclass(frozen=True)
class SavedCache:
    model: dict[str, Any]
    # Each layer's tensors, and its description.
    layers: dict[int, tuple[dict[str, torch.Tensor], dict[str, Any]]]

    @classmethod
    def read(cls, path: Path, device: torch.device) -> Self:
        try:
            with safe_open(path, "pt") as file:
                metadata, names = file.metadata() or {}, file.keys()
                header = json.loads(metadata[_METADATA])
                if (version := header["version"]) == VERSION:
                    # A copy, so that the file may be replaced.
                    tensors = {name: file.get_tensor(name).to(device, copy=True) for name in names}
                    kvq.restore_labels(tensors, metadata)
                    described = header["layers"].items()
                    layers = {int(i): (_of_layer(tensors, i), each) for i, each in described}
                    return cls(dict(header["model"]), layers)
        except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"expected '{path}' to be a file of PagedCache.save, got another: {reason}"
            ) from None
        raise ValueError(f"expected '{path}' to have version {VERSION}, got {version}; update kvq")


def _of_layer(tensors: Mapping[str, torch.Tensor], index: str) -> dict[str, torch.Tensor]:
    prefix = f"{index}."
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
