"""From a Hugging Face config to every layer's kernels, as kvq-compile --model does."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from kvq import compiler
from kvq.config import Config
from kvq.formats import Encoding, Float, Format, Octave, Rotation, resolve_for_any_head
from kvq.spelling import canonical_name


class _TransformersConfig(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


# A config.json, its folder, a hub name, or the config itself.
Model = str | os.PathLike[str] | Mapping[str, Any] | _TransformersConfig
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Layer:
    """One rank's part of a layer. One with no KV cache has no configurations.

    With `cache_of`, it stores nothing and reads that layer's cache. With MLA, `fresh` serves a
    prompt with nothing cached, on the heads that its latents expand to.
    """

    attention: Literal["full", "sliding", "none"]
    skipped: bool
    bytes_per_token: int
    decode: Config | None
    prefill: Config | None
    cache_of: int | None
    fresh: Config | None = None


@dataclass(frozen=True)
class Capacity:
    """One rank's caches in one format. What needs `memory` or `context` is None without it."""

    format: str
    bytes_per_token: int
    bytes_per_conversation: int | None
    tokens: int | None
    conversations: int | None


@dataclass(frozen=True)
class Plan:
    """`str()` gives the report. `capacity` is as planned; `bf16` and `fp8` are for comparison."""

    layers: tuple[Layer, ...]
    bundles: Mapping[str, Config]
    kv_head_copies: int
    capacity: Capacity
    bf16: Capacity
    fp8: Capacity
    _options: Mapping[str, str] = field(repr=False, compare=False)

    def compile(
        self, chip: str, *, cache: str | os.PathLike[str] | None = None
    ) -> dict[Config, Path]:
        """The folder of each distinct configuration's bundle, through `kvq.compile`."""
        return {each: compiler.compile(each, chip, cache=cache) for each in self.bundles.values()}

    def __str__(self) -> str:
        return compiler.run_options({**self._options, "emit": "report"}).rstrip()


def plan(
    model: Model,
    preset: str | Format | None,
    *,
    like: str | None = None,
    tp: int = 1,
    layout: str | None = None,
    block_size: int | None = None,
    dtype: str | None = None,
    skip_layers: Iterable[int | str] | int | str | None = None,
    max_query_len: int | None = None,
    raw_chunk: bool = False,
    sinks: bool = False,
    memory: int | str | None = None,
    context: int | str | None = None,
    key: Encoding | None = None,
    value: Encoding | None = None,
    key_rotation: Rotation | None = None,
    value_rotation: Rotation | None = None,
    revision: str | None = None,
    rope_channels: int | None = None,
) -> Plan:
    """Describes the model's layers, and compiles nothing.

    `revision` goes with a hub name. Each other option is kvq-compile's flag of that name.
    """
    parts: dict[str, Any] = {
        "key": key,
        "value": value,
        "key_rotation": key_rotation,
        "value_rotation": value_rotation,
    }
    flags = parts | {
        "model": _find_config(model, revision),
        "preset": preset,
        "like": like,
        "rope_channels": rope_channels,
        "tp": tp,
        "layout": layout,
        "block_size": block_size,
        "dtype": None if dtype is None else canonical_name(dtype),
        "skip_layers": None if skip_layers is None else _spell_layers(skip_layers),
        "max_query_len": max_query_len,
        "raw_chunk": "true" if raw_chunk else None,
        "sinks": "true" if sinks else None,
        "memory": memory,
        "context": context,
    }
    options = {name.replace("_", "-"): str(v) for name, v in flags.items() if v is not None}
    described = json.loads(compiler.run_options(options | {"emit": "plan"}))
    bundles = {name: _to_config(fields, parts) for name, fields in described["bundles"].items()}
    layers = tuple(
        Layer(
            layer["attention"],
            layer["skipped"],
            layer["bytes_per_token"],
            bundles.get(layer["decode"]),
            bundles.get(layer["prefill"]),
            layer["cache_of"],
            bundles.get(layer["fresh"]),
        )
        for layer in described["layers"]
    )
    capacity, bf16, fp8 = (Capacity(**fields) for fields in described["capacities"])
    return Plan(layers, bundles, described["kv_head_copies"], capacity, bf16, fp8, options)


def boundary_layers(layers: int, format: Format | str, *, hybrid: bool = False) -> list[int]:
    """Which of a model's `layers` stay unquantized by default, by the compiler's rule.

    A model is `hybrid` if it has Mamba or linear attention, or any layer with no KV cache.
    """
    format = resolve_for_any_head(format)
    # The rule asks only whether a format needs any. A preset stands in, as it fits any head size.
    is_plain = isinstance(format.key, Float) and isinstance(format.value, Float)
    needs_none = is_plain or format.latent or format.key_mean or isinstance(format.value, Octave)
    kinds = ["full_attention"] * layers + ["linear_attention"] * hybrid
    model = {"model_type": "qwen3_next", "num_hidden_layers": len(kinds), "layer_types": kinds}
    planned = plan(model, "fp8" if needs_none else "ultraquant_4bit", max_query_len=1)
    return [index for index, layer in enumerate(planned.layers) if layer.skipped]


def context_of(config: Any) -> int:
    """The most tokens that a Transformers config of a decoder allows, or a usual number."""
    names = ("max_position_embeddings", "max_target_positions")
    return int(next(filter(None, (getattr(config, name, None) for name in names)), 4096))


def rope_share_of(config: Any) -> float:
    """The share of a key's channels that RoPE turns, by such a config."""
    name = "partial_rotary_factor"
    parameters = getattr(config, "rope_parameters", None) or {}
    return float(getattr(config, name, None) or parameters.get(name) or 1)


def _spell_layers(layers: Iterable[int | str] | int | str) -> str:
    """As --skip-layers takes them. Text is that flag's value, and not a list of characters."""
    if isinstance(layers, bytes | bytearray):
        raise TypeError(f"expected skip_layers to be layers' indices or text, got {layers!r}")
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        return str(layers)
    # Unlike str, item() gives just the number for an element of a tensor.
    words = (each.item() if hasattr(each, "item") else each for each in layers)
    return ",".join(map(str, words)) or "none"


def _to_config(fields: dict[str, Any], parts: Mapping[str, Any]) -> Config:
    # The plan has each part only as text, and none for a skipped layer.
    fields = fields | {name: part for name, part in parts.items() if fields[name] is not None}
    if fields["max_query_len"] == 1:
        fields["max_query_len"] = None
    return Config(**fields)


def _find_config(model: Model, revision: str | None) -> str:
    """What --model takes: a path, or the JSON itself."""
    if isinstance(model, str) and _is_hub_name(model):
        return _download_config(model, revision)
    if revision is not None:
        raise ValueError(f"expected a hub name with revision={revision!r}, got a local config")
    if isinstance(model, str | os.PathLike):
        return os.path.abspath(os.path.expanduser(model))
    if not isinstance(model, Mapping) and not hasattr(model, "to_dict"):
        raise TypeError(f"expected a path, a hub name or a config, got {type(model).__name__}")
    fields = dict(model) if isinstance(model, Mapping) else model.to_dict()
    # A torch.dtype is no JSON, but its name will do.
    return json.dumps(fields, indent=2, default=str)


def _is_hub_name(text: str) -> bool:
    return bool(_HUB_NAME.fullmatch(text)) and not (text.endswith(".json") or Path(text).exists())


def _download_config(name: str, revision: str | None) -> str:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ImportError(
            f"{name!r} is no file or folder, and reading it as a hub name needs huggingface_hub; "
            "install that with pip"
        ) from error
    return str(hf_hub_download(name, "config.json", revision=revision))
