"""One attention layer, as kvq-compile's flags describe it."""

import functools
import hashlib
import re
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from kvq._launching.labels import label_cache
from kvq.formats import Encoding, Format, NoRotation, Parts, Rotation, resolve
from kvq.spelling import canonical_name
from kvq.tensors import Array, aligned_full

# What a Config may replace of its preset, with a short name for each.
_FORMAT_TAGS = {
    "key": "k",
    "value": "v",
    "key_rotation": "kr",
    "value_rotation": "vr",
    "key_scale": "ks",
    "value_scale": "vs",
}
_NAMED_FLAGS = ("alibi", "tree_mask", "spans", "latent", "sparse")
_LONGEST_LABEL = 32


@dataclass(frozen=True)
class Config:
    """The flag form of kvq-compile: each field is the option of the same name.

    `key`, `value` and the rotations each replace that part of the preset, which may be None if
    both encodings are given. A Format, or its text, may stand for the preset. `preset`, `layout`
    and `dtype` take on kvq's own spelling, so `torch.bfloat16` and "BF16" both become "bf16".
    """

    preset: str | Format | None
    layout: str
    head_dim: int
    q_heads: int
    kv_heads: int
    block_size: int
    dtype: str = "bf16"
    splits: int | None = None
    max_query_len: int | None = None
    sinks: bool = False
    window: int | None = None
    soft_cap: float | None = None
    raw_chunk: bool = False
    key: Encoding | Parts | None = None
    value: Encoding | None = None
    key_rotation: Rotation | None = None
    value_rotation: Rotation | None = None
    scale: float | None = None
    value_dim: int | None = None
    key_scale: str | None = None
    value_scale: str | None = None
    lookahead: int | None = None
    alibi: bool = False
    tree_mask: bool = False
    spans: bool = False
    rope_channels: int | None = None
    latent: bool = False
    sparse: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.preset, str) and self.preset.lstrip().startswith("#"):
            object.__setattr__(self, "preset", resolve(self.preset, self.layout))
        for name in ("preset", "layout", "dtype"):
            if not isinstance(typed := getattr(self, name), Format | None):
                object.__setattr__(self, name, canonical_name(typed))
        if isinstance(self.preset, Format) and self.layout != self.preset.layout:
            raise ValueError(
                f"expected the format's layout {self.preset.layout}, got {self.layout!r}"
            )

    @property
    def takes_query_starts(self) -> bool:
        return (self.max_query_len or 1) > 1

    @functools.cached_property
    def format(self) -> Format:
        if self.preset is not None:
            replaced = self._replacements()
            if isinstance(self.key, Parts):
                replaced.setdefault("key_rotation", NoRotation())
            if self.sparse and isinstance(self.preset, str):
                replaced |= {"raw_first": 0, "raw_last": 0}
            channels = self.value_dim or self.head_dim if self.latent else self.head_dim
            preset = resolve(self.preset, self.layout, channels, self.rope_channels, self.latent)
            return replace(preset, **replaced)
        if self.key is None or self.value is None:
            raise ValueError(
                f"expected a preset or both encodings, got key={self.key} and value={self.value}"
            )
        return Format(layout=self.layout, latent=self.latent, **self._replacements())

    @functools.cached_property
    def slot_bytes(self) -> int:
        return self.format.slot_bytes(self.head_dim, self.value_dim)

    def cache_shape(self, blocks: int) -> tuple[int, int, int, int]:
        return blocks, self.block_size, self.kv_heads, self.slot_bytes

    def new_cache(self, blocks: int) -> Array:
        """An empty cache in host memory, which bundles of another format refuse."""
        return label_cache(aligned_full(self.cache_shape(blocks), np.uint8), self.format)

    def new_raw_cache(self, slots: int) -> Array:
        """The same for the format's raw tokens, each of which has a block of its own."""
        plain = self.format.of_raw_cache(self.dtype)
        shape = slots, 1, self.kv_heads, plain.slot_bytes(self.head_dim, self.value_dim)
        return label_cache(aligned_full(shape, np.uint8), plain)

    def flags(self) -> list[str]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in values.items()
            if value is not None and value is not False
        ]

    def __str__(self) -> str:
        """A folder name that no other configuration has."""
        options = {"s": self.splits, "m": self.max_query_len, "w": self.window, "c": self.soft_cap}
        options |= {"dv": self.value_dim, "l": self.lookahead, "r": self.rope_channels}
        words = [
            *([_label(self.preset)] if self.preset else []),
            *(
                f"{_FORMAT_TAGS[name]}_{_label(part)}"
                for name, part in self._replacements().items()
            ),
            f"{self.layout}-d{self.head_dim}-q{self.q_heads}-kv{self.kv_heads}-b{self.block_size}",
            self.dtype,
            *(f"{name}{value}" for name, value in options.items() if value is not None),
            *[f"x{self.scale}"] * (self.scale is not None),
            *["sinks"] * self.sinks,
            *["raw"] * self.raw_chunk,
            *(name for name in _NAMED_FLAGS if getattr(self, name)),
        ]
        return "-".join(words)

    def _replacements(self) -> dict[str, Any]:
        return {name: part for name in _FORMAT_TAGS if (part := getattr(self, name)) is not None}


@functools.lru_cache
def _label(part: Format | Encoding | Parts | Rotation | str) -> str:
    """The part's name and parameters, or a digest of them if they include a table."""
    text = str(part).removeprefix("#kvq.")
    before_table = re.split(r'[\["]', text)[0]
    words = re.findall(r"[\w.]+", re.sub(r"\w+ = ", "", before_table))
    if before_table != text or len("_".join(words)) > _LONGEST_LABEL:
        words[1:] = [hashlib.sha256(text.encode()).hexdigest()[:12]]
    return "_".join(words)
