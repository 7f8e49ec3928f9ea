"""Checks and then times kvq and its peers."""

import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import triton

from h100 import baselines, cases, workloads
from h100.results import BF16, READ, VLLM, Results
from h100.timing import microseconds
from kvq import Bundle, reference
from kvq.benchmark import SHAPES, Shape
from kvq.config import Config
from kvq.tensors import Array
from peers import vllm_calls, vllm_modules

# vLLM's query is rounded once more than the reference's.
_VLLM_BOUND = 1e-2
_STORES_PER_GRAPH = 64
_STORE_CACHE_BLOCKS = 512


def _upload(array: Array) -> torch.Tensor:
    return torch.from_numpy(array).cuda()


def _time_decode(
    name: str, config: Config, lengths: Sequence[int], bundles: Path, with_vllm: bool = False
) -> dict[str, float]:
    bundle = Bundle(cases.bundle_folder(config, bundles))
    steps = workloads.decode_step(bundle, config, lengths)
    expected = workloads.expected_output(config, steps[0])
    calls = [workloads.launcher(bundle["attention"], step) for step in steps]
    calls[0]()
    workloads.check_output(name, steps[0]["output"], expected, reference.attention_bound())
    times = {name: microseconds(calls)}
    if with_vllm:
        splits = vllm_calls.MAX_SPLITS
        peers = [
            vllm_calls.decode("triton", *cases.FORMATS[cases.VLLM_FORMAT], step, splits, _upload)
            for step in steps
        ]
        workloads.check_output(VLLM, peers[0](), expected, _VLLM_BOUND)
        times[VLLM] = microseconds(peers)
    return times


def _lengths(shape: Shape) -> list[int]:
    return [shape.context] * shape.batch


def _time_variants(results: Results, bundles: Path) -> None:
    results.with_sinks[BF16] = baselines.time_bf16(cases.SINKS_SHAPE)
    for name in cases.FORMATS:
        lengths = _lengths(cases.SINKS_SHAPE)
        results.with_sinks |= _time_decode(name, cases.with_sinks(name), lengths, bundles)
        for label in cases.SPECULATIVE_SHAPES:
            config, lengths = cases.speculative(SHAPES[label], name), _lengths(SHAPES[label])
            time = _time_decode(name, config, lengths, bundles)[name]
            results.speculative.setdefault(name, {})[label] = time


def _time_shape(shape: Shape, bundles: Path) -> dict[str, float]:
    times = {BF16: baselines.time_bf16(shape)}
    for name in cases.FORMATS:
        config, with_vllm = cases.plain(shape, name), name == cases.VLLM_FORMAT
        times |= _time_decode(name, config, _lengths(shape), bundles, with_vllm)
    slot_bytes = cases.plain(shape, cases.VLLM_FORMAT).slot_bytes
    times[READ] = baselines.time_read(shape.batch * shape.context * shape.kv_heads * slot_bytes)
    return times


def _time_ragged(name: str, bundles: Path) -> tuple[float, float]:
    ragged = random.Random(0).sample(cases.RAGGED_LENGTHS, len(cases.RAGGED_LENGTHS))
    even = [sum(ragged) // len(ragged)] * len(ragged)
    config = cases.plain(cases.BASE_SHAPE, name)
    first, second = (_time_decode(name, config, x, bundles) for x in (ragged, even))
    return first[name], second[name]


def _time_stores(name: str, bundles: Path) -> dict[int, float]:
    config = cases.plain(cases.BASE_SHAPE, cases.VLLM_FORMAT if name == VLLM else name)
    bundle = Bundle(cases.bundle_folder(config, bundles))
    times = {}
    for count in cases.STORED_TOKENS:
        cache = workloads.empty_cache(config, _STORE_CACHE_BLOCKS)
        slots = torch.randperm(_STORE_CACHE_BLOCKS * config.block_size)[:count].cuda()
        tokens = workloads.tokens_to_store(config, cache, slots)
        call: Callable[[], object] = workloads.launcher(bundle["store"], tokens)
        if name == VLLM:
            call = vllm_calls.store(*cases.FORMATS[cases.VLLM_FORMAT], tokens, _upload)
        call()
        workloads.check_store(name, config, tokens)
        times[count] = microseconds([call], _STORES_PER_GRAPH)
    return times


def measure(bundles: Path) -> Results:
    vllm_modules.install(cases.CHIP, torch.float8_e4m3fn)
    torch.manual_seed(0)
    results = Results(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}"
    )
    for label, shape in SHAPES.items():
        print(f"kvq: timing shape {label}", file=sys.stderr)
        for name, time in _time_shape(shape, bundles).items():
            results.decodes.setdefault(name, {})[label] = time
    print("kvq: timing variants, ragged batches and stores", file=sys.stderr)
    _time_variants(results, bundles)
    results.ragged = {name: _time_ragged(name, bundles) for name in cases.FORMATS}
    results.stores = {name: _time_stores(name, bundles) for name in (*cases.FORMATS, VLLM)}
    return results
