"""The caches that a study measures, and the pairs of them that it compares."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvq.accuracy.scores import STOCK
from kvq.calibration import Calibration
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
    resolve_for_any_head,
)

PLAIN_BITS = 16
GRID_BITS = (2, 3, 4, PLAIN_BITS)
_LAYOUT = "soa"
_PLAIN = Float("bf16")


@dataclass(frozen=True)
class Case:
    name: str
    # As `PagedCache` takes it.
    format: Format | str | tuple[str | None, ...]
    boundary_layers: int = 0
    calibration: Calibration | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Comparison:
    question: str
    case: Case
    baseline: Case


def preset(name: str) -> Case:
    return Case(name, name)


def read(path: Path) -> list[Case]:
    """From a JSON object that maps each name to a format, or to a list with one for each layer."""
    try:
        named = json.loads(path.read_bytes(), object_pairs_hook=tuple)
        if not isinstance(named, tuple) or not named:
            raise ValueError(
                f"expected an object of names and formats, got {json.dumps(named):.40}"
            )
        return [_own(name, given) for name, given in named]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _own(name: str, given: object) -> Case:
    is_list = isinstance(given, list)
    for index, each in enumerate(given if isinstance(given, list) else [given]):
        place = f"{name!r}, layer {index}" if is_list else repr(name)
        try:
            if not isinstance(each, str | None if is_list else str):
                raise ValueError(f"expected a preset or a #kvq.format, got {json.dumps(each):.40}")
            if isinstance(each, str):
                resolve_for_any_head(each)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    return Case(name, tuple(given) if isinstance(given, list) else str(given))


def settled(chosen: list[Case], calibration: Calibration | None) -> list[Case]:
    """Each case once. A preset that uses the calibration is also measured without it."""
    cases = []
    for case in dict.fromkeys(chosen):
        cases.append(replace(case, calibration=calibration))
        is_preset = case.format == case.name
        if calibration and is_preset and resolve_for_any_head(case.name).parameter_shapes(1, 64):
            cases.append(replace(case, name=f"{case.name}, uncalibrated"))
    names = [STOCK, *(case.name for case in cases)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"expected a name of its own for each cache, got {twice[0]!r} twice")
    return cases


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
