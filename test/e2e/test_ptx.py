"""What can be checked of the NVIDIA output without a GPU."""

import re
import subprocess
from dataclasses import replace

import pytest

from e2e.covering_set import covering_set
from e2e.harness import holds_rows_twice
from e2e.test_prefill import PREFILL_CONFIGS
from e2e.test_variants import VARIANT_CONFIGS
from kvq.benchmark import FOUR_BIT_PRESETS, SHAPES
from peers import isolation

CHIP = "sm_90"
BENCHMARKED = [
    SHAPES[shape].config(preset, layout)
    for shape, layout in (("A", "soa"), ("F", "aos"))
    for preset in FOUR_BIT_PRESETS
]
FREE_COMBINATIONS = [config for config in covering_set(CHIP) if config.preset is None]
CONFIGS = [
    *BENCHMARKED,
    *FREE_COMBINATIONS,
    *VARIANT_CONFIGS[1:4],
    *PREFILL_CONFIGS[:2],
    replace(PREFILL_CONFIGS[0], raw_chunk=True),
]


@pytest.fixture(scope="session")
def ptxas(request):
    if request.config.option.hardware or request.config.option.compile_only:
        pytest.skip("the driver assembles the PTX")
    isolation.install()
    return isolation.PACKAGES / "triton" / "backends" / "nvidia" / "bin" / "ptxas"


@pytest.mark.parametrize("configuration", CONFIGS, ids=str)
def test_ptxas_accepts_it_without_spills(target_for, ptxas, configuration, tmp_path):
    ptx = target_for(CHIP).compile(configuration) / "kernels.ptx"
    command = [ptxas, f"-arch={CHIP}a", "-v", ptx, "-o", tmp_path / "kernels.cubin"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    spilled = set(re.findall(r"(\d+) bytes (?:stack frame|spill stores)", result.stderr))
    assert spilled == {"0"} or holds_rows_twice(configuration)
    assert "wgmma.mma_async instructions are serialized" not in result.stderr
    assert re.search(r"mma\.sync\.aligned\.m16n8k16|wgmma\.mma_async", ptx.read_text())
