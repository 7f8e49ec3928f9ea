"""Triton's output, which is known to work on the chips, agrees with NumPy on the emulator."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

from Docs.manual import PAGES
from Emulator.toolchain import CHIPS, tool
from Emulator.triton_probes import probes, results
from kvq.compiler import Config, compile_bundle
from peers import vllm_kernels

# Matrix, conversion and lane-move instructions, whose layouts are the easiest to misread.
DELICATE = re.compile(
    r"v_(mfma|smfmac|dot|cvt|perm|(read|readfirst|write)lane)|ds_(b?permute|swizzle|read.*_tr)"
    r"|global_load_lds"
)
DPP_CONTROL = re.compile(r"_dpp .*? (quad_perm|row_(?!mask)\w+|wave_\w+)")
FORMATS = (("turboquant_4bit_nc", "aos"), ("turboquant_4bit_nc", "soa"), ("ultraquant_4bit", "aos"))


@pytest.mark.parametrize("chip", CHIPS)
def test_triton_kernels_agree_with_numpy(chip):
    for name, probe in probes(chip).items():
        actual = results(chip)[name][0].astype(np.float64)
        np.testing.assert_array_equal(actual, probe.expected.astype(np.float64), err_msg=name)


def covered_by_outside_kernels(chip):
    covered = set()
    for _, executed, assembly in results(chip).values():
        covered |= {*executed, *DPP_CONTROL.findall(assembly)}
    # test_vllm.py checks the output of these two kernels.
    config = Config("turboquant_4bit_nc", "soa", 128, 12, 2, 16)
    covered |= vllm_kernels.count_store(chip, config, 4)["instructions"].keys()
    config = Config("ultraquant_4bit", "aos", 256, 8, 1, 32)
    if not vllm_kernels.unsupported("flydsl", chip, config):
        covered |= vllm_kernels.count_decode("flydsl", chip, config, 64)["instructions"].keys()
    return covered


def listed_as_uncovered(chip):
    manual = PAGES["emulator"].prose
    section = manual.split("### Instructions that no outside kernel covers")[1].split("\n#")[0]
    return set(re.findall(rf"^\| `(\w+)` \|[^|]*{chip}", section, re.M))


def used_by_kvq(chip, folder):
    used = set()
    shapes = ((64, 3, 1, 16, "f16"), (256, 32, 2, 32, "bf16"))
    layers = [(Config(*each, *shape), "") for each, shape in itertools.product(FORMATS, shapes)]
    ultraquant = Config("ultraquant_4bit", "soa", 128, 8, 2, 16)
    layers.append((replace(ultraquant, max_query_len=128, raw_chunk=True), ""))
    if chip == "gfx950":
        layers.append((ultraquant, "product-bits=8"))
    for config, options in layers:
        compile_bundle(config, chip, folder / str(config), pipeline_options=options)
        listing = tool("llvm-objdump", "-d", *(folder / str(config)).glob("*.hsaco")).decode()
        mnemonics = re.findall(r"^\t(\w+?)(?:_e32|_e64|_sdwa|_dpp)?\s", listing, re.M)
        used |= {*filter(DELICATE.match, mnemonics), *DPP_CONTROL.findall(listing)}
    return used


@pytest.mark.parametrize("chip", CHIPS)
def test_kvqs_delicate_instructions_are_covered_or_listed(chip, tmp_path):
    used = used_by_kvq(chip, tmp_path)
    covered, listed = covered_by_outside_kernels(chip), listed_as_uncovered(chip)
    assert "quad_perm" in used
    assert any(name.startswith("v_mfma") for name in used)
    assert used - covered - listed == set(), "add a probe, or a row in docs/emulator.md"
    assert listed & covered == set(), "docs/emulator.md lists a covered instruction"
