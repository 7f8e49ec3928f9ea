"""Calls kvq-compile."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from kvq.cache import fill_once
from kvq.config import Config
from kvq.diagnostics import CompileError
from kvq.paths import KVQ_COMPILE

__all__ = ["CompileError", "Config", "cached_bundle", "compile_bundle"]

# Linux refuses an argument of 128 KiB, which a rotation's matrix can pass.
_LONGEST_ARGUMENT = 4096


def compile_bundle(arguments: Sequence[str], chip: str, directory: Path) -> None:
    """Compiles a program's path, or a Config's flags, into `directory`."""
    with tempfile.NamedTemporaryFile("w", suffix=".flags", errors="surrogateescape") as file:
        if any(len(argument) > _LONGEST_ARGUMENT for argument in arguments):
            # LLVM, unlike a shell, reads a backslash as an escape even between quotes.
            escaped = (re.sub(r"[\\'\"\s]", r"\\\g<0>", argument) for argument in arguments)
            print(*escaped, file=file, flush=True)
            arguments = [f"@{file.name}"]
        command = [str(KVQ_COMPILE), *arguments, f"--chip={chip}", f"-o={directory}"]
        result = subprocess.run(command, capture_output=True, errors="replace", check=False)
    if result.returncode != 0:
        raise CompileError(f"{' '.join(command)} exited with {result.returncode}:\n{result.stderr}")


def cached_bundle(config: Config, chip: str, bundles: Path) -> Path:
    """The configuration's folder in `bundles`, compiled unless it is there. Processes may race.

    The name says nothing of the compiler, so a filled folder also serves a machine without one.
    """
    folder = bundles / quote(f"{config}-{chip}", safe="+,=", errors="surrogateescape")
    return fill_once(folder, lambda draft: compile_bundle(config.flags(), chip, draft))
