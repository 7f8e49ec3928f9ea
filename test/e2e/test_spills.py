"""CDNA kernels whose first code spills, and which are therefore generated again."""

import re

import pytest

import kvq
from e2e.harness import (
    assert_no_spills_and_matrix_cores,
    check_attention,
    check_store,
    filled_batch,
)
from kvq.compiler import compile_bundle
from kvq.config import Config
from kvq.workload import random_batch

WIDE = Config("turboquant_4bit_nc", "aos", 192, 32, 4, 16)
CROWDED = {
    "many arguments": ("gfx942", Config("kvq_4bit", "soa", 96, 8, 2, 16, max_query_len=70)),
    "many parts": ("gfx950", Config("octave_k3v4", "aos", 256, 8, 2, 16, max_query_len=70)),
    "many masks": (
        "gfx950",
        Config("turboquant_4bit_nc", "soa", 128, 14, 2, 16, "f16", max_query_len=70, window=99),
    ),
    "padded head": ("gfx942", WIDE),
    "latent": ("gfx950", Config("nvfp4_ds_mla", "aos", 576, 16, 1, 64, value_dim=512, latent=True)),
}
pytestmark = pytest.mark.usefixtures("compiler")


def read_code(program, folder, options=""):
    compile_bundle(program, "gfx942", folder, pipeline_options=options)
    return (folder / "kernels.hsaco").read_bytes()


@pytest.mark.parametrize("name", CROWDED)
def test_they_are_right_and_spill_nothing(target_for, name):
    cdna, config = CROWDED[name]
    target = target_for(cdna)
    assert_no_spills_and_matrix_cores(target, config)
    check_store(target, config, random_batch(config, [40]))
    queries = [60, 1] if config.max_query_len else None
    check_attention(target, config, filled_batch(config, [150, 37], query_lengths=queries))


def test_a_schedule_that_was_asked_for_stays(tmp_path):
    lowered = kvq.emit(WIDE, "gfx942", "lowering")
    step = re.search(r"step_tokens = (\d+)", lowered)[1]
    with pytest.warns(kvq.CompileWarning, match="decode spills"):
        given = read_code(lowered, tmp_path / "given")
    with pytest.warns(kvq.CompileWarning, match="decode spills"):
        assert read_code(WIDE, tmp_path / "option", f"step-tokens={step}") == given


def test_equal_layers_step_down_together(tmp_path):
    program = kvq.emit(WIDE, "gfx942", "fused")
    layer = re.search(r"  func.func @attention.*?\n  }\n", program, re.DOTALL)[0]
    twins = program.replace(layer, layer + layer.replace("@attention", "@twin"))
    read_code(twins, tmp_path / "twins")
    bundle = kvq.Bundle(tmp_path / "twins", emulate=True)
    launches = [bundle[name].manifest["launches"] for name in ("attention", "twin")]
    assert launches[0] == launches[1]
    assert "decode would spill" in bundle["twin"].manifest["remarks"][-1]
    assert {launch["resources"]["spills"] for launch in launches[0]} == {0}
