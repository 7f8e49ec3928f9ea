"""Steps of the ops on rows."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from e2e import covering_set as axes
from e2e.generator.attend import assert_close
from e2e.generator.function import signature
from e2e.generator.layer import has_hadamard
from e2e.generator.rows import ROW_DTYPES, cast, numpy_rng, strided
from e2e.generator.store import SIDES, emit_write
from kvq import reference
from kvq.formats import Rotation
from kvq.reference.part import part_codec
from kvq.reference.rotations import rotation_codec

F32_SUM_ERROR = 1e-5


def assert_rounded(actual, expected):
    """Each row is the reference's, computed in f32 and rounded once."""
    bound = F32_SUM_ERROR + float(ml_dtypes.finfo(actual.dtype).eps) / 2
    for token, rows in enumerate(zip(actual, expected, strict=True)):
        assert_close(*rows, bound, f"token {token}")


def emit_read(step, layer, cache, name):
    slots = step.tensor(name)
    types = [step.codes_type(name, getattr(layer.format, side), layer) for side in SIDES]
    text = f"kvq.cache_read {cache.name}[{slots.name}] : {signature([cache, slots], types)}"
    return step.function.op(text, *types)


def read_fields(cache, slots):
    """Zeros for a slot outside the cache."""
    codec = reference.CacheCodec(cache.layer.format, cache.layer.head_dim)
    fields = codec.read(cache.expected, np.where(cache.holds(slots), slots, 0))
    return codec, {name: f * cache.holds(slots)[:, None, None] for name, f in fields.items()}


def bytes_of(fields, side):
    return np.concatenate([f for name, f in fields.items() if name.startswith(side[0])], axis=-1)


def unrotated_keys(cache, codes):
    """The keys' codec without their rotation, and the parts of these rows of bytes."""
    plain = cache.layer.as_spelled(key="absent")
    codec = part_codec(plain.parts(cache.layer.head_dim)[0])
    parts = np.split(codes, np.cumsum(list(codec.section_bytes.values()))[:-1], axis=-1)
    return codec, dict(zip(codec.section_bytes, map(np.ascontiguousarray, parts), strict=True))


def draw_readable_slots(rng, cache, count):
    choices = [*cache.live[:200], *cache.with_outside_slots(rng, np.array([-1]))]
    return cast(np.array(rng.choices(choices, k=count), np.int64), "i64")


@dataclass(frozen=True)
class _OfOneDtype:
    """A step whose only choice is the type of its rows."""

    dtype: str

    @classmethod
    def draw(cls, rng, layer, on_gpu):
        return cls(rng.choice(ROW_DTYPES))


class Read(_OfOneDtype):
    """Reads, decodes and rotates back."""

    def draw_inputs(self, rng, cache):
        return {"slots": draw_readable_slots(rng, cache, rng.randint(0, 20))}

    def emit(self, step, layer, cache):
        f = step.function
        extents = f.extents((*step.shape("slots"), layer.kv_heads, layer.head_dim))
        for side, codes in zip(SIDES, emit_read(step, layer, cache, "slots"), strict=True):
            rotates = str(layer.rotation(side)) != "none"
            dtype = "f32" if rotates else self.dtype
            rows = f.unary("dequantize", codes, f"tensor<{extents}x{dtype}>")
            if rotates:
                rows = f.rotate(rows, layer.rotation(side), self.dtype, inverse=True)
            step.give(side, rows)
        return cache

    def check(self, cache, tensors):
        codec, fields = read_fields(cache, tensors["slots"])
        for side, expected in zip(SIDES, codec.decode(fields), strict=True):
            assert_rounded(tensors[side], expected)


class Load(Read):
    def emit(self, step, layer, cache):
        f, slots = step.function, step.tensor("slots")
        extents = f.extents((*step.shape("slots"), layer.kv_heads, layer.head_dim))
        types = [f"tensor<{extents}x{self.dtype}>"] * 2
        text = f"kvq.load {cache.name}[{slots.name}] : {signature([cache, slots], types)}"
        for side, rows in zip(SIDES, f.op(text, *types), strict=True):
            step.give(side, rows)
        return cache

    def check(self, cache, tensors):
        is_past = tensors["slots"] >= cache.slots
        assert all(np.isnan(tensors[side][is_past]).all() for side in SIDES)
        super().check(cache, {name: rows[~is_past] for name, rows in tensors.items()})


class ReadCodes(Read):
    def emit(self, step, layer, cache):
        for side, codes in zip(SIDES, emit_read(step, layer, cache, "slots"), strict=True):
            step.give(side, codes)
        return cache

    def check(self, cache, tensors):
        _, fields = read_fields(cache, tensors["slots"])
        for side in SIDES:
            np.testing.assert_array_equal(tensors[side], bytes_of(fields, side))


class WriteCodes(_OfOneDtype):
    def draw_inputs(self, rng, cache):
        slots = cache.take_slots(rng)
        _, fields = read_fields(cache, draw_readable_slots(rng, cache, len(slots)))
        rows = {side: cast(bytes_of(fields, side), "u8") for side in SIDES}
        return rows | {"slots": cast(slots, "i64")}

    def emit(self, step, layer, cache):
        codes = (step.codes(side, getattr(layer.format, side), layer) for side in SIDES)
        return emit_write(step.function, "cache_write", *codes, cache, step.tensor("slots"))

    def check(self, cache, tensors):
        codec, fields = read_fields(cache, tensors["slots"])
        fields = dict(sorted(fields.items(), key=lambda item: item[0][0]))
        rows = np.concatenate([tensors[side] for side in SIDES], axis=-1)
        parts = np.split(rows, np.cumsum([f.shape[-1] for f in fields.values()])[:-1], axis=-1)
        kept = cache.holds(tensors["slots"])
        given = {name: part[kept] for name, part in zip(fields, parts, strict=True)}
        codec.write(cache.expected, tensors["slots"][kept], given)


class Dequantize(_OfOneDtype):
    def draw_inputs(self, rng, cache):
        _, fields = read_fields(cache, draw_readable_slots(rng, cache, rng.randint(0, 9)))
        return {"codes": cast(bytes_of(fields, "key"), "u8")}

    def emit(self, step, layer, cache):
        f, codes = step.function, step.codes("codes", layer.format.key, layer)
        extents = f.extents((*step.shape("codes")[:2], layer.head_dim))
        step.give("rows", f.unary("dequantize", codes, f"tensor<{extents}x{self.dtype}>"))
        return cache

    def check(self, cache, tensors):
        codec, stored = unrotated_keys(cache, tensors["codes"])
        assert_rounded(tensors["rows"], codec.decode(stored))


@dataclass(frozen=True)
class Copy:
    """Moves bytes between slots, which may overlap."""

    @classmethod
    def draw(cls, rng, layer, on_gpu):
        return cls()

    def draw_inputs(self, rng, cache):
        slots = cache.take_slots(rng)
        return {"sources": draw_readable_slots(rng, cache, len(slots)), "slots": cast(slots, "i64")}

    def emit(self, step, layer, cache):
        codes = emit_read(step, layer, cache, "sources")
        return emit_write(step.function, "cache_write", *codes, cache, step.tensor("slots"))

    def check(self, cache, tensors):
        codec, fields = read_fields(cache, tensors["sources"])
        kept = cache.holds(tensors["slots"])
        codec.write(cache.expected, tensors["slots"][kept], {n: f[kept] for n, f in fields.items()})


class Quantize(_OfOneDtype):
    """Encodes keys, and gives their bytes."""

    def draw_inputs(self, rng, cache):
        return {
            "rows": strided(rng, cache.keys.draw(rng, cache.rows(rng.randint(0, 9)), self.dtype))
        }

    def emit(self, step, layer, cache):
        codes = step.codes_type("rows", layer.format.key)
        step.give("codes", step.function.unary("quantize", step.tensor("rows"), codes))
        return cache

    def check(self, cache, tensors):
        codec, stored = unrotated_keys(cache, tensors["codes"])
        assert not [name for name, at in codec.faults(tensors["rows"], stored).items() if at.any()]


@dataclass(frozen=True)
class Rotate:
    """One rotation on a GPU. On the cpu, three in a row, of which neighbours may cancel."""

    chain: tuple[tuple[Rotation, bool], ...]
    input_dtype: str
    output_dtype: str

    @classmethod
    def draw(cls, rng, layer, on_gpu):
        hadamards = ("hadamard", "signed") * has_hadamard(layer.head_dim)
        kinds = rng.choices(("seeded", "supplied", *hadamards), k=2)
        pool = [axes.rotation_of_kind(rng, kind, layer.head_dim) for kind in kinds]
        chain = tuple((rng.choice(pool), rng.random() < 0.5) for _ in range(1 if on_gpu else 3))
        return cls(chain, *rng.choices(ROW_DTYPES, k=2))

    def draw_inputs(self, rng, cache):
        rows = cache.keys.draw(rng, cache.rows(rng.randint(0, 9)), self.input_dtype)
        return {"rows": strided(rng, rows)}

    def emit(self, step, layer, cache):
        rows = step.tensor("rows")
        dtypes = ("f32", "f32", self.output_dtype)[-len(self.chain) :]
        for (rotation, inverse), dtype in zip(self.chain, dtypes, strict=True):
            rows = step.function.rotate(rows, rotation, dtype, inverse)
        step.give("rotated", rows)
        return cache

    def check(self, cache, tensors):
        expected = tensors["rows"].astype(np.float64)
        for rotation, inverse in self.chain:
            matrix = rotation_codec(rotation, cache.layer.head_dim).matrix
            expected = expected @ (matrix if inverse else matrix.T)
        assert_rounded(tensors["rotated"], expected)


class Merge(_OfOneDtype):
    """Merges two parts, of which an empty one holds NaN."""

    def draw_inputs(self, rng, cache):
        numbers, shape, tensors = numpy_rng(rng), cache.rows(rng.randint(0, 9)), {}
        for part in ("lhs", "rhs"):
            empty = numbers.random(shape[:2]) < 0.3
            lse = numbers.normal(0, rng.choice((1, 10)), shape[:2])
            tensors[part] = cache.values.draw(rng, shape, self.dtype)
            tensors[part][empty] = np.nan
            tensors[f"{part}_lse"] = cast(
                np.where(empty, rng.choice((-np.inf, np.inf)), lse), "f32"
            )
        return tensors

    def emit(self, step, layer, cache):
        parts = [(step.tensor(part), step.tensor(f"{part}_lse")) for part in ("lhs", "rhs")]
        types = [value.type for value in parts[0]]
        operands = ", ".join(f"({rows.name}, {lse.name})" for rows, lse in parts)
        results = step.function.op(f"kvq.merge_attention {operands} : {', '.join(types)}", *types)
        for name, value in zip(("output", "lse"), results, strict=True):
            step.give(name, value)
        return cache

    def check(self, cache, tensors):
        lses = np.stack([tensors["lhs_lse"], tensors["rhs_lse"]]).astype(np.float64)
        lses[np.isinf(lses)] = -np.inf
        rows = np.stack([tensors["lhs"], tensors["rhs"]]).astype(np.float64)
        lse = np.logaddexp(*lses)
        weights = np.exp(lses - np.where(np.isinf(lse), 0, lse))
        assert_rounded(tensors["output"], (weights[..., None] * np.nan_to_num(rows)).sum(axis=0))
        np.testing.assert_allclose(tensors["lse"], lse, rtol=0, atol=F32_SUM_ERROR)
