"""Where a slot's bytes lie in a paged cache, and what a store does to them."""

import numpy as np

from kvq.formats import Format
from kvq.reference.common import Array, Fields
from kvq.reference.turboquant import TurboQuant
from kvq.reference.ultraquant import UltraQuant

PRESETS = ("turboquant_4bit_nc", "ultraquant_4bit")
LAYOUTS = ("aos", "soa")
HEAD_DIMS = (64, 128, 256)


class CacheCodec:
    def __init__(self, cache_format: Format, head_dim: int) -> None:
        layout = cache_format.layout
        preset = {Format.preset(name, layout): name for name in PRESETS}.get(cache_format)
        if preset is None or head_dim not in HEAD_DIMS:
            raise ValueError(f"expected {PRESETS} at {HEAD_DIMS}, got {cache_format} at {head_dim}")
        self.layout = layout
        self.codec: TurboQuant | UltraQuant = (
            UltraQuant(head_dim) if preset == "ultraquant_4bit" else TurboQuant(head_dim, layout)
        )
        self.slot_bytes = sum(self.codec.field_bytes.values())

    def fields(self, cache: Array) -> Fields:
        """Views of a cache's fields, each [blocks, BS, Hk, bytes]."""
        blocks, size, heads, slot_bytes = cache.shape
        if slot_bytes != self.slot_bytes:
            raise ValueError(f"expected slots of {self.slot_bytes} bytes, got {slot_bytes}")
        widths = self.codec.field_bytes
        if self.layout == "aos":
            return _split(cache, widths)

        codes = {name: width for name, width in widths.items() if name.endswith("_codes")}
        rows = {name: width * size for name, width in widths.items() if name not in codes}
        flat = np.reshape(cache, (blocks, -1), copy=False)
        front, back = np.split(flat, [size * heads * sum(codes.values())], axis=1)
        views = _split(front.reshape(blocks, size, heads, -1), codes)
        for name, row in _split(back.reshape(blocks, heads, -1), rows).items():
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


def _split(array: Array, widths: dict[str, int]) -> Fields:
    parts = np.split(array, np.cumsum(list(widths.values()))[:-1], axis=-1)
    return dict(zip(widths, parts, strict=True))


def _stored_tokens(slots: Array, cache: Array) -> Array:
    return np.flatnonzero((slots >= 0) & (slots < cache.shape[0] * cache.shape[1]))


def load(cache_format: Format, head_dim: int, cache: Array, slots: Array) -> tuple[Array, Array]:
    """The keys and values [slots, Hk, D] that the slots decode to, rotated back."""
    codec = CacheCodec(cache_format, head_dim)
    return codec.codec.decode(codec.read(cache, slots))


def store(cache_format: Format, key: Array, value: Array, slots: Array, cache: Array) -> None:
    """Writes tokens into `cache`, skipping those whose slot lies outside it."""
    codec = CacheCodec(cache_format, key.shape[-1])
    tokens = _stored_tokens(slots, cache)
    codec.write(cache, slots[tokens], codec.codec.encode(key[tokens], value[tokens]))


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
    for name, wrong in codec.codec.faults(key[tokens], value[tokens], stored).items():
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
