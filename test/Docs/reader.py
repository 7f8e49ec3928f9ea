"""Follows a page as a user would, block after block, in a folder of its own.

| Fence | What is done with the block |
|---|---|
| `sh` | Run. A command that `unrun_commands` lists is only checked |
| `python` | Run, with the names that earlier blocks defined |
| `mlir` | Parsed and verified |
| `c` | Compiled and linked, and run if it has a `main` |
| `text`, or none | Nothing, so it may hold no command |
| Any, with `from=FILE` | Found in that file, of the folder or else of the checkout |
| Any, with `from=output` | Found in what the last `sh` block printed |
"""

import os
import re
import subprocess
from pathlib import Path

from Docs.manual import PAGES
from Docs.unrun_commands import without_unrun_commands
from kvq.paths import BUILD, KVQ_OPT, ROOT
from kvq_testing import cmake_variable

_COMMAND = re.compile(r"^\s*(\$ |kvq-\w+ |scripts/|build/|python3? |pip |pytest |import )", re.M)


def first_missing_piece(excerpt, whole):
    """`...` stands for any text. Spaces, SSA names and the numbers of aliases do not count."""

    def plain(text):
        return re.sub(r"\s|(?<=%)\w+", "", re.sub(r"([#!][a-z_]+)\d+\b", r"\1", text))

    rest = plain(whole)
    for piece in filter(str.strip, excerpt.split("...")):
        _, found, rest = rest.partition(plain(piece))
        if not found:
            return piece
    return None


class Reader:
    """`output` is all that the commands printed, and `names` all that the Python defined."""

    def __init__(self, monkeypatch, folder):
        self.output = ""
        self.names = {}
        self._last_output = ""
        self._monkeypatch = monkeypatch
        self._folder = folder
        for name in ("benchmarks", "build", "examples"):
            (folder / name).symlink_to(ROOT / name)
        monkeypatch.chdir(folder)
        monkeypatch.setenv("KVQ_CACHE_DIR", str(folder / "compiled"))
        monkeypatch.delenv("KVQ_SCHEDULES")
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
        for tools in (BUILD / "venv" / "bin", BUILD / "bin"):
            monkeypatch.setenv("PATH", str(tools), prepend=os.pathsep)

    def follow(self, page):
        ways = {
            "sh": self._run_shell,
            "python": self._run_python,
            "mlir": self._verify_mlir,
            "c": self._build_c,
            "text": self._refuse_commands,
            "": self._refuse_commands,
        }
        for block in PAGES[page].blocks():
            way = self._find_excerpt if block.source else ways.get(block.language)
            assert way, f"{block.place}: expected `from=` or one of the languages {list(ways)}"
            way(block)
        return self

    def _run(self, block, *command, given=""):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        result = subprocess.run(command, input=given, text=True, **streams)
        assert result.returncode == 0, f"{block.place}: {result.stdout}"
        return result.stdout

    def _run_shell(self, block):
        # A `cd` lasts into the next block.
        ended_in = self._folder / "ended-in"
        script = f"{without_unrun_commands(block)}\nprintf %s \"$PWD\" > '{ended_in}'"
        self._last_output = self._run(block, "bash", "-e", "-o", "pipefail", "-c", script)
        self.output += self._last_output
        self._monkeypatch.chdir(ended_in.read_text())

    def _run_python(self, block):
        exec(compile(block.text, block.place, "exec"), self.names)

    def _verify_mlir(self, block):
        is_attribute = re.match(r"#kvq\w*\.", block.text)
        self._run(block, KVQ_OPT, given="#example = " + block.text if is_attribute else block.text)

    def _build_c(self, block):
        is_program = "int main(" in block.text
        command = [cmake_variable("CMAKE_C_COMPILER"), "-std=c11", "-Wall", "-Werror", "-xc", "-"]
        command += [f"-I{ROOT}/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib,--no-undefined"]
        command += ["-lkvq-compiler", "-lkvq-runtime"]
        command += [] if is_program else ["-shared", "-fPIC"]
        self._run(block, *command, "-o", "example", given=block.text)
        if is_program:
            self._run(block, "./example")

    def _refuse_commands(self, block):
        assert not _COMMAND.search(block.text), f"{block.place}: expected no command in `text`"

    def _find_excerpt(self, block):
        if block.source == "output":
            whole = self._last_output
        else:
            written = Path(block.source)
            whole = (written if written.exists() else ROOT / block.source).read_text()
        missing = first_missing_piece(block.text, whole)
        assert missing is None, f"{block.place}: {block.source} lacks, in this order: {missing}"
