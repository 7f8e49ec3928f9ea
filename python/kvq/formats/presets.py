"""The formats that have a name, as the fields of a Format."""

from typing import Any

import numpy as np

from kvq.formats.encodings import (
    MXFP4,
    NVFP4,
    Codebook,
    Encoding,
    Float,
    Octave,
    ScaledFP8,
    Uniform,
)
from kvq.formats.parts import Part, Parts
from kvq.formats.rotations import Hadamard, NoRotation, Rotation

PRESETS = (
    "turboquant_4bit_nc",
    "turboquant_k3v4_nc",
    "turboquant_3bit_nc",
    "turboquant_k8v4",
    "ultraquant_4bit",
    "bf16",
    "f16",
    "fp8",
    "fp8_fnuz",
    "kvq_4bit",
    "kvq_3bit",
    "ultraquant_4bit_wide",
    "octave_k3v4",
    "octave_k3v3",
    "octave_k3v3_compact",
)
# vLLM's caches for MLA. Each of `PRESETS` has a latent form too.
LATENT_PRESETS = ("fp8_ds_mla", "nvfp4_ds_mla", "mxfp4_mla")
_OCTAVE_BLOCK = 64
_OCTAVE_SIZES = (64, 128, 256, 512)


def latent_fields_of(name: str, layout: str, channels: int | None) -> dict[str, Any]:
    bf16, is_aos = Float("bf16"), layout == "aos"
    if name == "fp8_ds_mla":
        return {"key": bf16, "value": ScaledFP8(128)}
    if name == "nvfp4_ds_mla":
        return {"key": Float("f8E4M3FN"), "value": NVFP4(transposed=True), "fields_last": is_aos}
    if name == "mxfp4_mla":
        return {"key": bf16, "value": MXFP4(round_up=True)}
    usual = fields_of(name, "soa", channels, None)
    if isinstance(usual["value"], Float):
        return usual
    side = "value" if isinstance(usual["key"], Parts) else "key"
    fields: dict[str, Any] = {key: usual[key] for key in ("raw_first", "raw_last") if key in usual}
    fields |= {key.replace(side, "value"): usual[key] for key in usual if key.startswith(side)}
    return fields | {"key": bf16} | ({"fields_last": True, "slot_alignment": 16} if is_aos else {})


def fields_of(
    name: str, layout: str, head_dim: int | None, rope_channels: int | None
) -> dict[str, Any]:
    if name.startswith("octave"):
        return _octave(name, layout, head_dim or 0, rope_channels or 0)
    if name.startswith("kvq"):
        return _calibrated(int(name[4]), None if rope_channels == head_dim else rope_channels)
    norm = "folded" if layout == "soa" else "corrected"
    fp8, fnuz, wide = Float("f8E4M3FN"), Float("f8E4M3FNUZ"), MXFP4(0.2)
    sides: dict[str, tuple[Encoding, Encoding, Rotation]] = {
        "turboquant_4bit_nc": (Codebook(4, norm), Uniform(4), Hadamard()),
        "turboquant_k3v4_nc": (Codebook(3, norm), Uniform(4), Hadamard()),
        "turboquant_3bit_nc": (Codebook(3, norm), Uniform(3), Hadamard()),
        "turboquant_k8v4": (fp8, Uniform(4), NoRotation()),
        "ultraquant_4bit": (MXFP4(), MXFP4(), Hadamard()),
        "ultraquant_4bit_wide": (wide, wide, Hadamard()),
        "bf16": (Float("bf16"), Float("bf16"), NoRotation()),
        "f16": (Float("f16"), Float("f16"), NoRotation()),
        "fp8": (fp8, fp8, NoRotation()),
        "fp8_fnuz": (fnuz, fnuz, NoRotation()),
    }
    return dict(zip(("key", "value", "key_rotation"), sides[name], strict=True))


def _calibrated(bits: int, rope_channels: int | None) -> dict[str, Any]:
    return {
        "key": Codebook(bits),
        "value": Uniform(bits) if bits == 4 else Codebook(bits),
        **dict.fromkeys(("key_rotation", "value_rotation"), Hadamard()),
        **dict.fromkeys(("key_scale", "value_scale"), "per_channel"),
        **dict.fromkeys(("key_mean", "value_mean"), True),
        "rope": "halves",
        "rope_channels": rope_channels,
        "raw_first": 4,
        "raw_last": 32,
    }


def _octave(name: str, layout: str, head_dim: int, rope_channels: int) -> dict[str, Any]:
    is_compact = name.endswith("compact")
    sizes = _OCTAVE_SIZES if is_compact else tuple(sorted((*_OCTAVE_SIZES, 192, 320, 448)))
    if head_dim not in sizes or rope_channels % _OCTAVE_BLOCK or rope_channels > head_dim:
        raise ValueError(
            f"expected {name} to have a head_dim among {sizes}, and rope_channels that are a "
            f"multiple of {_OCTAVE_BLOCK} within it, got {head_dim} and {rope_channels}"
        )
    # What PyTorch's generator, a Mersenne Twister, draws from Octave's seed.
    draws = np.random.RandomState(0x5E17).randint(0, 2**32, head_dim, np.uint32)
    signs = "".join("+-"[draw % 2] for draw in draws)
    block = head_dim if is_compact else _OCTAVE_BLOCK
    wide = 0 if is_compact else rope_channels or head_dim
    parts = [
        Part(block, Octave(4 if at < wide else 3), Hadamard(None, signs[at : at + block], True))
        for at in range(0, head_dim, block)
    ]
    fields: dict[str, Any] = {
        "key": Parts(parts) if parts[1:] else parts[0].encoding,
        "key_rotation": NoRotation() if parts[1:] else parts[0].rotation,
        "value": Octave(int(name.removesuffix("_compact")[-1])),
        "value_rotation": Hadamard(None, signs, True),
    }
    if layout == "aos":
        fields |= {"fields_last": True, "slot_alignment": 4 if is_compact else 8}
    return fields
