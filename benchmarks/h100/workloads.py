"""Random attention steps and stores on the GPU."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch

from h100.cases import Workload
from h100.timing import L2_BYTES, Call, copies_needed
from kvq import Bundle, Entry
from kvq.config import Config
from kvq.workload import random_parameters

Tensors = dict[str, torch.Tensor]
_STORED_AT_ONCE = 1 << 18


def random_heads(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def launchers(entry: Entry, steps: Sequence[Tensors]) -> list[Call]:
    """They share their scratch, as a model's layers do."""
    scratch = torch.empty(entry.scratch_bytes(steps[0]), dtype=torch.uint8, device="cuda")

    def launch(tensors: Tensors) -> None:
        entry.launch(tensors, scratch, torch.cuda.current_stream())

    return [partial(launch, step) for step in steps]


def empty_cache(config: Config, blocks: int) -> torch.Tensor:
    return torch.zeros(config.cache_shape(blocks), dtype=torch.uint8, device="cuda")


def tokens_to_store(config: Config, cache: torch.Tensor, slots: torch.Tensor) -> Tensors:
    channels = config.format.channels(config.head_dim, config.value_dim)
    key, value = (random_heads(len(slots), config.kv_heads, count) for count in channels)
    return {"key": key, "value": value, "slot_mapping": slots, "cache": cache}


def count_blocks(workload: Workload) -> int:
    return sum(-(-length // workload.block_size) for length in workload.lengths)


def batch_of(workload: Workload) -> Tensors:
    """The queries, and the indices of shuffled blocks."""
    counts = [-(-length // workload.block_size) for length in workload.lengths]
    owned = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    query = random_heads(sum(workload.queries), workload.q_heads, workload.head_dim)
    starts = [0, *accumulate(workload.queries)]
    return {
        "query": query,
        "output": torch.full_like(query[..., : workload.latent], torch.nan).contiguous(),
        "block_table": torch.nn.utils.rnn.pad_sequence(list(owned), batch_first=True).cuda(),
        "seq_lens": torch.tensor(workload.lengths, dtype=torch.int32, device="cuda"),
        "query_start_loc": torch.tensor(starts, dtype=torch.int32, device="cuda"),
    }


def _choose_slots(workload: Workload, table: torch.Tensor) -> torch.Tensor:
    """Tokens at random, and in no order."""
    tokens = torch.rand(len(table), min(workload.lengths), device="cuda").argsort()
    tokens, size = tokens[:, : workload.chosen], workload.block_size
    return (table.gather(1, tokens // size) * size + tokens % size).int()


def copy_cache(cache: torch.Tensor, step: Tensors) -> list[torch.Tensor]:
    """Copies to rotate among. The queries and the output push them out of L2 too."""
    touched = cache.nbytes + step["query"].nbytes + step["output"].nbytes
    count = copies_needed(touched if touched > L2_BYTES else cache.nbytes)
    return [cache, *(cache.clone() for _ in range(count - 1))]


def _format_tensors(config: Config, workload: Workload) -> Tensors:
    drawn = random_parameters(config, max(workload.lengths), np.random.default_rng(0))
    tensors = {name: torch.from_numpy(array).cuda() for name, array in drawn.items()}
    if count := config.format.raw_tokens * len(workload.lengths):
        raw = random_heads(count, 1, config.kv_heads, 2 * config.head_dim)
        slots = torch.randperm(count, dtype=torch.int32).view(len(workload.lengths), -1)
        tensors |= {"raw_cache": raw.view(torch.uint8), "raw_slots": slots.cuda()}
    return tensors


def attention_step(bundle: Bundle, config: Config, workload: Workload) -> list[Tensors]:
    """One step, once for each copy of the cache to rotate among."""
    blocks = count_blocks(workload)
    cache, of_format = empty_cache(config, blocks), _format_tensors(config, workload)
    for slots in torch.arange(blocks * config.block_size).cuda().split(_STORED_AT_ONCE):
        # Any codes will do, so the tokens need neither their own positions nor raw slots.
        places = {"positions": torch.zeros_like(slots).int(), "raw_slot_mapping": slots * 0 - 1}
        tokens = tokens_to_store(config, cache, slots) | of_format | places
        # Otherwise the stored values would cancel their mean, to far below f16's precision of it.
        if "value_mean" in tokens:
            tokens["value"] += tokens["value_mean"]
        launchers(bundle["store"], [tokens])[0]()
    step = batch_of(workload) | of_format
    if config.raw_chunk:
        for name in ("chunk_key", "chunk_value"):
            step[name] = random_heads(len(step["query"]), config.kv_heads, config.head_dim)
    if workload.chosen:
        copies = copies_needed(len(workload.lengths) * workload.chosen * config.slot_bytes)
        lists = [_choose_slots(workload, step["block_table"]) for _ in range(copies)]
        return [step | {"cache": cache, "slots": slots} for slots in lists]
    return [step | {"cache": copy} for copy in copy_cache(cache, step)]
