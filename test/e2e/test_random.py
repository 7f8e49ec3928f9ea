"""Seeded random batches over the supported range, and what the code objects are made of."""

import itertools
import re
import subprocess
import zlib

import numpy as np
import pytest

from covering_set import BLOCK_SIZES, DTYPES, HEAD_DIMS, KV_HEADS, SPLITS, covering_set
from harness import FORMATS, check_attention, check_store, filled_batch
from kvq.workload import random_batch
from kvq_testing import llvm_tool


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        chips = metafunc.config.option.chip
        if metafunc.function is not test_store_then_attend:
            chips = [chip for chip in chips if chip.startswith("gfx")]
        cases = [(chip, config) for chip in chips for config in covering_set(chip)]
        metafunc.parametrize("case", cases, ids=lambda case: f"{case[0]}-{case[1]}")


@pytest.mark.parametrize("gpu", ["gfx950", "gfx942"])
def test_the_set_covers_the_range(gpu):
    configs = covering_set(gpu)
    assert {c.q_heads // c.kv_heads for c in configs} == set(range(1, 17))
    assert {(c.preset, c.layout, c.head_dim, c.dtype) for c in configs} == {
        (*cache_format, head_dim, dtype)
        for cache_format, head_dim, dtype in itertools.product(FORMATS, HEAD_DIMS, DTYPES)
    }
    for cache_format in FORMATS:
        own = [c for c in configs if (c.preset, c.layout) == cache_format]
        assert {c.kv_heads for c in own} == set(KV_HEADS)
        assert {c.block_size for c in own} == set(BLOCK_SIZES)
    assert {c.splits for c in configs} == set(SPLITS)


def test_store_then_attend(target_for, case):
    chip, config = case
    seed = zlib.crc32(f"{chip}-{config}".encode())
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([rng.integers(260, 400), *rng.integers(1, 70, rng.integers(1, 5))])
    batch = random_batch(config, lengths.tolist(), seed)
    batch["cache"][...] = rng.integers(0, 256, batch["cache"].shape)
    check_store(target_for(chip), config, batch)
    check_attention(target_for(chip), config, batch)


def test_nothing_spills_and_attention_uses_the_matrix_cores(target_for, case):
    chip, config = case
    (code_object,) = target_for(chip).compile(config).glob("*.hsaco")
    notes = subprocess.check_output([llvm_tool("llvm-readelf"), "--notes", code_object], text=True)
    for field in ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size"):
        assert set(re.findall(rf"\.{field}:\s+(\d+)", notes)) == {"0"}, field
    assembly = subprocess.check_output([llvm_tool("llvm-objdump"), "-d", code_object], text=True)
    assert "v_mfma" in assembly


def test_matrix_instructions_grow_with_the_context(target, config):
    if not target.emulated:
        pytest.skip("only the emulator counts instructions")
    counts = []
    for length in (64, 1024):
        target.load(config).take_emulator_stats()
        check_attention(target, config, filled_batch(config, [length]))
        executed = target.load(config).take_emulator_stats()["instructions"]
        counts.append({name: n for name, n in executed.items() if name.startswith("v_mfma")})
    assert sum(counts[1].values()) > sum(counts[0].values()) > 0
    takes_fp4 = any("f8f6f4" in name for name in counts[1])
    assert takes_fp4 == (target.chip == "gfx950" and config.preset == "ultraquant_4bit")
