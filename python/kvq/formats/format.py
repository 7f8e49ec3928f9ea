"""A whole format."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

from kvq.formats import presets
from kvq.formats._fields import check_type, choose, respell
from kvq.formats.encodings import QJL, Codebook, Encoding
from kvq.formats.parts import Part, Parts
from kvq.formats.rotations import NoRotation, Rotation

LAYOUTS = ("aos", "soa")
GRANULARITIES = ("none", "per_tensor", "per_head", "per_channel")
# The tokens that share a row of a rope table.
ROPE_PERIOD = 32
_SIDES = ("key", "value")


@dataclass(frozen=True)
class Format:
    """The fields are those of `#kvq.format`. `parameter_shapes` gives the tensors they declare."""

    key: Encoding | Parts
    value: Encoding
    layout: str
    key_rotation: Rotation = NoRotation()
    value_rotation: Rotation = NoRotation()
    key_scale: str = "none"
    value_scale: str = "none"
    key_mean: bool = False
    value_mean: bool = False
    key_matrix: bool = False
    value_matrix: bool = False
    rope: str = "none"
    rope_channels: int | None = None
    raw_first: int = 0
    raw_last: int = 0
    fields_last: bool = False
    slot_alignment: int = 1
    latent: bool = False

    def __post_init__(self) -> None:
        respell(self, "layout", LAYOUTS)
        respell(self, "rope", ("none", "halves", "neighbours"))
        check_type(self, "key", Encoding | Parts, "an encoding or Parts")
        check_type(self, "value", Encoding, "an encoding")
        for side in _SIDES:
            check_type(self, f"{side}_rotation", Rotation, "a rotation")
            respell(self, f"{side}_scale", GRANULARITIES)
        if isinstance(self.key, Parts) and self.key_rotation != NoRotation():
            raise ValueError(f"expected each part's own rotation, got {self.key_rotation} for all")
        if isinstance(self.value, QJL):
            raise ValueError(f"expected QJL for keys only, got it for values: {self.value}")
        if self.rope != "none" and self.latent:
            raise ValueError("expected either rope or latent, got both")
        if self.rope != "none" and not self.key_mean:
            raise ValueError("expected a key_mean for rope to turn, got none")
        if min(self.raw_first, self.raw_last) < 0:
            raise ValueError(
                f"expected at least 0 raw tokens, got {self.raw_first} and {self.raw_last}"
            )
        if self.slot_alignment not in (1, 2, 4, 8, 16):
            raise ValueError(
                f"expected a slot_alignment of 1, 2, 4, 8 or 16, got {self.slot_alignment}"
            )
        # torch.compile can trace the reading of this text, but not NumPy's printing of numbers.
        str(self)

    @classmethod
    def preset(
        cls,
        name: str,
        layout: str,
        head_dim: int | None = None,
        rope_channels: int | None = None,
        latent: bool = False,
    ) -> Self:
        """Octave's need `head_dim`, which with `latent` is the latent's channels.

        `rope_channels` are those that RoPE turns, if not all.
        """
        name = choose("preset", name, presets.PRESETS + presets.LATENT_PRESETS)
        layout = choose("layout", layout, LAYOUTS)
        if latent or name in presets.LATENT_PRESETS:
            fields = presets.latent_fields_of(name, layout, head_dim)
            return cls(layout=layout, latent=True, **fields)
        return cls(layout=layout, **presets.fields_of(name, layout, head_dim, rope_channels))

    def of_raw_cache(self, dtype: str) -> "Format":
        """The format of the cache that holds this one's raw tokens."""
        return Format.preset(dtype, "aos", latent=self.latent)

    def channels(self, head_dim: int, value_dim: int | None = None) -> tuple[int, int]:
        """Those of a stored key and value. A latent's key lacks the value's."""
        value_dim = value_dim or head_dim
        if self.latent and value_dim > head_dim:
            raise ValueError(f"expected a latent's value_dim within {head_dim}, got {value_dim}")
        return head_dim - value_dim * self.latent, value_dim

    def head_dim(self, key_channels: int, value_channels: int) -> int:
        """The inverse of `channels`."""
        return key_channels + value_channels * self.latent

    @property
    def raw_tokens(self) -> int:
        return self.raw_first + self.raw_last

    def parts(self, head_dim: int, value_dim: int | None = None) -> tuple[Part, ...]:
        """Those of the key, and then the whole value."""
        key_channels, value_channels = self.channels(head_dim, value_dim)
        value = Part(value_channels, self.value, self.value_rotation)
        if not isinstance(self.key, Parts):
            key = Part(key_channels, self.key, self.key_rotation)
            return (value,) if self.latent and not key_channels else (key, value)
        if (channels := sum(part.channels for part in self.key)) != key_channels:
            expected = self.head_dim(channels, value_channels)
            raise ValueError(f"expected the parts' head size of {expected}, got {head_dim}")
        return *self.key, value

    def slot_bytes(self, head_dim: int, value_dim: int | None = None) -> int:
        """The bytes of one token's key and value for one head."""
        parts = self.parts(head_dim, value_dim)
        used = sum(sum(part.encoding.section_bytes(part.channels).values()) for part in parts)
        return used + -used % self.slot_alignment

    def parameter_shapes(
        self, kv_heads: int, head_dim: int, value_dim: int | None = None
    ) -> dict[str, tuple[int, ...]]:
        """The f32 tensors that every op takes, which leaves out those of `rope` and raw tokens."""
        shapes: dict[str, tuple[int, ...] | None] = {}
        for side, channels in zip(_SIDES, self.channels(head_dim, value_dim), strict=True):
            row, encoding = (kv_heads, channels), getattr(self, side)
            scales = {"per_tensor": (1,), "per_head": (kv_heads,), "per_channel": row}
            shapes[f"{side}_scale"] = scales.get(getattr(self, f"{side}_scale"))
            shapes[f"{side}_mean"] = row if getattr(self, f"{side}_mean") else None
            shapes[f"{side}_matrix"] = (*row, channels) if getattr(self, f"{side}_matrix") else None
            if isinstance(encoding, Codebook) and encoding.learned:
                shapes[f"{side}_centroids"] = (kv_heads, 1 << encoding.bits)
        return {name: shape for name, shape in shapes.items() if shape}

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        spelled = [
            f"{field.name} = {_spell(getattr(self, field.name))}"
            for field in sorted(fields(self), key=lambda field: field.name == "layout")
            if getattr(self, field.name) != field.default
        ]
        return f"#kvq.format<{', '.join(spelled)}>"


def _spell(value: object) -> str:
    if isinstance(value, Encoding | Rotation):
        return f"#kvq.{value}"
    return str(value).lower() if isinstance(value, bool) else str(value)
