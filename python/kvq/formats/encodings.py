"""How a row of floats becomes codes and fields."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from kvq.formats._fields import as_f32, check_seed, literal, literals, respell

_FLOAT_BITS = {"bf16": 16, "f16": 16, "f8E4M3FN": 8, "f8E4M3FNUZ": 8}


def _check_bits(bits: int, allowed: tuple[int, ...] = (2, 3, 4)) -> None:
    if bits not in allowed:
        raise ValueError(f"expected bits to be one of {allowed}, got {bits!r}")


def _check_group(group: int | None) -> None:
    if group is not None and group < 1:
        raise ValueError(f"expected a positive group, got {group}")


def _count_groups(group: int, head_dim: int) -> int:
    if head_dim % group:
        raise ValueError(f"expected a head size that is a multiple of {group}, got {head_dim}")
    return head_dim // group


def _code_bytes(bits: int, head_dim: int) -> int:
    if head_dim < 1 or bits * head_dim % 8:
        raise ValueError(f"expected a head size whose {bits}-bit codes fill bytes, got {head_dim}")
    return bits * head_dim // 8


@dataclass(frozen=True)
class Codebook:
    """A row's norm, and the nearest centroid to each element of its direction.

    With `learned`, the ops take each head's centroids as a parameter.
    """

    bits: int
    norm: str = "folded"
    centroids: tuple[float, ...] | None = None
    learned: bool = False

    def __post_init__(self) -> None:
        _check_bits(self.bits)
        respell(self, "norm", ("corrected", "folded", "plain"))
        if self.centroids is None:
            return
        if self.learned:
            raise ValueError("expected either centroids or learned, got both")
        centroids = as_f32(self.centroids)
        object.__setattr__(self, "centroids", centroids)
        ascending = all(-1 <= low < high <= 1 for low, high in pairwise(centroids))
        if len(centroids) != 1 << self.bits or not ascending:
            raise ValueError(
                f"expected {1 << self.bits} strictly ascending centroids within [-1, 1], "
                f"got {literals(centroids)}"
            )

    def section_bytes(self, head_dim: int) -> dict[str, int]:
        return {"codes": _code_bytes(self.bits, head_dim), "norm": 2}

    def __str__(self) -> str:
        own = f", centroids = {literals(self.centroids)}" if self.centroids else ""
        own += ", learned = true" * self.learned
        return f"codebook<bits = {self.bits}, norm = {self.norm}{own}>"


@dataclass(frozen=True)
class Uniform:
    """Equal steps from the least element to the greatest, of a row or of each `group` in it."""

    bits: int
    group: int | None = None

    def __post_init__(self) -> None:
        _check_bits(self.bits, (2, 3, 4, 8))
        _check_group(self.group)

    def section_bytes(self, head_dim: int) -> dict[str, int]:
        fields = 2 * (_count_groups(self.group, head_dim) if self.group else 1)
        return {"codes": _code_bytes(self.bits, head_dim), "scale": fields, "zero": fields}

    def __str__(self) -> str:
        return f"uniform<bits = {self.bits}{f', group = {self.group}' if self.group else ''}>"


@dataclass(frozen=True)
class MXFP4:
    """E2M1 numbers, with one power of two for every 32. Only a store uses the fields."""

    scale_factor: float = 0.156
    round_up: bool = False

    def __post_init__(self) -> None:
        if not np.finfo(np.float32).tiny <= self.scale_factor <= np.finfo(np.float32).max:
            raise ValueError(f"expected a positive, finite scale_factor, got {self.scale_factor}")
        object.__setattr__(self, "scale_factor", float(literal(self.scale_factor)))
        if self.round_up and self.scale_factor != MXFP4.scale_factor:
            raise ValueError("expected either a scale_factor or round_up, got both")

    def section_bytes(self, head_dim: int) -> dict[str, int]:
        return {"codes": _code_bytes(4, head_dim), "scales": _count_groups(32, head_dim)}

    def __str__(self) -> str:
        own = f"<scale_factor = {literal(self.scale_factor)} : f32>"
        return "mxfp4" + ("<round_up = true>" if self.round_up else own * (self != MXFP4()))


@dataclass(frozen=True)
class NVFP4:
    """E2M1 numbers, with an E4M3 scale for every 16. FlashMLA wants the scales `transposed`."""

    transposed: bool = False

    def section_bytes(self, head_dim: int) -> dict[str, int]:
        if self.transposed and (head_dim < 64 or head_dim.bit_count() != 1):
            raise ValueError(
                "expected a head size that is a power of two, at least 64, for transposed scales, "
                f"got {head_dim}"
            )
        return {"codes": _code_bytes(4, head_dim), "scales": _count_groups(16, head_dim)}

    def __str__(self) -> str:
        return "nvfp4" + "<transposed = true>" * self.transposed


@dataclass(frozen=True)
class ScaledFP8:
    """E4M3 numbers, with an f32 scale for each `group`."""

    group: int

    def __post_init__(self) -> None:
        _check_group(self.group)

    def section_bytes(self, head_dim: int) -> dict[str, int]:
        scales = _count_groups(self.group, head_dim)
        return {"codes": _code_bytes(8, head_dim), "scales": 4 * scales}

    def __str__(self) -> str:
        return f"scaled_fp8<group = {self.group}>"


@dataclass(frozen=True)
class Float:
    """Plain numbers. Only the 8-bit types take a scale."""

    type: str
    scale: float = 1

    def __post_init__(self) -> None:
        respell(self, "type", tuple(_FLOAT_BITS))
        object.__setattr__(self, "scale", float(np.float32(self.scale)))
        if not 0 < self.scale < np.inf:
            raise ValueError(f"expected a scale that is positive and finite, got {self.scale}")
        if self.scale != 1 and _FLOAT_BITS[self.type] != 8:
            raise ValueError(f"expected no scale for {self.type}, got {self.scale}")

    def section_bytes(self, head_dim: int) -> dict[str, int]:
        return {"codes": _code_bytes(_FLOAT_BITS[self.type], head_dim)}

    def __str__(self) -> str:
        scale = f", scale = {literal(self.scale)}" if self.scale != 1 else ""
        return f"float<{self.type}{scale}>"


@dataclass(frozen=True)
class QJL:
    """A codebook of one bit less, and the signs of a projection of its residual. For keys only."""

    bits: int
    projection: str = "orthogonal"
    seed: int = 0

    def __post_init__(self) -> None:
        _check_bits(self.bits)
        respell(self, "projection", ("gaussian", "orthogonal", "hadamard"))
        check_seed(self.seed)

    def section_bytes(self, head_dim: int) -> dict[str, int]:
        return {"codes": _code_bytes(self.bits, head_dim), "norm": 2, "residual_norm": 2}

    def __str__(self) -> str:
        return f"qjl<bits = {self.bits}, projection = {self.projection}, seed = {self.seed}>"


@dataclass(frozen=True)
class Octave:
    """Lloyd-Max codes, and a scale that keeps the row's product with itself."""

    bits: int

    def __post_init__(self) -> None:
        _check_bits(self.bits, (3, 4))

    def section_bytes(self, head_dim: int) -> dict[str, int]:
        if head_dim % 64:
            raise ValueError(f"expected a head size that is a multiple of 64, got {head_dim}")
        if self.bits == 4:
            return {"codes": _code_bytes(4, head_dim), "scale": 2}
        return {"codes": _code_bytes(2, head_dim), "scale": 2, "high_bits": head_dim // 8}

    def __str__(self) -> str:
        return f"octave<bits = {self.bits}>"


Encoding = Codebook | Uniform | MXFP4 | NVFP4 | Float | ScaledFP8 | QJL | Octave
