"""A cache's type, and a state of that cache with sequences in it."""

from dataclasses import dataclass, replace

import numpy as np

from e2e import covering_set as axes
from e2e.batch_edits import padded
from e2e.generator.rows import Distribution, head_major, numpy_rng
from kvq import aligned_full, reference
from kvq.formats import (
    LATENT_PRESETS,
    LAYOUTS,
    MXFP4,
    NVFP4,
    PRESETS,
    Float,
    Format,
    NoRotation,
    ScaledFP8,
)

# These keep the emulator's work small.
MOST_ELEMENTS = 300_000
MOST_BLOCK_ELEMENTS = 500_000
# test_calibrated.py has those that take parameters, or fit only some head sizes.
PLAIN_PRESETS = [name for name in PRESETS if not name.startswith(("kvq", "octave"))]


def _draw_format(rng, head_dim):
    layout = rng.choice(LAYOUTS)
    if rng.random() < 0.45:
        # The 4-bit ones have lowerings of their own.
        names = (*PLAIN_PRESETS, *("turboquant_4bit_nc", "ultraquant_4bit", "ultraquant_4bit") * 2)
        return Format.preset(rng.choice(names), layout)
    key, value = rng.choice(axes.key_encodings(rng)), rng.choice(axes.value_encodings(rng))
    kinds = rng.choices(axes.ROTATIONS, (4, 4, 2, 1, 1), k=2)
    return Format(key, value, layout, *(axes.rotation_of_kind(rng, k, head_dim) for k in kinds))


def _draw_grouped(rng, channels):
    """For a multiple of 64 channels."""
    transposed = NVFP4(transposed=channels.bit_count() == 1)
    return rng.choice((NVFP4(), transposed, ScaledFP8(64), MXFP4(round_up=True)))


def _draw_latent_format(rng, latent, rope):
    layout = rng.choice(LAYOUTS)
    if rng.random() < 0.4 and latent in (128, 256, 512):
        return Format.preset(rng.choice((*PLAIN_PRESETS, *LATENT_PRESETS)), layout, latent=True)
    value = rng.choice((_draw_grouped(rng, latent), *rng.sample(axes.value_encodings(rng), 2)))
    key = Float(rng.choice(("bf16", "bf16", "f16", "f8E4M3FN")))
    kinds = rng.choice(("none", "none", "hadamard")), rng.choice(axes.ROTATIONS[:4])
    rotations = map(
        axes.rotation_of_kind, (rng, rng), kinds if rope else ("none", kinds[1]), (rope, latent)
    )
    return Format(key, value, layout, *rotations, latent=True)


def has_hadamard(head_dim):
    return head_dim % 16 == 0 or head_dim.bit_count() == 1


def _suits(parts, head_dim):
    if head_dim % 32 and MXFP4 in (type(parts.key), type(parts.value)):
        return False
    return has_hadamard(head_dim) or "hadamard" not in str(parts)


@dataclass(frozen=True)
class Layer:
    name: str
    format: Format
    head_dim: int
    kv_heads: int
    block_size: int
    # The channels of a latent.
    latent: int | None = None

    @classmethod
    def draw(cls, rng, name, on_gpu):
        unit = 16 if on_gpu else 8
        head_dims = range(unit, rng.choice((256, 256, 512)) + 1, unit)
        while True:
            head_dim = rng.choice((64, 128, 128, 256, *rng.choices(head_dims, k=4)))
            parts = _draw_format(rng, head_dim)
            if _suits(parts, head_dim):
                break
        sizes = (16, 16, 32, *axes.BLOCK_SIZES, 16 * rng.randint(1, 40))
        block_size = rng.choice(sizes if on_gpu else (*sizes, *range(1, 10)))
        most_heads = max(MOST_BLOCK_ELEMENTS // (block_size * head_dim), 1)
        kv_heads = min(rng.choice((1, 1, 2, 2, 3, 4, 5, 8, 17)), most_heads)
        return cls(name, parts, head_dim, kv_heads, block_size)

    @classmethod
    def draw_grouped(cls, rng, name, on_gpu):
        """With an encoding on one side or both that `draw` lacks."""
        layer, head_dim = cls.draw(rng, name, on_gpu), rng.choice((64, 128, 192, 256))
        sides = rng.choice((["key"], ["value"], ["key", "value"]))
        parts = replace(
            _draw_format(rng, head_dim), **{side: _draw_grouped(rng, head_dim) for side in sides}
        )
        return replace(layer, format=parts, head_dim=head_dim, kv_heads=min(layer.kv_heads, 4))

    @classmethod
    def draw_latent(cls, rng, name, on_gpu):
        latent, rope = rng.choice((64, 128, 256, 384, 512, 512)), rng.choice((0, 16, 32, 64, 64))
        parts = _draw_latent_format(rng, latent, rope)
        heads, block_size = rng.choice((1, 1, 1, 2)), rng.choice((16, 48, 64, 64, 256))
        return cls(name, parts, latent + rope, heads, block_size, latent)

    @property
    def alias(self):
        sizes = f"block_size = {self.block_size}, kv_heads = {self.kv_heads}"
        sizes += f", head_dim = {self.head_dim}"
        sizes += f", value_dim = {self.latent}" if self.latent else ""
        return f"{self.type} = !kvq.cache<{self.format}, {sizes}>"

    @property
    def type(self):
        return f"!{self.name}"

    def rotation(self, side):
        return getattr(self.format, f"{side}_rotation")

    def draw_spelling(self, rng, side):
        """How a program rotates a side: in the op, by an op of its own, or not at all."""
        if self.rotation(side) == NoRotation():
            return "absent"
        if self.latent:
            return "fused"
        return rng.choice(("fused", "fused", "separate", "separate", "absent"))

    def as_spelled(self, **spellings):
        """The format that the reference needs, where a program leaves a rotation out."""
        absent = (side for side, spelling in spellings.items() if spelling == "absent")
        return replace(self.format, **{f"{side}_rotation": NoRotation() for side in absent})


def _draw_lengths(rng, layer):
    size = layer.block_size
    count = rng.choices((0, 1, rng.randint(2, 6), rng.randint(30, 140)), (1, 6, 20, 3))[0]
    room = MOST_ELEMENTS // (layer.kv_heads * layer.head_dim)
    lengths = []
    for _ in range(min(count, max(8 * room // size, 1))):
        edge = rng.choice((size, 16, 32, 64, 128)) * rng.randint(1, 3) + rng.randint(-1, 1)
        choices = (0, 1, edge, edge, rng.randint(2, 70), rng.randint(2, 300), rng.randint(2, 2500))
        lengths.append(min(rng.choice(choices), room // 8 if count > 6 else room))
        room -= lengths[-1]
    return rng.sample(lengths, len(lengths))


class Cache:
    """Ragged sequences in shuffled blocks. Every slot that none of them owns holds NaN.

    `memory` goes to the kernels, while `expected` follows the steps as they are checked.
    """

    def __init__(self, rng, layer):
        self.layer = layer
        # Only scales for each group keep small channels beside large ones, and only unrotated.
        has_groups = (layer.format.key, layer.format.key_rotation) == (MXFP4(), NoRotation())
        ratio = rng.choice((1, 1e-4, 1e-2)) if has_groups else 1
        self.keys = Distribution(rng, (0.05, 1, 1, 1, 200), (0, 0, 2), group_ratio=ratio)
        self.values = Distribution(
            rng, (1e-3, 1, 1, 1, 3000, 3e4), (0, 0, 2, 10), cancels=rng.random() < 0.1
        )
        # A latent moves the logits too.
        self.values = self.keys if layer.latent else self.values
        self.lengths = np.array(_draw_lengths(rng, layer), int)
        self._assign_blocks(rng)
        shape = (
            layer.block_size,
            layer.kv_heads,
            layer.format.slot_bytes(layer.head_dim, layer.latent),
        )
        self.expected = aligned_full((self.blocks, *shape), np.uint8, 0xFF)
        rows = [self.draw_rows(rng, side, len(self.live), "f32") for side in ("key", "value")]
        reference.store(layer.format, *rows, self.live, self.expected)
        self.memory, self.gap = padded(self.expected, 1, rng.choice((0, 0, 16)))
        if layer.format.layout == "aos" and rng.random() < 0.2:
            self.memory = head_major(self.expected, 1)
        self._unwritten = numpy_rng(rng).permutation(self.slots)

    def _assign_blocks(self, rng):
        size = self.layer.block_size
        counts = -(-self.lengths // size)
        self.blocks = int(counts.sum()) + rng.randint(1, 3)
        self.slots = self.blocks * size
        owned = np.split(numpy_rng(rng).permutation(self.blocks), np.cumsum(counts))
        self.table = np.full((len(counts), counts.max(initial=1) + rng.randint(0, 3)), -1)
        live = [np.empty(0, int)]
        for row, length in enumerate(self.lengths):
            self.table[row, : counts[row]] = owned[row]
            if row and rng.random() < 0.2:
                prefix = min(self.lengths[row - 1], length) // size
                self.table[row, :prefix] = self.table[row - 1, :prefix]
            block, position = np.divmod(np.arange(length), size)
            live.append(self.table[row, block] * size + position)
        self.live = np.unique(np.concatenate(live))

    def rows(self, tokens, heads=None):
        return tokens, heads or self.layer.kv_heads, self.layer.head_dim

    def draw_rows(self, rng, side, tokens, dtype):
        """Keys or values as a store takes them."""
        key, value = self.layer.format.channels(self.layer.head_dim, self.layer.latent)
        numbers, channels = (self.keys, key) if side == "key" else (self.values, value)
        shape = tokens, self.layer.kv_heads, channels
        return numbers.draw(rng, shape, dtype, with_nans=channels > 0)

    def take_slots(self, rng):
        """Slots for a write, mostly live ones. None is written twice, so each write can be seen."""
        count = rng.choice((0, 1, 2, rng.randint(3, 20), rng.randint(3, 150)))
        wanted = np.isin(self._unwritten, self.live) | (numpy_rng(rng).random() < 0.3)
        slots = self._unwritten[wanted][:count]
        self._unwritten = self._unwritten[~np.isin(self._unwritten, slots)]
        return self.with_outside_slots(rng, slots)

    def with_outside_slots(self, rng, slots):
        outside = (-1, -1, self.slots, -(2**63), 2**63 - 1, 2**32, 2**32 + self.slots - 1)
        extra = np.array(rng.choices(outside, k=rng.choice((0, 0, 1, 3))), np.int64)
        return numpy_rng(rng).permutation(np.concatenate([slots, extra]))

    def holds(self, slots):
        return (slots >= 0) & (slots < self.slots)

    def adopt(self, slots):
        """Takes those slots' bytes from the kernels, since a code near a tie may go either way."""
        codec = reference.CacheCodec(self.layer.format, self.layer.head_dim, self.layer.latent)
        slots = slots[self.holds(slots)]
        codec.write(self.expected, slots, codec.read(self.memory, slots))
