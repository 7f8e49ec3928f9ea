"""Programs of many layers: equal ops share their code, and each layer gets its own result."""

import re
from dataclasses import replace

import numpy as np
import pytest

import kvq
from batch_checks import assert_stored, assert_within, expected_attention
from e2e.batch_edits import padded
from kvq.config import Config
from kvq.formats import Hadamard
from kvq.workload import random_batch
from kvq_testing import aligned_copy
from scaling.programs import function_each, one_function

LAYER = Config("turboquant_k8v4", "aos", 64, 4, 2, 16)
LENGTHS = [37, 5]


def batches_for(layers):
    def batch(config, seed):
        return random_batch(config, LENGTHS, seed, [2, 1] if config.takes_query_starts else None)

    return [batch(config, seed) for seed, config in enumerate(layers)]


def check_layers(bundle, layers, batches):
    tensors = {f"{n}_{i}": array for i, batch in enumerate(batches) for n, array in batch.items()}
    befores = [aligned_copy(batch["cache"]) for batch in batches]
    results = {}
    for entry in bundle.manifest["entries"]:
        results |= bundle[entry["name"]].run(tensors)
    for i, (config, batch) in enumerate(zip(layers, batches, strict=True)):
        assert_stored(config, batch, befores[i], results[f"cache_{i}"])
        assert_within(results[f"output_{i}"], expected_attention(config, batch))


def kernels_of(bundle):
    entries = bundle.manifest["entries"]
    return {launch["kernel"] for entry in entries for launch in entry["launches"]}


@pytest.mark.configs([LAYER])
@pytest.mark.parametrize(("form", "count"), [(one_function, 100), (function_each, 4)])
def test_equal_layers_run_on_one_set_of_kernels(target, config, form, count):
    layers = [config] * count
    batches = batches_for(layers)
    # Strides are no part of a kernel, so layers that share one may differ in them.
    batches[1]["query"], _ = padded(batches[1]["query"], 1, 2)
    batches[2]["key"], _ = padded(batches[2]["key"], 2, 64)
    bundle = target.load(target.program(form(layers)))
    check_layers(bundle, layers, batches)
    if target.chip != "cpu":
        assert len(kernels_of(bundle)) == len(["write", "decode", "merge"])


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("form", [one_function, function_each])
def test_equal_layers_share_functions_on_the_cpu(form):
    code = kvq.emit(form([LAYER, replace(LAYER, window=9)] * 3), "cpu", "llvm")
    shared = re.findall(r"^define internal .* @kvq\.(\w+)\.\d+\.task\(", code, re.MULTILINE)
    assert sorted(shared) == ["paged_attention", "paged_attention", "store"]


@pytest.mark.usefixtures("compiler")
def test_different_ops_share_the_kernels_that_are_equal():
    code = kvq.emit(one_function([LAYER, replace(LAYER, scale=0.5)]), "sm_90", "tile")
    kernels = re.findall(r"gpu.func @kvq_model_([a-z]+)", code)
    assert sorted(kernels) == ["decode", "decode", "merge", "write"]


@pytest.mark.configs([LAYER], start=1)
def test_layers_that_differ_in_one_thing_are_kept_apart(target, config):
    changes = [
        {},
        {"preset": "fp8"},
        {"layout": "soa"},
        {"key_rotation": Hadamard(1)},
        {"key_rotation": Hadamard(2)},
        {"dtype": "f16"},
        {"q_heads": 6},
        {"block_size": 32},
        {"scale": 0.05},
        {"window": 9},
        {"window": 10},
        {"soft_cap": 2.0},
        {"sinks": True},
        {"max_query_len": 2},
        {},
    ]
    layers = [replace(config, **change) for change in changes]
    check_layers(target.load(target.program(one_function(layers))), layers, batches_for(layers))


WIRING = f"""
!cache = !kvq.cache<{LAYER.format}, block_size = 16, kv_heads = 2, head_dim = 64>
!kv = tensor<?x2x64xbf16>
!q = tensor<?x4x64xbf16>
!lse = tensor<?x4xf32>
!table = tensor<?x?xi32>
!lens = tensor<?xi32>
func.func @main(%k: !kv, %v: !kv {{kvq.name = "value"}}, %slots: tensor<?xi64>, %q: !q,
                %a: !cache {{kvq.name = "keys_twice"}}, %b: !cache, %t: !table, %n: !lens)
    -> (!cache, !cache, !q {{kvq.name = "first"}}, !q {{kvq.name = "second"}}, !lse,
        !q {{kvq.name = "chained"}}) {{
  %a1 = kvq.store %k, %k into %a[%slots] : (!kv, !kv, !cache, tensor<?xi64>) -> !cache
  %b1 = kvq.store %k, %v into %b[%slots] : (!kv, !kv, !cache, tensor<?xi64>) -> !cache
  %x, %unused = kvq.paged_attention %q, %a1[%t, %n] : (!q, !cache, !table, !lens) -> (!q, !lse)
  %y, %lse = kvq.paged_attention %q, %b1[%t, %n] : (!q, !cache, !table, !lens) -> (!q, !lse)
  BETWEEN
  %z = kvq.paged_attention %next, %b1[%t, %n] : (!q, !cache, !table, !lens) -> !q
  return %a1, %b1, %x, %y, %lse, %z : !cache, !cache, !q, !q, !lse, !q
}}
"""


def test_ops_that_differ_only_in_their_wiring(target):
    """An operand given twice, an unused result, and a query that an earlier layer computes."""
    is_cpu = target.chip == "cpu"
    program = WIRING.replace("BETWEEN", "%next = arith.negf %y : !q" if is_cpu else "")
    program = program if is_cpu else program.replace("%next", "%y")
    batch = random_batch(LAYER, LENGTHS)
    before = aligned_copy(batch["cache"])
    twice = batch | {"value": batch["key"], "cache": aligned_copy(before)}
    entry = target.load(target.program(program))["main"]
    results = entry.run(batch | {"keys_twice": twice["cache"]})
    assert_stored(LAYER, twice, before, results["keys_twice"])
    assert_stored(LAYER, batch, before, results["cache"])
    chained = batch | {"query": -results["second"] if is_cpu else results["second"]}
    for name, inputs in {"first": twice, "second": batch, "chained": chained}.items():
        assert_within(results[name], expected_attention(LAYER, inputs))
    assert np.isfinite(results["lse"]).all()


@pytest.mark.usefixtures("compiler")
@pytest.mark.configs([replace(LAYER, preset="turboquant_4bit_nc")])
def test_quantize_cache_on_a_model_of_10_layers(target, config):
    plain = replace(config, preset="bf16")
    pipeline = f"kvq-quantize-cache{{preset={config.preset} layout={config.layout}}}"
    bundle = target.load(target.program(kvq.run_pipeline(one_function([plain] * 10), pipeline)))
    layers = [plain] * 2 + [config] * 6 + [plain] * 2
    check_layers(bundle, layers, batches_for(layers))
    if target.chip != "cpu":
        assert sum("decode" in name for name in kernels_of(bundle)) == 2
