"""Runs kvq's tools on a program's text."""

import functools
import subprocess
import tempfile
from pathlib import Path

from kvq.compiler import CompileError, compile_bundle
from kvq.paths import KVQ_COMPILE


@functools.cache
def _workspace() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="kvq-")


def compile_text(program: str, chip: str) -> Path:
    """A bundle's folder, which lasts as long as this process."""
    folder = Path(tempfile.mkdtemp(dir=_workspace().name))
    (folder / "program.mlir").write_text(program)
    compile_bundle([str(folder / "program.mlir")], chip, folder)
    return folder


def run_passes(program: str, pipeline: str) -> str:
    command = [
        str(KVQ_COMPILE.with_name("kvq-opt")),
        "--allow-unregistered-dialect",
        f"--pass-pipeline=builtin.module({pipeline})",
    ]
    result = subprocess.run(command, input=program, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise CompileError(f"kvq-opt exited with {result.returncode}:\n{result.stderr}")
    return result.stdout
