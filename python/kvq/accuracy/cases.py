"""The caches that a study measures, and the pairs of them that it compares."""

from dataclasses import dataclass

from kvq.formats import (
    QJL,
    Codebook,
    Encoding,
    Float,
    Format,
    Hadamard,
    NoRotation,
    Orthogonal,
    Rotation,
    Uniform,
)

PLAIN_BITS = 16
GRID_BITS = (2, 3, 4, PLAIN_BITS)
_LAYOUT = "soa"
_PLAIN = Float("bf16")


@dataclass(frozen=True)
class Case:
    name: str
    format: Format
    boundary_layers: int = 0


@dataclass(frozen=True)
class Comparison:
    question: str
    case: Case
    baseline: Case


def preset(name: str) -> Case:
    return Case(name, Format.preset(name, _LAYOUT))


def cell(key_bits: int, value_bits: int) -> Case:
    """TurboQuant at those widths, where 16 bits is plain BF16."""
    value = _PLAIN if value_bits == PLAIN_BITS else Uniform(value_bits)
    if key_bits == PLAIN_BITS:
        cache_format = Format(_PLAIN, value, _LAYOUT)
    else:
        cache_format = Format(Codebook(key_bits), value, _LAYOUT, Hadamard())
    return Case(f"K{key_bits} V{value_bits}", cache_format)


def grid() -> list[Case]:
    return [cell(key_bits, value_bits) for key_bits in GRID_BITS for value_bits in GRID_BITS]


def _keys(label: str, key: Encoding, rotation: Rotation) -> Case:
    return Case(f"K4 V16, {label}", Format(key, _PLAIN, _LAYOUT, rotation))


def _rotated_values(bits: int) -> Case:
    cache_format = Format(_PLAIN, Uniform(bits), _LAYOUT, value_rotation=Hadamard())
    return Case(f"K16 V{bits}, V rotated", cache_format)


def findings() -> list[Comparison]:
    """AMD's findings. Where one concerns keys or values alone, the other side stays plain."""
    narrow = GRID_BITS[:-1]
    keys, both = cell(4, PLAIN_BITS), cell(4, 4)
    rotations = [
        *(_keys(f"random rotation {seed}", Codebook(4), Orthogonal(seed)) for seed in (1, 2)),
        _keys("no rotation", Codebook(4), NoRotation()),
    ]
    return [
        *(Comparison("Keys or values", cell(b, PLAIN_BITS), cell(PLAIN_BITS, b)) for b in narrow),
        *(Comparison("Rotating V", _rotated_values(b), cell(PLAIN_BITS, b)) for b in narrow),
        *(Comparison("Rotating K", case, keys) for case in rotations),
        Comparison("QJL", _keys("QJL", QJL(4), Hadamard()), keys),
        Comparison("Boundary layers", Case("K4 V4, 2 boundary layers", both.format, 2), both),
        Comparison("UltraQuant", preset("ultraquant_4bit"), both),
    ]
