"""Where a slot's bytes lie in a paged cache, and what a store does to them."""

import numpy as np

from kvq.formats import Format
from kvq.reference.bits import Fields
from kvq.reference.parameters import Parameters, Standardizer, check
from kvq.reference.part import CodecOfEachHead, PartCodec, part_codec
from kvq.tensors import Array


class CacheCodec:
    """A format at one head size, with the parameters that it declares.

    Its fields are `k_` and `v_` before the encodings' sections, and `k1_` for a key's second part.
    """

    def __init__(
        self,
        cache_format: Format,
        head_dim: int,
        value_dim: int | None = None,
        **parameters: Array | None,
    ) -> None:
        check(cache_format, parameters)
        self._format, self._slot_bytes = cache_format, cache_format.slot_bytes(head_dim, value_dim)
        *key_parts, value = cache_format.parts(head_dim, value_dim)
        prefixes = [f"k{index or ''}_" for index in range(len(key_parts))]
        self._parts: dict[str, PartCodec | CodecOfEachHead] = {}
        for prefix, part in zip([*prefixes, "v_"], [*key_parts, value], strict=True):
            side = "value" if prefix == "v_" else "key"
            own = parameters.get(f"{side}_matrix"), parameters.get(f"{side}_centroids")
            is_shared = own[0] is None and own[1] is None
            self._parts[prefix] = part_codec(part) if is_shared else CodecOfEachHead(part, *own)
        self._part_starts = np.cumsum([part.channels for part in key_parts])[:-1]
        self._key, self._value = (
            Standardizer(cache_format, side, parameters) for side in ("key", "value")
        )
        self._sides = "vk" if cache_format.latent else "kv"
        self.field_bytes = {
            prefix + name: width
            for prefix in sorted(self._parts, key=lambda prefix: self._sides.index(prefix[0]))
            for name, width in self._parts[prefix].section_bytes.items()
        }

    def _rows_of_parts(self, key: Array, value: Array) -> list[Array]:
        keys = np.split(self._key.apply(key), self._part_starts, axis=-1)
        return [*keys[: len(self._parts) - 1], self._value.apply(value)]

    def encode(self, key: Array, value: Array) -> Fields:
        parts = zip(self._parts.items(), self._rows_of_parts(key, value), strict=True)
        return {
            prefix + name: field
            for (prefix, part), rows in parts
            for name, field in part.encode(rows).items()
        }

    def decode(self, fields: Fields) -> tuple[Array, Array]:
        *keys, value = (part.decode(_under(prefix, fields)) for prefix, part in self._parts.items())
        return self._key.undo(np.concatenate([value[..., :0], *keys], -1)), self._value.undo(value)

    def faults(self, key: Array, value: Array, stored: Fields) -> dict[str, Array]:
        """For each field, which of the stored elements no rounding can explain."""
        parts = zip(self._parts.items(), self._rows_of_parts(key, value), strict=True)
        return {
            prefix + name: wrong
            for (prefix, part), rows in parts
            for name, wrong in part.faults(rows, _under(prefix, stored)).items()
        }

    def fields(self, cache: Array) -> Fields:
        """Views of a cache's fields, each [blocks, BS, Hk, bytes]."""
        blocks, size, heads, slot_bytes = cache.shape
        widths = self.field_bytes
        if slot_bytes != self._slot_bytes:
            raise ValueError(f"expected slots of {self._slot_bytes} bytes, got {slot_bytes}")
        codes = {name: width for name, width in widths.items() if name.endswith(("codes", "bits"))}
        if self._format.fields_last:
            order = sorted(codes, key=lambda name: (self._sides.index(name[0]), "bits" in name))
            widths = {name: widths[name] for name in [*order, *widths]}
        if self._format.layout == "aos":
            return _split(cache, widths)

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


def _of_tokens(parameters: Parameters, tokens: Array) -> Parameters:
    positions = parameters.get("positions")
    return parameters if positions is None else {**parameters, "positions": positions[tokens]}


def _under(prefix: str, fields: Fields) -> Fields:
    return {name.removeprefix(prefix): fields[name] for name in fields if name.startswith(prefix)}


def _split(array: Array, widths: dict[str, int]) -> Fields:
    parts = np.split(array, np.cumsum(list(widths.values()), dtype=int), axis=-1)
    return dict(zip(widths, parts[:-1], strict=True))


def _stored_tokens(slots: Array, cache: Array) -> Array:
    return np.flatnonzero((slots >= 0) & (slots < cache.shape[0] * cache.shape[1]))


def _codec_for(cache_format: Format, key: Array, value: Array, own: Parameters) -> CacheCodec:
    head_dim = cache_format.head_dim(key.shape[-1], value.shape[-1])
    return CacheCodec(cache_format, head_dim, value.shape[-1], **own)


def load(
    cache_format: Format,
    head_dim: int,
    cache: Array,
    slots: Array,
    value_dim: int | None = None,
    **parameters: Array | None,
) -> tuple[Array, Array]:
    """The keys and values [slots, Hk, D] that the slots decode to, rotated back.

    Here and below, `parameters` are those that the format declares, by their names.
    """
    codec = CacheCodec(cache_format, head_dim, value_dim, **parameters)
    return codec.decode(codec.read(cache, slots))


def store(
    cache_format: Format,
    key: Array,
    value: Array,
    slots: Array,
    cache: Array,
    **parameters: Array | None,
) -> None:
    """Writes tokens into `cache`, skipping those whose slot lies outside it."""
    tokens = _stored_tokens(slots, cache)
    own = _of_tokens(parameters, tokens)
    codec = _codec_for(cache_format, key, value, own)
    codec.write(cache, slots[tokens], codec.encode(key[tokens], value[tokens]))


def store_mismatches(
    cache_format: Format,
    key: Array,
    value: Array,
    slots: Array,
    *,
    before: Array,
    after: Array,
    **parameters: Array | None,
) -> list[str]:
    """Describes each way in which `after` is not `before` with the tokens stored."""
    tokens = _stored_tokens(slots, after)
    own = _of_tokens(parameters, tokens)
    codec = _codec_for(cache_format, key, value, own)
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
