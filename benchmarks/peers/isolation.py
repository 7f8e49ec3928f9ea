"""Installs the peers, and calls them in a child process.

The child replaces torch with a stand-in and loads two more LLVMs, which no caller should share.
"""

import contextlib
import fcntl
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from kvq.paths import BUILD, ROOT
from peers.emulator import Stats

PACKAGES = BUILD / "peers"
_REQUIREMENTS = Path(__file__).with_name("requirements.txt")


class PeerError(RuntimeError):
    """A peer failed to compile or to run. The message holds the child's traceback."""


def install() -> None:
    stamp = PACKAGES / _REQUIREMENTS.name
    with (BUILD / "peers.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == _REQUIREMENTS.read_text():
            return
        print(f"kvq: installing {_REQUIREMENTS} into {PACKAGES}", file=sys.stderr)
        shutil.rmtree(PACKAGES, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        options = ["--no-deps", "--no-compile", "--only-binary=:all:", f"--target={PACKAGES}"]
        subprocess.run([*pip, *options, "-r", str(_REQUIREMENTS)], check=True)
        shutil.copy(_REQUIREMENTS, stamp)


def _stand_in_rocm() -> Path:
    """FlyDSL links with the ld.lld of a ROCm folder. Ours serves."""
    cache = (BUILD / "CMakeCache.txt").read_text()
    llvm = Path(re.findall(r"^LLVM_DIR:\w+=(.*)$", cache, re.M)[0]).parents[2]
    rocm = PACKAGES / "rocm"
    (rocm / "amdgcn").mkdir(parents=True, exist_ok=True)
    bitcode = PACKAGES / "triton" / "backends" / "amd" / "lib"
    for link, target in ((rocm / "llvm", llvm), (rocm / "amdgcn" / "bitcode", bitcode)):
        with contextlib.suppress(FileExistsError):
            link.symlink_to(target)
    return rocm


def call(chip: str, function: str, *arguments: Any, path: Path | None = None) -> tuple[Any, Stats]:
    """Calls `module:function`, with `path` importable, on an emulated chip.

    Returns its result and the stats of every kernel that it launched.
    """
    install()
    folders = [PACKAGES, ROOT / "benchmarks", ROOT / "python", *([path] if path else [])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "OPENBLAS_NUM_THREADS": "1",
        "TRITON_CACHE_DIR": str(PACKAGES / "cache" / "triton"),
        "FLYDSL_RUNTIME_CACHE_DIR": str(PACKAGES / "cache" / "flydsl"),
        "FLYDSL_GPU_ARCH": chip,
        "ARCH": chip,
        "COMPILE_ONLY": "1",
        "ROCM_PATH": str(_stand_in_rocm()),
    }
    with tempfile.NamedTemporaryFile() as reply:
        child = subprocess.run(
            [sys.executable, "-m", "peers.child", chip, function, reply.name],
            input=pickle.dumps(arguments),
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if child.returncode != 0:
            raise PeerError(f"{function} failed on {chip}:\n{child.stdout.decode()}")
        result, stats = pickle.load(reply)
    return result, stats
