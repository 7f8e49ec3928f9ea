"""The examples of docs/models.md run as they stand."""

import os
import re
import subprocess

from kvq.paths import KVQ_COMPILE, ROOT
from kvq_testing import assert_succeeded

PAGE = ROOT / "docs" / "models.md"


def block(language):
    (text,) = re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    return text


def test_the_command_prints_what_the_page_shows(monkeypatch, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("PATH", str(KVQ_COMPILE.parent), prepend=os.pathsep)
    result = subprocess.run(block("sh"), shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert_succeeded(result)
    assert result.stdout == block("text")
    assert len(list(tmp_path.glob("gpt-oss/*-decode/manifest.json"))) == 4


def test_the_python_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("KVQ_CACHE_DIR", str(tmp_path))
    names = {}
    exec(compile(block("python"), PAGE, "exec"), names)
    assert names["bundle"].chip == "gfx950"
