"""Joining sources for clang-tidy loses no finding, and invents none."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from kvq.paths import ROOT

CLEAN = '#include "Shared.h"\n#include <cstddef>\n\nint first() { return shared(); }\n'


@pytest.fixture
def tidy(tmp_path):
    """Checks files of one folder. Gives the status and the findings."""
    if not shutil.which("clang-tidy-22"):
        pytest.skip("scripts/lint installs clang-tidy-22")
    folder, build = tmp_path / "lib" / "Part", tmp_path / "build"
    folder.mkdir(parents=True)
    build.mkdir()
    (folder / "Shared.h").write_text("int shared();\n")

    def run(**texts):
        sources = [folder / f"{name}.cpp" for name in texts]
        for source, text in zip(sources, texts.values(), strict=True):
            source.write_text(text)
        commands = [
            {"directory": str(build), "file": str(path), "command": f"c++ -w -o x.o -c {path}"}
            for path in sources
        ]
        (build / "compile_commands.json").write_text(json.dumps(commands))
        command = [sys.executable, ROOT / "scripts" / "tidy.py", "--build", build, *sources]
        result = subprocess.run(command, capture_output=True, text=True)
        findings = re.findall(r"(\w+\.cpp:\d+):\d+: error: .* \[([\w-]+)", result.stdout)
        return result.returncode, findings

    return run


def test_findings_name_their_own_file_and_line(tidy):
    planted = "#include <cstddef>\nusing std::byte;\nnamespace alias = std;\nint Bad_Name();\n"
    twice = '#include "Shared.h"\n#include "Shared.h"\n'
    status, findings = tidy(A=CLEAN, B=planted, C=twice)
    assert status == 1
    assert findings == [
        ("B.cpp:2", "misc-unused-using-decls"),
        ("B.cpp:3", "misc-unused-alias-decls"),
        ("B.cpp:4", "readability-identifier-naming"),
        ("C.cpp:2", "readability-duplicate-include"),
    ]


@pytest.mark.parametrize("other", ["long", "short"], ids=["redefined", "ambiguous"])
def test_clashing_names_are_no_finding_and_hide_none(tidy, other):
    first = "static int local(long x) { return 1; }\n"
    second = f"static int local({other} x) {{ return 2; }}\nint Bad_Name() {{ return local(0); }}\n"
    assert tidy(A=first, B=second, C=CLEAN) == (1, [("B.cpp:2", "readability-identifier-naming")])


def test_clean_files_pass(tidy):
    assert tidy(A=CLEAN, B=CLEAN.replace("first", "second")) == (0, [])


def test_a_file_that_does_not_compile_fails(tidy):
    status, findings = tidy(A=CLEAN, B="int second() { return missing; }\n")
    assert (status, findings) == (1, [("B.cpp:1", "clang-diagnostic-error")])
