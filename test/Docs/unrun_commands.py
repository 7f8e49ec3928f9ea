"""The manual's commands that no test runs. Each must exist, and know the flags that it is given."""

import functools
import os
import re
import shlex
import subprocess

from kvq.paths import ROOT

_PYTEST = "python -m pytest --help"
_HEADER = "test -x {0} && sed '/^[^#]/q' {0}"

# A command's start, and the command that prints its flags. None is for another project's tool.
UNRUN = {
    # These install, or are the tests themselves.
    r"scripts/(build|test(-sanitized)?|lint|fuzz|plant-faults|sweep-models|install-\w+)": _HEADER,
    r"pip (install|wheel)": "python -m {0} --help",
    r"(KVQ_FUZZ_\w+=\d+ )*(build/venv/bin/|(build/hosts/bin/)?python -m )?pytest": _PYTEST,
    # These build first, which a test must not. test/e2e/test_commands.py runs their modules.
    r"scripts/demo": "test -x {0} && python -m kvq.demo --help",
    r"scripts/hardware-report": "test -x {0} && python -m kvq.hardware_report --help",
    # These take many minutes.
    r"scripts/benchmark-cdna": "test -x {0} && python -m cdna --help",
    r"scripts/benchmark-scaling": "test -x {0} && python -m scaling --help",
    r"python -m kvq\.accuracy": "cat python/kvq/accuracy/__main__.py",
    r"python -m kvq\.calibrate": "cat python/kvq/calibrate/__main__.py",
    r"PYTHONPATH=python build/hosts/bin/python (?P<tool>benchmarks/latent_accuracy.py)": "cat {0}",
    r"head (?=.*Opticks)": "head --help",
    # These need a GPU.
    r"(PYTHON=\w+ )?(?P<tool>scripts/benchmark-h100)": "test -x {0} && python -m h100 --help",
    r"PYTHONPATH=python python3 (?P<tool>benchmarks/byte_accuracy.py)": "cat {0}",
    r"(PYTHON=\w+ )?(?P<tool>scripts/benchmark-serving)": "test -x {0} && python -m serving --help",
    r"build/hosts/bin/python (?P<tool>examples/iree_decode.py)(?= --run gfx942)": "cat {0}",
    r"compute-sanitizer --tool (mem|race)check build/venv/bin/pytest": _PYTEST,
    r"vllm serve": None,
}


@functools.cache
def _printed(command):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}/benchmarks:{ROOT}/python"}
    return subprocess.check_output(command, shell=True, cwd=ROOT, env=environment, text=True)


def _check_if_listed(place, command):
    for start, usage in UNRUN.items():
        if not (match := re.match(start, command)):
            continue
        if usage:
            known = _printed(usage.format(match.groupdict().get("tool", match[0])))
            for word in shlex.split(command[match.end() :], comments=True):
                if flag := re.match(r"--?[a-z][\w-]*", word):
                    assert re.search(rf"(?<![\w-]){flag[0]}(?![\w-])", known), f"{place}: no {word}"
                elif re.match(r"(test|examples|scripts)/", word):
                    assert (ROOT / word).exists(), f"{place}: no {word}"
        return True
    return False


def without_unrun_commands(block):
    """Checks the listed commands of an `sh` block, and returns the rest."""
    lines = []
    for line in block.text.replace("\\\n", "").splitlines():
        commands = line.split(" && ")
        lines.append(" && ".join(c for c in commands if not _check_if_listed(block.place, c)))
    return "\n".join(lines)
