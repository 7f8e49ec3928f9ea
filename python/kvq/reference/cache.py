"""Where a slot's bytes lie in a paged cache, and what a store does to them."""

import numpy as np

from kvq.formats import Format
from kvq.reference.bits import Fields
from kvq.reference.side import side_codec
from kvq.tensors import Array


class CacheCodec:
    """A format at one head size. Its fields are `k_` and `v_` before the encodings' parts."""

    def __init__(self, cache_format: Format, head_dim: int) -> None:
        self._layout = cache_format.layout
        self._sides = {
            "k_": side_codec(cache_format.key, cache_format.key_rotation, head_dim),
            "v_": side_codec(cache_format.value, cache_format.value_rotation, head_dim),
        }
        self.field_bytes = {
            prefix + name: width
            for prefix, side in self._sides.items()
            for name, width in side.part_bytes.items()
        }

    def encode(self, key: Array, value: Array) -> Fields:
        return {
            prefix + name: field
            for (prefix, side), rows in zip(self._sides.items(), (key, value), strict=True)
            for name, field in side.encode(rows).items()
        }

    def decode(self, fields: Fields) -> tuple[Array, Array]:
        key, value = (side.decode(_under(prefix, fields)) for prefix, side in self._sides.items())
        return key, value

    def faults(self, key: Array, value: Array, stored: Fields) -> dict[str, Array]:
        """For each field, which of the stored elements no rounding can explain."""
        return {
            prefix + name: wrong
            for (prefix, side), rows in zip(self._sides.items(), (key, value), strict=True)
            for name, wrong in side.faults(rows, _under(prefix, stored)).items()
        }

    def fields(self, cache: Array) -> Fields:
        """Views of a cache's fields, each [blocks, BS, Hk, bytes]."""
        blocks, size, heads, slot_bytes = cache.shape
        widths = self.field_bytes
        if slot_bytes != sum(widths.values()):
            raise ValueError(f"expected slots of {sum(widths.values())} bytes, got {slot_bytes}")
        if self._layout == "aos":
            return _split(cache, widths)

        codes = {name: width for name, width in widths.items() if name.endswith("_codes")}
        rows = {name: width * size for name, width in widths.items() if name not in codes}
        flat = np.reshape(cache, (blocks, -1), copy=False)
        front, back = np.split(flat, [size * heads * sum(codes.values())], axis=1)
        views = _split(front.reshape(blocks, size, heads, -1), codes)
        for name, row in _split(back.reshape(blocks, heads, sum(rows.values())), rows).items():
            views[name] = row.reshape(blocks, heads, size, -1).swapaxes(1, 2)
        return views

    def read(self, cache: Array, slots: Array) -> Fields:
        """Copies of the slots' fields, each [slots, Hk, bytes]."""
        index = np.divmod(slots, cache.shape[1])
        return {name: view[index] for name, view in self.fields(cache).items()}

    def write(self, cache: Array, slots: Array, fields: Fields) -> None:
        index = np.divmod(slots, cache.shape[1])
        for name, view in self.fields(cache).items():
            view[index] = fields[name]


def _under(prefix: str, fields: Fields) -> Fields:
    return {name.removeprefix(prefix): fields[name] for name in fields if name.startswith(prefix)}


def _split(array: Array, widths: dict[str, int]) -> Fields:
    parts = np.split(array, np.cumsum(list(widths.values()), dtype=int), axis=-1)
    return dict(zip(widths, parts[:-1], strict=True))


def _stored_tokens(slots: Array, cache: Array) -> Array:
    return np.flatnonzero((slots >= 0) & (slots < cache.shape[0] * cache.shape[1]))


def load(cache_format: Format, head_dim: int, cache: Array, slots: Array) -> tuple[Array, Array]:
    """The keys and values [slots, Hk, D] that the slots decode to, rotated back."""
    codec = CacheCodec(cache_format, head_dim)
    return codec.decode(codec.read(cache, slots))


def store(cache_format: Format, key: Array, value: Array, slots: Array, cache: Array) -> None:
    """Writes tokens into `cache`, skipping those whose slot lies outside it."""
    codec = CacheCodec(cache_format, key.shape[-1])
    tokens = _stored_tokens(slots, cache)
    codec.write(cache, slots[tokens], codec.encode(key[tokens], value[tokens]))


def store_mismatches(
    cache_format: Format,
    key: Array,
    value: Array,
    slots: Array,
    *,
    before: Array,
    after: Array,
) -> list[str]:
    """Describes each way in which `after` is not `before` with the tokens stored."""
    codec = CacheCodec(cache_format, key.shape[-1])
    tokens = _stored_tokens(slots, after)
    stored = codec.read(after, slots[tokens])
    mismatches = []
    for name, wrong in codec.faults(key[tokens], value[tokens], stored).items():
        if wrong.any():
            token, head, element = np.argwhere(wrong)[0]
            mismatches.append(
                f"{name}: {wrong.sum()} of {wrong.size} are wrong, the first at "
                f"token {tokens[token]}, head {head}, element {element}"
            )
    expected = before.copy()
    codec.write(expected, slots[tokens], stored)
    if len(strays := np.argwhere(expected != after)):
        mismatches.append(
            f"{len(strays)} bytes outside the slots changed, the first at {strays[0]}"
        )
    return mismatches
