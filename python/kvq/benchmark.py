"""Times decode attention on a GPU."""

import statistics
from dataclasses import dataclass

import numpy as np

from kvq import Bundle, reference
from kvq.config import Config
from kvq.tensors import Array
from kvq.workload import random_batch

BLOCK_SIZE = 32
FOUR_BIT_PRESETS = ("turboquant_4bit_nc", "ultraquant_4bit")
# Replays rotate among copies of the cache until these fill four times the 256 MiB last-level cache.
WORKING_SET_BYTES = 1 << 30
MAX_COPIES = 16
# The cache repeats this many random blocks, because the reference is slow to encode a gigabyte.
DISTINCT_BLOCKS = 61


@dataclass(frozen=True)
class Shape:
    batch: int
    q_heads: int
    kv_heads: int
    head_dim: int
    context: int

    def config(self, preset: str, layout: str) -> Config:
        return Config(preset, layout, self.head_dim, self.q_heads, self.kv_heads, BLOCK_SIZE)


SHAPES = {
    "A": Shape(64, 24, 4, 128, 8 << 10),
    "B": Shape(64, 24, 4, 128, 32 << 10),
    "C": Shape(64, 64, 8, 128, 8 << 10),
    "D": Shape(16, 64, 8, 128, 32 << 10),
    "E": Shape(4, 24, 4, 128, 32 << 10),
    "F": Shape(8, 8, 1, 256, 32 << 10),
    "G": Shape(32, 8, 1, 256, 128 << 10),
}


@dataclass(frozen=True)
class Timing:
    microseconds: float
    cache_bytes: int
    # Of the last sequence's output against the reference.
    error: float


def _decode_step(config: Config, shape: Shape) -> dict[str, Array]:
    pool = random_batch(config, [DISTINCT_BLOCKS * BLOCK_SIZE])
    reference.store(config.format, pool["key"], pool["value"], pool["slot_mapping"], pool["cache"])
    rng = np.random.default_rng(0)
    blocks = shape.batch * -(-shape.context // BLOCK_SIZE)
    query = random_batch(config, [0] * shape.batch)["query"]
    return {
        "query": query,
        "output": np.full_like(query, np.nan),
        "cache": pool["cache"][rng.choice(pool["block_table"][0], blocks)],
        "block_table": rng.permutation(blocks).astype(np.int32).reshape(shape.batch, -1),
        "seq_lens": np.full(shape.batch, shape.context, np.int32),
    }


def time_attention(bundle: Bundle, config: Config, shape: Shape, replays: int) -> Timing:
    """The median time of all that the entry launches: rotation, attention and merge."""
    entry = bundle["attention"]
    step = _decode_step(config, shape)
    cache = step["cache"]
    views = {name: bundle.upload(array) for name, array in step.items()}
    copies = min(-(-WORKING_SET_BYTES // cache.nbytes), MAX_COPIES)
    sets = [views, *(views | {"cache": bundle.upload(cache)} for _ in range(copies - 1))]
    scratch = bundle.upload(np.empty(entry.scratch_bytes(views), np.uint8))
    samples = entry.time(sets, scratch, replays)

    expected = reference.attention(
        config.format, step["query"][-1:], cache, step["block_table"][-1:], step["seq_lens"][-1:]
    )
    return Timing(
        statistics.median(samples),
        shape.batch * shape.context * shape.kv_heads * config.slot_bytes,
        reference.relative_error(bundle.download(views["output"])[-1:], expected),
    )
