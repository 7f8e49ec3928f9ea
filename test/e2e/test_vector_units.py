"""Each of the cpu's lowerings against the f64 reference. The other tests run this machine's own."""

import json
import os
import platform
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import kvq
from e2e.arm import ArmTarget
from e2e.chips import Target
from e2e.generator.program import Program
from e2e.harness import (
    STANDARD_CONFIGS,
    assert_same_bits,
    check_attention,
    check_store,
    filled_batch,
)
from e2e.test_generated import check
from kvq.config import Config
from kvq.formats import QJL
from kvq.paths import ROOT
from kvq.workload import random_batch
from kvq_testing import assert_refused, kvq_run

LAYER = Config("turboquant_4bit_nc", "soa", 64, 6, 2, 16)
# A token fills a page of memory, so a task takes several heads.
MANY_HEADS = Config("kvq_4bit", "aos", 128, 72, 36, 24, max_query_len=2, soft_cap=5.0)
CONFIGS = [
    *STANDARD_CONFIGS[1::2],
    STANDARD_CONFIGS[4],
    STANDARD_CONFIGS[6],
    Config("octave_k3v3", "aos", 128, 2, 2, 16),
    replace(LAYER, max_query_len=4, window=20, soft_cap=5.0, sinks=True, alibi=True),
    Config("kvq_4bit", "soa", 64, 6, 2, 5, max_query_len=100, raw_chunk=True),
    MANY_HEADS,
]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs x86-64")


@pytest.fixture(scope="module")
def unit_for(request, tmp_path_factory):
    if request.config.option.hardware:
        pytest.skip("it uses no GPU")

    def target(vectors):
        compiler = Target("cpu", False, tmp_path_factory.mktemp("bundles"), vectors=vectors)
        return (
            ArmTarget(compiler, tmp_path_factory.mktemp("arm")) if vectors == "neon" else compiler
        )

    return target


@pytest.mark.parametrize("layer", CONFIGS, ids=str)
@pytest.mark.parametrize("vectors", [pytest.param("avx2", marks=on_x86), "neon", "none"])
def test_store_and_attention(unit_for, vectors, layer):
    target, lengths = unit_for(vectors), [1100, 3, 90]
    queries = [1, 2, min(layer.max_query_len, 70)] if layer.takes_query_starts else None
    check_store(target, layer, random_batch(layer, lengths[1:]))
    check_attention(target, layer, filled_batch(layer, lengths, query_lengths=queries))


@on_x86
@pytest.mark.parametrize(
    "layer",
    [
        replace(LAYER, head_dim=80, max_query_len=150, raw_chunk=True),
        replace(LAYER, head_dim=48, q_heads=80, key=QJL(3), max_query_len=3, window=50, soft_cap=5),
        replace(LAYER, head_dim=128, max_query_len=70, dtype="f16"),
    ],
    ids=str,
)
def test_products_on_amx(unit_for, layer):
    """Any machine compiles them."""
    target = unit_for("amx")
    assert (
        "amx-bf16" in json.loads((target.compile(layer) / "manifest.json").read_text())["features"]
    )
    if "amx_bf16" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this processor has no AMX")
    queries = [layer.max_query_len, 1, 3]
    check_attention(target, layer, filled_batch(layer, [300, 3, 90], query_lengths=queries))


@pytest.mark.parametrize("draw", range(4))
@pytest.mark.parametrize("vectors", ["", pytest.param("avx2", marks=on_x86), "none"])
def test_generated_programs(unit_for, vectors, draw):
    """These stay within a GPU's limits, so that every op has kernels."""
    rng = random.Random(f"vectors {vectors} {draw}")
    check(unit_for(vectors), rng, Program(rng, True))


def test_a_batch_too_large_for_one_plan(unit_for):
    layer = Config("ultraquant_4bit", "soa", 32, 1, 1, 16)
    check_attention(unit_for(""), layer, filled_batch(layer, [2] * 8300))
    layer = Config("ultraquant_4bit", "soa", 512, 64, 1, 16, max_query_len=200)
    check_attention(unit_for(""), layer, filled_batch(layer, [150, 9], query_lengths=[140, 1]))


def test_a_sequence_does_not_depend_on_its_batch(unit_for):
    target, batch = unit_for(""), filled_batch(LAYER, [3000, 9000, 17])
    alone = batch | {name: batch[name][:1] for name in ("query", "block_table", "seq_lens")}
    assert_same_bits(target.attend(LAYER, alone), target.attend(LAYER, batch)[:1])


def test_an_op_without_kernels_says_why(unit_for):
    entry = unit_for("").load(replace(LAYER, head_dim=8))["attention"]
    assert "kvq.paged_attention takes the reference lowering" in entry.manifest["remarks"][1]
    assert len(unit_for("").load(LAYER)["attention"].manifest["remarks"]) == 1


@on_x86
def test_a_processor_that_lacks_a_feature_is_refused(unit_for, tmp_path, monkeypatch):
    with pytest.raises(kvq.KvqError, match="expected a processor with aarch64, neon"):
        kvq.Bundle(kvq.compile(LAYER, "cpu", pipeline_options="vectors=neon", cache=tmp_path))
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-AVX512F")
    result = kvq_run(unit_for("avx512").compile(LAYER), "store", tmp_path / "in", tmp_path / "out")
    assert_refused(result, "expected a processor with avx512f", "compile it again")


def in_new_process(code, tmp_path, **environment):
    prelude = f"""
import hashlib, os, resource, numpy as np, kvq
from kvq.workload import random_batch
layer = kvq.Config("turboquant_4bit_nc", "soa", 64, 6, 2, 16)
bundle = kvq.Bundle(kvq.compile(layer, "cpu", cache={str(tmp_path)!r}))
batch = random_batch(layer, [5000])
def attend():
    bundle["store"].run(batch)
    return hashlib.sha256(bundle["attention"].run(batch)["output"].tobytes()).hexdigest()
def count_threads():
    return len(os.listdir("/proc/self/task"))
"""
    environment |= {"PYTHONPATH": str(ROOT / "python"), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", prelude + code]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=60)


@pytest.mark.usefixtures("compiler")
def test_the_threads_follow_openmp_and_change_no_bit(tmp_path):
    code = "before = count_threads(); print(attend(), count_threads() - before)"
    one, three = (in_new_process(code, tmp_path, OMP_NUM_THREADS=n).split() for n in "13")
    assert (one[1], three[1]) == ("0", "2")
    assert one[0] == three[0]


@pytest.mark.usefixtures("compiler")
def test_a_forked_child_has_threads_of_its_own(tmp_path):
    code = """
expected = attend()
if child := os.fork():
    os.waitpid(child, 0)
print(attend() == expected, count_threads() >= 3, flush=True)
"""
    assert in_new_process(code, tmp_path, OMP_NUM_THREADS="3").split() == ["True"] * 4


@pytest.mark.usefixtures("compiler")
def test_memory_does_not_grow_with_the_context(tmp_path):
    code = """
attend()
batch |= {"block_table": np.zeros((1, 2**18), np.int32), "seq_lens": np.int32([2**22])}
batch["output"] = np.zeros_like(batch["query"])
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**22,) * 2)
bundle["attention"].launch(batch, checked=False)
print(np.isfinite(batch["output"].astype(float)).all())
"""
    assert in_new_process(code, tmp_path, OMP_NUM_THREADS="1") == "True\n"


@on_x86
@pytest.mark.usefixtures("compiler")
def test_a_shared_cache_keeps_each_machines_bundles_apart(tmp_path):
    code = "import json; print(json.dumps(bundle.manifest['features']))"
    in_new_process(code, tmp_path)
    features = in_new_process(code, tmp_path, GLIBC_TUNABLES="glibc.cpu.hwcaps=-AVX2")
    assert json.loads(features) == ["x86_64"]
