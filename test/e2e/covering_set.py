"""Configurations that cover the supported range without its cross product."""

import itertools
import random

from harness import FORMATS
from kvq.config import Config

HEAD_DIMS = (64, 128, 256)
# Kernels change shape with the group, so every format and head size meets each band.
GROUP_BANDS = (range(1, 5), range(5, 9), range(9, 17))
KV_HEADS = (1, 2, 3, 4, 8)
BLOCK_SIZES = (16, 32, 48, 64, 128)
DTYPES = ("bf16", "f16")
SPLITS = (None, None, None, 1, 3, 8)


def covering_set(chip):
    """Each chip gets its own draw. The CPU has no tiling, so one group per cell serves it."""
    rng = random.Random(chip)

    def dealt(values):
        while True:
            yield from rng.sample(values, len(values))

    bands = [range(1, 17)] if chip == "cpu" else GROUP_BANDS
    groups = [dealt(band) for band in bands]
    kv_heads, blocks, dtypes, splits = map(dealt, (KV_HEADS, BLOCK_SIZES, DTYPES, SPLITS))
    configs = []
    for cache_format, head_dim, group in itertools.product(FORMATS, HEAD_DIMS, groups):
        heads = next(kv_heads)
        shape = (head_dim, next(group) * heads, heads, next(blocks))
        configs.append(Config(*cache_format, *shape, next(dtypes), next(splits)))
    return configs
