"""A step that stores tokens."""

from dataclasses import dataclass

from e2e.generator.function import rotation_marks, signature
from e2e.generator.rows import ROW_DTYPES, cast, strided
from kvq import reference

SIDES = ("key", "value")


@dataclass(frozen=True)
class Store:
    key: str
    value: str
    key_dtype: str
    value_dtype: str
    quantizes_separately: bool
    stores_keys_as_values: bool

    @classmethod
    def draw(cls, rng, layer, on_gpu):
        spellings = (layer.draw_spelling(rng, side) for side in SIDES)
        drawn = *spellings, *rng.choices(ROW_DTYPES, k=2)
        unusual = rng.random() < 0.4, rng.random() < 0.1
        # A latent's two sides differ in size.
        return cls(*drawn, *(each and not layer.latent for each in unusual))

    def draw_inputs(self, rng, cache):
        slots = cache.take_slots(rng)
        key, value = (
            strided(rng, cache.draw_rows(rng, side, len(slots), dtype))
            for side, dtype in zip(SIDES, (self.key_dtype, self.value_dtype), strict=True)
        )
        own_value = {} if self.stores_keys_as_values else {"value": value}
        return {"key": key, "slots": cast(slots, "i64"), **own_value}

    def emit(self, step, layer, cache):
        f, key, slots = step.function, step.tensor("key"), step.tensor("slots")
        rows = {"key": key, "value": key if self.stores_keys_as_values else step.tensor("value")}
        flags = []
        for side in SIDES:
            spelling = getattr(self, side)
            if spelling == "fused" and not self.quantizes_separately:
                flags.append(f"rotate_{side}")
            elif spelling != "absent":
                rows[side] = f.rotate(rows[side], layer.rotation(side))
            if self.quantizes_separately:
                codes = step.codes_type("key", getattr(layer.format, side))
                rows[side] = f.unary("quantize", rows[side], codes)
        flags.append(rotation_marks(key=self.key, value=self.value))
        name = "cache_write" if self.quantizes_separately else "store"
        return emit_write(f, name, *rows.values(), cache, slots, flags)

    def check(self, cache, tensors):
        before = cache.expected.copy()
        cache.adopt(tensors["slots"])
        rows = tensors["key"], tensors.get("value", tensors["key"])
        spelled = cache.layer.as_spelled(key=self.key, value=self.value)
        assert not reference.store_mismatches(
            spelled, *rows, tensors["slots"], before=before, after=cache.expected
        )


def emit_write(function, name, key, value, cache, slots, flags=()):
    operands = f"{key.name}, {value.name} into {cache.name}[{slots.name}]"
    types = signature([key, value, cache, slots], [cache.type])
    return function.op(f"kvq.{name} {operands} {' '.join(flags)} : {types}", cache.type)
