"""What can be checked of the NVIDIA output without a GPU."""

import re
import subprocess
from dataclasses import replace

import pytest

from e2e.chips import with_options
from e2e.covering_set import covering_set
from e2e.harness import TEAM_CONFIGS, holds_rows_twice
from e2e.test_byte_products import BYTE_CONFIGS, OPTION
from e2e.test_prefill import PREFILL_CONFIGS
from e2e.test_variants import VARIANT_CONFIGS
from kvq.benchmark import FOUR_BIT_PRESETS, SHAPES
from kvq.config import Config
from kvq.formats import MXFP4, Codebook, Float, Format, Uniform
from peers import isolation

CHIP = "sm_90"
BENCHMARKED = [
    SHAPES[shape].config(preset, layout)
    for shape, layout in (("A", "soa"), ("F", "aos"))
    for preset in FOUR_BIT_PRESETS
]
FREE_COMBINATIONS = [config for config in covering_set(CHIP) if config.preset is None]
LATENT = Config("turboquant_4bit_nc", "soa", 576, 64, 1, 64, value_dim=512, latent=True)
CONFIGS = [
    *BENCHMARKED,
    *FREE_COMBINATIONS,
    *VARIANT_CONFIGS[1:4],
    *TEAM_CONFIGS,
    *(Config(preset, "aos", 128, 32, 8, 16) for preset in FOUR_BIT_PRESETS),
    *PREFILL_CONFIGS[:2],
    replace(PREFILL_CONFIGS[0], raw_chunk=True),
    Config("fp8", "aos", 128, 32, 8, 16, max_query_len=512),
    Config("octave_k3v4", "aos", 128, 32, 8, 16, max_query_len=512),
    *(Config(preset, "aos", 256, 16, 2, 16, max_query_len=512) for preset in ("fp8", "bf16")),
    Config("turboquant_4bit_nc", "aos", 256, 16, 2, 16, max_query_len=512, raw_chunk=True),
    *(Config(preset, "aos", 512, 8, 2, 16) for preset in (*FOUR_BIT_PRESETS, "bf16", "fp8")),
    Config("turboquant_4bit_nc", "soa", 512, 8, 2, 16, max_query_len=512),
    LATENT,
    replace(LATENT, q_heads=32),
    replace(LATENT, layout="aos", q_heads=128),
    replace(LATENT, layout="aos", preset="mxfp4_mla", q_heads=32, sparse=True),
    replace(LATENT, layout="aos", preset="nvfp4_ds_mla", q_heads=16, max_query_len=512),
    replace(LATENT, layout="aos", preset="fp8_ds_mla", sparse=True),
]


@pytest.fixture(scope="session")
def ptxas(request):
    if request.config.option.hardware or request.config.option.compile_only:
        pytest.skip("the driver assembles the PTX")
    isolation.install()
    return isolation.PACKAGES / "triton" / "backends" / "nvidia" / "bin" / "ptxas"


def assemble(ptxas, bundle, folder):
    """Gives the PTX, and whether it spills."""
    ptx = bundle / "kernels.ptx"
    command = [ptxas, f"-arch={CHIP}a", "-v", ptx, "-o", folder / "kernels.cubin"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "wgmma.mma_async instructions are serialized" not in result.stderr
    spilled = set(re.findall(r"(\d+) bytes (?:stack frame|spill stores)", result.stderr))
    return ptx.read_text(), spilled != {"0"}


@pytest.mark.parametrize("configuration", CONFIGS, ids=str)
def test_ptxas_accepts_it_without_spills(target_for, ptxas, configuration, tmp_path):
    ptx, spills = assemble(ptxas, target_for(CHIP).compile(configuration), tmp_path)
    assert not spills or holds_rows_twice(configuration)
    assert re.search(r"mma\.sync\.aligned\.m16n8k16|wgmma\.mma_async", ptx)


@pytest.mark.parametrize(
    "configuration",
    [
        Config("kvq_4bit", "soa", 128, 6, 1, 16, max_query_len=512),
        Config("kvq_4bit", "soa", 512, 8, 2, 16, max_query_len=512, rope_channels=128),
        Config("octave_k3v4", "aos", 256, 16, 2, 16, max_query_len=512),
    ],
    ids=str,
)
def test_kernels_that_fill_the_registers_keep_their_products_in_flight(
    target_for, ptxas, configuration, tmp_path
):
    """These spill a little. With too few registers, ptxas would serialize the products too."""
    ptx, _ = assemble(ptxas, target_for(CHIP).compile(configuration), tmp_path)
    assert "wgmma.mma_async" in ptx


def test_ptxas_accepts_products_of_bytes(target_for, ptxas, tmp_path):
    bundle = target_for(CHIP).compile(with_options(BYTE_CONFIGS[0], OPTION))
    ptx, spills = assemble(ptxas, bundle, tmp_path)
    assert not spills
    assert "k32.s32.s8.s8" in ptx


@pytest.mark.parametrize("value", [Uniform(4), Codebook(4), Float("f16"), Float("bf16")], ids=str)
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_halves_at_odd_addresses_are_stored_as_bits(target_for, ptxas, value, dtype, tmp_path):
    """ptxas turns a byte store from an f16's register into a conversion to an integer."""
    config = Config(Format(MXFP4(), value, "aos"), "aos", 32, 2, 2, 16, dtype)
    ptx, cubin = target_for(CHIP).compile(config) / "kernels.ptx", tmp_path / "kernels.cubin"
    subprocess.run([ptxas, f"-arch={CHIP}a", ptx, "-o", cubin], check=True)
    code = subprocess.check_output([ptxas.with_name("nvdisasm"), cubin], text=True)
    assert "STG.E.U8" in code
    assert "F2I.U8" not in code
