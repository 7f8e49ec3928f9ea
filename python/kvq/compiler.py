"""Calls kvq-compile."""

import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kvq.config import Config
from kvq.paths import KVQ_COMPILE

__all__ = ["CompileError", "Config", "cached_bundle", "compile_bundle"]

# Linux refuses an argument of 128 KiB, which a rotation's matrix can pass.
_LONGEST_ARGUMENT = 4096


class CompileError(RuntimeError):
    pass


def compile_bundle(arguments: Sequence[str], chip: str, directory: Path) -> None:
    """Compiles a program's path, or a Config's flags, into `directory`."""
    with tempfile.NamedTemporaryFile("w", suffix=".flags") as file:
        if any(len(argument) > _LONGEST_ARGUMENT for argument in arguments):
            print(shlex.join(arguments), file=file, flush=True)
            arguments = [f"@{file.name}"]
        command = [str(KVQ_COMPILE), *arguments, "--chip", chip, "-o", str(directory)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise CompileError(f"{' '.join(command)} exited with {result.returncode}:\n{result.stderr}")


def cached_bundle(config: Config, chip: str, bundles: Path) -> Path:
    """The configuration's folder in `bundles`, compiled unless it is there. Processes may race."""
    folder = bundles / f"{config}-{chip}"
    if not folder.exists():
        bundles.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=bundles) as workspace:
            compile_bundle(config.flags(), chip, Path(workspace, "bundle"))
            try:
                Path(workspace, "bundle").rename(folder)
            except OSError:
                if not folder.exists():
                    raise
    return folder
