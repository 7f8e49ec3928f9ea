"""One attention op: kvq's kernels, PyTorch's attention, and a plain read of kvq's cache."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

import kvq
from kvq.config import Config
from kvq.reference import attention_bound, attention_of, relative_error
from kvq.tensors import Array
from kvq.workload import random_batch

Run = Callable[[], object]
# A short op gets more rounds, or all of them would fall into one busy moment.
_LEAST_ROUNDS, _LEAST_SECONDS = 5, 3


@dataclass(frozen=True)
class Shape:
    q_heads: int
    kv_heads: int
    head_dim: int
    tokens: int
    batch: int = 1
    # A prefill has all its tokens as queries.
    is_prefill: bool = False

    def __str__(self) -> str:
        heads = f"{self.q_heads} / {self.kv_heads} heads of {self.head_dim}"
        return f"{self.batch} × {self.tokens // 1024}K, {heads}"

    @property
    def queries(self) -> int:
        return self.tokens if self.is_prefill else 1


def best_seconds(runs: Mapping[str, Run]) -> dict[str, float]:
    """They take turns, so that a busy moment of the machine slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    rounds, end = 0, time.perf_counter() + _LEAST_SECONDS
    while (rounds := rounds + 1) <= _LEAST_ROUNDS or time.perf_counter() < end:
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: min(each) for name, each in times.items()}


def _pytorch_runs(shape: Shape) -> dict[str, Run]:
    """In a decode, PyTorch is far faster if a KV head's queries are given as its tokens."""
    group = shape.q_heads // shape.kv_heads
    rows = (shape.q_heads, shape.tokens) if shape.is_prefill else (shape.kv_heads, group)

    def of(dtype: torch.dtype) -> Run:
        query = torch.randn(shape.batch, *rows, shape.head_dim, dtype=dtype)
        key, value = torch.randn(
            2, shape.batch, shape.kv_heads, shape.tokens, shape.head_dim, dtype=dtype
        )
        return lambda: torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=shape.is_prefill, enable_gqa=True
        )

    return {"bf16": of(torch.bfloat16), "f32": of(torch.float32)}


def measure(shape: Shape, pipeline_options: str) -> dict[str, float]:
    """The seconds of `kvq`, `one thread`, `read`, `bf16` and `f32`. A prefill also stores."""
    sizes = shape.head_dim, shape.q_heads, shape.kv_heads
    config = Config("turboquant_4bit_nc", "soa", *sizes, 16, max_query_len=shape.queries)
    bundle = kvq.Bundle(kvq.compile(config, "cpu", pipeline_options=pipeline_options))
    batch = random_batch(config, [shape.tokens] * shape.batch, 0, [shape.queries] * shape.batch)
    batch["output"] = np.zeros_like(batch["query"])

    def launcher(name: str) -> Run:
        tensors = {each["name"]: batch[each["name"]] for each in bundle[name].manifest["tensors"]}
        return lambda: bundle[name].launch(tensors)

    store, attend = launcher("store"), launcher("attention")
    store()

    def run() -> None:
        if shape.is_prefill:
            store()
        attend()

    threads = torch.get_num_threads()

    def on_one_thread() -> None:
        torch.set_num_threads(1)
        run()
        torch.set_num_threads(threads)

    words = torch.from_numpy(np.asarray(batch["cache"])).flatten().view(torch.int64)
    peers = _pytorch_runs(shape)
    runs = {"bf16": peers["bf16"], "kvq": run, "f32": peers["f32"], "one thread": on_one_thread}
    seconds = best_seconds(runs | {"read": words.sum})
    _check(config, batch)
    return seconds


def _check(config: Config, batch: dict[str, Array]) -> None:
    """The first sequence's last query, against the f64 reference."""
    row = len(batch["query"]) // len(batch["seq_lens"]) - 1
    last = {name: batch[name][:1] for name in ("block_table", "seq_lens")}
    last |= {"query": batch["query"][row, None], "query_start_loc": np.arange(2)}
    expected = attention_of(config, batch | last)
    if not (error := relative_error(batch["output"][row, None], expected)) <= attention_bound():
        raise ValueError(f"expected {config} to agree with the reference, got an error of {error}")
