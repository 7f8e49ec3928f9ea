"""A step that attends to lists of slots."""

from dataclasses import dataclass, replace

import numpy as np

from e2e.batch_edits import padded
from e2e.generator.attend import Attend
from e2e.generator.rows import cast, numpy_rng
from kvq import reference


@dataclass(frozen=True)
class AttendSparsely(Attend):
    @classmethod
    def draw(cls, rng, layer, on_gpu):
        dense = super().draw(rng, layer, on_gpu)
        return replace(dense, max_query_len=None, chunk_dtypes=None, window=None)

    def draw_indices(self, rng, cache, counts):
        """Slots repeat, belong to any sequence, and have padding anywhere among them."""
        numbers = numpy_rng(rng)
        width = rng.choice((0, 1, 16, 63, rng.randint(2, 300)))
        shape = len(counts), min(width, 8 if len(counts) > 6 else width)
        slots = numbers.choice(cache.live, shape) if len(cache.live) else np.full(shape, -1)
        is_padding = numbers.random(shape) < numbers.choice((0, 0, 0.3, 0.95, 1), (len(counts), 1))
        slots[is_padding] = rng.choice((-1, -1, -(2**31)))
        return {"table": padded(cast(slots, "i32"), 1, rng.choice((0, 0, 3)))[0]}

    def emit_indices(self, step):
        return [step.tensor("table", 2)]

    def seen_tokens(self, spelled, cache, tensors):
        layer = cache.layer
        for row, listed in enumerate(tensors["table"]):
            slots = listed[listed >= 0].astype(np.int64)
            key, value = reference.load(
                spelled, layer.head_dim, cache.expected, slots, layer.latent
            )
            yield row, reference.whole_keys(spelled, key, value), value
