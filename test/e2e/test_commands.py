"""The demo, the hardware report and the examples of docs/runtime.md."""

import os
import re
import subprocess
import sys

import pytest

from kvq.paths import BUILD, ROOT
from kvq_testing import StandInHip, assert_refused, assert_succeeded, cmake_variable


@pytest.fixture(autouse=True)
def _emulator_only(request, monkeypatch):
    if request.config.option.hardware:
        pytest.skip("these commands choose their own backend")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))


def run(*command, folder=None):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def run_module(name, *options):
    """What the script of that name runs once it has built the project."""
    return run(sys.executable, "-m", f"kvq.{name}", *options)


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


def test_documented_examples(monkeypatch, tmp_path):
    page = (ROOT / "docs" / "runtime.md").read_text()
    blocks = re.findall(r"^```(sh|python|c)\n(.*?)^```", page, re.M | re.S)
    assert {language for language, _ in blocks} == {"sh", "python", "c"}
    monkeypatch.setenv("PATH", str(BUILD / "bin"), prepend=os.pathsep)
    compile_c = [cmake_variable("CMAKE_C_COMPILER"), "-std=c11", "-Wall", "-Werror", "-shared"]
    compile_c += ["-fPIC", f"-I{ROOT}/include", f"-L{BUILD}/lib", "-Wl,--no-undefined"]
    for language, code in blocks:
        source = tmp_path / f"example.{language}"
        source.write_text(code)
        commands = {
            "sh": ["bash", "-e", source],
            "python": [sys.executable, source],
            "c": [*compile_c, source, "-lkvq-runtime"],
        }
        assert_succeeded(run(*commands[language], folder=tmp_path))
