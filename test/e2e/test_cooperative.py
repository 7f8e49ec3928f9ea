"""Workgroups whose waves share each step's decoding. The emulator reports any race on LDS."""

import re
from dataclasses import replace

import numpy as np
import pytest

import kvq
from e2e.chips import with_options
from e2e.harness import STANDARD_CONFIGS, assert_within, expected_attention, filled_batch
from kvq.config import Config
from kvq.formats import Codebook

PREFILL = Config("turboquant_4bit_nc", "aos", 128, 8, 2, 16, max_query_len=70, raw_chunk=True)
CONFIGS = [
    *(replace(config, max_query_len=70) for config in STANDARD_CONFIGS),
    replace(PREFILL, window=40, soft_cap=4, spans=True, alibi=True),
    replace(PREFILL, head_dim=256, value_dim=64, value=Codebook(4, "corrected")),
]
LENGTHS, QUERIES = [150, 9, 75], [70, 1, 30]
pytestmark = pytest.mark.filterwarnings("ignore:.*spills:kvq.CompileWarning")


@pytest.mark.parametrize("waves", [2, 8])
@pytest.mark.configs(CONFIGS, on_every_chip=True)
def test_prefill(target, config, waves):
    if target.chip == "cpu":
        pytest.skip("the cpu has no waves")
    batch = filled_batch(config, LENGTHS, query_lengths=QUERIES)
    program = with_options(config, f"cooperative=true waves={waves} workgroups=12")
    assert_within(target.attend(program, batch), expected_attention(config, batch))


@pytest.mark.usefixtures("compiler")
def test_waves_without_queries_multiply_nothing(tmp_path):
    config = replace(PREFILL, raw_chunk=False)
    program = kvq.emit(config, "gfx950", "graph")
    folder = kvq.compile(program, "gfx950", cache=tmp_path, pipeline_options="cooperative=true")
    bundle = kvq.Bundle(folder, emulate=True)

    def count_products(rows):
        bundle["attention"].run(filled_batch(config, [256], query_lengths=[rows]))
        counts = bundle.take_emulator_stats()["instructions"]
        return sum(count for name, count in counts.items() if name.startswith("v_mfma"))

    # Four heads for each row: the queries of three waves, and of six.
    assert 2 * count_products(24) == count_products(48)


def at_tile_level():
    options = "cooperative=true workgroups=4"
    return kvq.emit(PREFILL, "gfx942", "tile", pipeline_options=options)


@pytest.mark.usefixtures("compiler")
def test_a_team_loads_each_byte_of_the_cache_once(tmp_path):
    config = replace(PREFILL, raw_chunk=False)
    folder = kvq.compile(config, "gfx950", cache=tmp_path, pipeline_options="workgroups=1")
    bundle = kvq.Bundle(folder, emulate=True)

    def count_bytes(tokens):
        bundle["attention"].run(filled_batch(config, [tokens], query_lengths=[20]))
        return bundle.take_emulator_stats()["buffers"]["cache"]["bytes_read"]

    # The lanes of a row each load its fields.
    assert count_bytes(512) - count_bytes(256) < 1.25 * 256 * config.kv_heads * config.slot_bytes


@pytest.mark.usefixtures("compiler")
def test_each_barrier_is_needed(tmp_path):
    """Compiling inserts the barriers again, so they are removed at the next level."""
    lines = kvq.emit(at_tile_level(), "gfx942", "scheduled").splitlines()
    first = next(i for i, line in enumerate(lines) if "func @kvq_attention_prefill" in line)
    last = next(i for i, line in enumerate(lines) if "func @kvq_attention_decode" in line)
    barriers = [i for i in range(first, last) if "gpu.barrier" in lines[i]]
    assert len(barriers) == 2
    batch = filled_batch(PREFILL, [700], query_lengths=[70])
    # One comes before a step's tiles are written, and one before they are read.
    for index in barriers:
        folder = kvq.compile("\n".join(np.delete(lines, index)), "gfx942", cache=tmp_path)
        with pytest.raises(kvq.KvqError, match=r"barrier|nothing wrote"):
            kvq.Bundle(folder, emulate=True)["attention"].run(batch)


@pytest.mark.usefixtures("compiler")
def test_a_barrier_that_only_some_waves_reach_is_refused():
    program = re.sub("kvq_tile.workgroup_id", "kvq_tile.wave_id", at_tile_level())
    with pytest.raises(kvq.CompileError, match="expected all waves of a workgroup to reach"):
        kvq.emit(program, "gfx942", "asm")
