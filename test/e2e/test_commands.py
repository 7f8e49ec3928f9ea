"""The demo and the hardware report."""

import os
import re
import subprocess
import sys

import pytest

from kvq.paths import ROOT
from kvq_testing import assert_refused, assert_succeeded
from stand_in_hip import StandInHip


@pytest.fixture(autouse=True)
def _emulator_only(request, monkeypatch):
    if request.config.option.hardware:
        pytest.skip("these commands choose their own backend")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))


def run_module(name, *options):
    """What the script of that name runs once it has built the project."""
    command = [sys.executable, "-m", f"kvq.{name}", *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_demo(chip, tmp_path):
    result = run_module("demo", "--chip", chip, "--tokens", "200", "--output", tmp_path)
    assert_succeeded(result)
    assert re.findall(r"compression +(\S+)x", result.stdout) == ["3.82", "3.76"]
    assert chip == "cpu" or "lowering" in result.stdout
    losses = re.findall(r"(\S+) against unquantized", result.stdout)
    assert [0.01 < float(loss) < 0.5 for loss in losses] == [True, True]
    code_objects = re.findall(r"code object +(\S+)", result.stdout)
    assert [os.path.isfile(path) for path in code_objects] == [True, True]


def hardware_report(checks):
    return run_module("hardware_report", "--shape=2,8,1,64,40", "--replays=1", f"--checks={checks}")


def test_hardware_report_through_the_stand_in(monkeypatch, tmp_path):
    hip = StandInHip(monkeypatch, tmp_path, "gfx942")
    result = hardware_report("turboquant_4bit_nc-soa and (around_a_block or padded_heads)")
    assert_succeeded(result)
    assert "Device: stand-in on the emulator, not a GPU (gfx942)" in result.stdout
    assert "2 passed" in result.stdout
    assert result.stdout.count("| custom | 2 | 8/1 | 64 | 40 |") == 4
    assert result.stdout.endswith("Result: PASS\n")
    assert "hipGraphLaunch" in hip.take_calls()


def test_hardware_report_refuses_another_gpu(monkeypatch, tmp_path):
    StandInHip(monkeypatch, tmp_path, "gfx90a")
    assert_refused(hardware_report(""), "found no MI300X or MI355X", "is a gfx90a")
