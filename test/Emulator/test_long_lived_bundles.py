"""An emulated bundle among a program's threads, launches and processors."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvq
from Emulator.toolchain import assemble
from kvq_testing import assert_refused, cmake_variable, kvq_run
from peers.emulator import Module

CONFIG = kvq.Config("fp8", "aos", head_dim=16, q_heads=1, kv_heads=1, block_size=16)


def test_threads_share_a_module_from_its_first_launch():
    """Instructions are decoded when first reached, so the threads race on each of them."""
    additions, threads = 2000, 4
    body = "v_mov_b32 v2, v0\n" + "v_add_u32 v2, 1, v2\n" * additions
    code = assemble(body + "global_store_dword v1, v2, s[4:5]")

    def work(module, start):
        data = np.zeros(64, np.uint32)
        start.wait()
        module.launch("k", [1], [64], {"data": data})
        return data

    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            with Module(code) as module:
                start = threading.Barrier(threads)
                for data in pool.map(work, [module] * threads, [start] * threads):
                    np.testing.assert_array_equal(data, np.arange(64) + additions)
                assert module.take_stats()["instructions"]["v_add_u32"] == threads * additions


@pytest.mark.parametrize(
    ("grids", "kept"), [([1] * 1030, 1024), ([1 << 17] * 3, 2), ([1, (1 << 18) + 1], 1)]
)
def test_every_launch_is_summed_and_only_the_latest_are_kept(grids, kept):
    with Module(assemble("")) as module:
        for grid in grids:
            module.launch("k", [grid], [1], {"data": np.zeros(1, np.uint32)})
        stats = module.take_stats()
        assert module.take_stats()["launch_count"] == 0
    assert (stats["launch_count"], stats["instructions"]["s_endpgm"]) == (len(grids), sum(grids))
    assert [launch["grid"][0] for launch in stats["launches"]] == grids[-kept:]


def test_a_processor_without_avx2_is_refused(tmp_path, monkeypatch):
    if not cmake_variable("KVQ_HOST_IS_X86_64_V3"):
        pytest.skip("this build needs no AVX2")
    bundle = kvq.compile(CONFIG, "gfx942", cache=tmp_path)
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-AVX2")
    result = kvq_run(bundle, "store", tmp_path / "in", tmp_path / "out", "--emulate")
    assert_refused(result, "the emulator needs avx2, which this processor lacks")


REPEATED_STORES = """
import resource, sys, kvq
from kvq.workload import random_batch
config = kvq.Config("turboquant_4bit_nc", "soa", head_dim=64, q_heads=4, kv_heads=2, block_size=16)
store = kvq.Bundle(kvq.compile(config, "gfx950", cache=sys.argv[1]), emulate=True)["store"]
batch = random_batch(config, lengths=[1])
for launches in (100, 2000):
    for _ in range(launches):
        store.run(batch)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
"""


def test_repeated_launches_do_not_grow_the_process(tmp_path):
    """In a process of its own, whose peak no other test has raised."""
    output = subprocess.check_output([sys.executable, "-c", REPEATED_STORES, tmp_path])
    before_mib, after_mib = map(int, output.split())
    assert after_mib - before_mib <= 16
