"""Changes to a batch that several tests make."""

import math
import mmap

import numpy as np

from kvq import aligned_full
from kvq_testing import aligned_copy


def scale(array, factor, offset=0):
    array[...] = array.astype(np.float64) * factor + offset


def sparse_zeros(shape):
    memory = mmap.mmap(-1, math.prod(shape), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.uint8).reshape(shape)


def renumbered(config, batch, blocks):
    """The batch with block i moved to blocks[i]."""
    block, position = np.divmod(batch["slot_mapping"], config.block_size)
    table = np.where(batch["block_table"] < 0, -1, blocks[batch["block_table"]])
    return batch | {
        "slot_mapping": aligned_copy(blocks[block] * config.block_size + position),
        "block_table": aligned_copy(table.astype(np.int32)),
    }


def padded(array, axis, extra):
    """A copy of `array` as a slice of a wider one, whose other bytes are 0xFF."""
    shape = list(array.shape)
    shape[axis] += extra
    whole = aligned_full(shape, array.dtype, 0xFF)
    view, gap = np.split(whole, [array.shape[axis]], axis)
    view[...] = array
    return view, gap


def with_free_outer_blocks(batch):
    """An entry of −1 that is followed ends up in the first or the last block, so frees both."""
    batch["cache"] = aligned_copy(np.pad(batch["cache"], [(1, 1), (0, 0), (0, 0), (0, 0)]))
    batch["block_table"][batch["block_table"] >= 0] += 1
    return batch


def free_unseen_blocks(config, batch):
    """Takes the blocks that no row sees out of the table, and fills every free one with NaN."""
    table = batch["block_table"]
    for sequence, queries in enumerate(np.diff(batch["query_start_loc"])):
        length = batch["seq_lens"][sequence]
        first = max(length - queries + 1 - (config.window or length), 0)
        table[sequence, : first // config.block_size if queries else None] = -1
    batch["cache"][np.setdiff1d(np.arange(len(batch["cache"])), table)] = 0xFF
