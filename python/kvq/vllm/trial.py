"""Tries kernels on a small batch and judges them by the reference, before they serve a request."""

from collections.abc import Sequence

import numpy as np
import torch

import kvq
from kvq import reference
from kvq.config import Config
from kvq.tensors import Array, host_array
from kvq.torch import devices
from kvq.vllm.page import raw_slots_of
from kvq.vllm.step import Prefills, Step
from kvq.workload import random_batch

# One sequence spans several blocks of any size, and one is shorter than a wave's step.
LENGTHS = (150, 5, 37)
# A fault costs far more, and rounding far less.
_LARGEST_ERROR = 2**-5


class Mismatch(Exception):
    pass


class Trial:
    def __init__(
        self, config: Config, device: torch.device, query_lengths: Sequence[int] = (1, 1, 1)
    ) -> None:
        self._config, self._device = config, device
        self._batch = batch = random_batch(config, LENGTHS, query_lengths=query_lengths)
        self._tokens = batch["key"], batch["value"], batch["slot_mapping"]
        if config.format.raw_tokens:
            slots = torch.tensor(batch["slot_mapping"])
            batch["raw_cache"] = config.new_raw_cache(len(batch["cache"]))
            batch["raw_slots"] = batch["block_table"][:, :1].copy()
            batch["raw_slot_mapping"] = raw_slots_of(slots, config.block_size).numpy()
        reference.store_of(config, batch)
        self._tensors = {name: _on(device, array) for name, array in batch.items()}
        query = self._tensors["query"]
        shape = *query.shape[:2], config.value_dim or config.head_dim
        self._tensors["output"] = query.new_full(shape, torch.nan)

    def try_store(self, entry: kvq.Entry) -> None:
        cache = torch.zeros_like(self._tensors["cache"])
        self._launch(entry, {"cache": cache})
        after = host_array("cache", cache.cpu())
        if wrong := reference.store_mismatches(
            self._config.format,
            *self._tokens,
            before=np.zeros_like(after),
            after=after,
            **reference.parameters_of(self._config, self._batch),
        ):
            raise Mismatch(f"a store differs from the reference: {wrong[0]}")

    def try_attention(self, entry: kvq.Entry) -> None:
        query = self._tensors["query"]
        if any(spec["name"] == "lse" for spec in entry.manifest["tensors"]):
            self._tensors["output"] = self._tensors["output"].float()
            self._tensors["lse"] = query.new_empty(query.shape[:2], dtype=torch.float32)
        self._launch(entry, {})
        self.judge_output()

    def as_step(self) -> tuple[Prefills, Step]:
        """For a route to run. `judge_output` then judges it."""
        starts = self._batch["query_start_loc"].tolist()
        indices = [self._tensors[name] for name in ("block_table", "seq_lens", "query_start_loc")]
        prefills = Prefills(
            0, starts[-1], indices[0], indices[1], indices[2], starts, list(LENGTHS)
        )
        names = "query", "chunk_key", "chunk_value", "output", "sinks", "alibi_slopes"
        of_format = {"cache", "raw_cache", *reference.parameters_of(self._config, self._batch)}
        cached = {name: self._tensors[name] for name in of_format & self._tensors.keys()}
        return prefills, Step._make([*map(self._tensors.get, names), cached])

    def judge_output(self) -> None:
        expected = reference.attention_of(self._config, self._batch)
        output = self._tensors["output"].double().cpu().numpy()
        if (error := max(map(reference.relative_error, output, expected))) > _LARGEST_ERROR:
            raise Mismatch(
                f"attention differs from the reference: expected a relative error of at most "
                f"{_LARGEST_ERROR:.2g}, got {error:.2g}"
            )

    def _launch(self, entry: kvq.Entry, changed: dict[str, torch.Tensor]) -> None:
        tensors = self._tensors | changed
        scratch = torch.empty(entry.scratch_bytes(tensors), dtype=torch.uint8, device=self._device)
        devices.launch(entry, tensors, scratch)


def _on(device: torch.device, array: Array) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return _on(device, array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array, device=device)
