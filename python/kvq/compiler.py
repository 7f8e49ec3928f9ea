"""Compiles in this process, through the compiler's C interface."""

import hashlib
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

from kvq import _extensions
from kvq._compiling.bundle_cache import fill, is_whole
from kvq._compiling.call import Call
from kvq._compiling.request import Program, Request, read_result, read_source
from kvq.config import Config
from kvq.diagnostics import CompileError, CompileWarning
from kvq.paths import COMPILER_LIBRARY, default_cache, tuned_schedules

__all__ = [
    "CompileError",
    "Config",
    "cached_bundle",
    "compile",
    "compile_bundle",
    "emit",
    "run_options",
    "run_pipeline",
]

Folder = str | os.PathLike[str]
# Files beside a kept bundle: its warnings, if it has any, and which compiler wrote it.
_WARNINGS, _STAMP = "warnings.txt", "compiler.txt"


def compile(
    program: Config | Call | Program,
    chip: str,
    *,
    splits: int | None = None,
    pipeline_options: str = "",
    cache: Folder | None = None,
) -> Path:
    """The folder of the bundle, for `Bundle`. It is compiled unless the cache holds it whole."""
    request = Request.of(program, chip, splits, pipeline_options)
    root = (default_cache() if cache is None else Path(cache).expanduser()).absolute()
    folder = root / request.digest(_extensions.compiler.VERSION, _compiler_digest())
    try:
        fill(folder, is_whole, lambda draft: _write(request, draft))
    except OSError as error:
        advice = "set KVQ_CACHE_DIR" if cache is None else "set `cache`"
        reason = f"cannot keep bundles in '{root}': {error.strerror}; {advice} to a writable folder"
        raise OSError(error.errno, reason) from error
    _warn(_kept_warnings(folder))
    return folder


def cached_bundle(
    config: Config | Call | Program, chip: str, folder: Folder, *, pipeline_options: str = ""
) -> Path:
    """A bundle in `folder`, compiled unless this compiler has put it there.

    Its name says nothing of the compiler, so a filled folder also serves a machine without one.
    """
    request = Request.of(config, chip, None, pipeline_options)
    words = [str(config) if isinstance(config, Config) else f"program-{request.digest()}", chip]
    name = quote("-".join(words + pipeline_options.split()), safe="+,=", errors="surrogateescape")
    bundle = Path(folder).expanduser() / name

    def is_current(kept: Path) -> bool:
        stamp, digest = kept / _STAMP, _compiler_digest().encode()
        return is_whole(kept) and stamp.is_file() and stamp.read_bytes() == digest

    def write(draft: Path) -> None:
        _write(request, draft)
        (draft / _STAMP).write_text(_compiler_digest())

    if COMPILER_LIBRARY.exists() or not bundle.exists():
        fill(bundle, is_current, write)
    _warn(_kept_warnings(bundle))
    return bundle


def compile_bundle(
    program: Config | Program, chip: str, directory: Folder, *, pipeline_options: str = ""
) -> None:
    """Writes the bundle to `directory`, as kvq-compile's -o does."""
    _warn(Request.of(program, chip, None, pipeline_options).run(o=directory).warnings)


def emit(
    program: Config | Program,
    chip: str,
    level: str,
    *,
    splits: int | None = None,
    pipeline_options: str = "",
) -> str:
    """The program at one of the levels of kvq-compile's --emit."""
    output = Request.of(program, chip, splits, pipeline_options).run(emit=level)
    _warn(output.warnings)
    return output.text


def run_pipeline(
    program: Program, pipeline: str, *, allow_unregistered_dialects: bool = False
) -> str:
    """The program after passes such as "kvq-fuse-rotation,func.func(cse)"."""
    arguments = read_source(program), _extensions.c_string(pipeline), allow_unregistered_dialects
    output = read_result(*_extensions.compiler.run_pipeline(*arguments))
    _warn(output.warnings)
    return output.text


def run_options(options: Mapping[str, str]) -> str:
    """What kvq-compile prints for these flags, which are named without their dashes."""
    output = Request(None, dict(options)).run()
    _warn(output.warnings, stacklevel=4)
    return output.text


def _compiler_digest() -> str:
    """Of all that decides a bundle, beside its request."""
    tuned = tuned_schedules()
    return _extensions.compiler.DIGEST + (hashlib.sha256(tuned).hexdigest() if tuned else "")


def _write(request: Request, folder: Path) -> None:
    if messages := request.run(o=folder).warnings:
        (folder / _WARNINGS).write_text("\n\n".join(messages), encoding="utf-8")


def _kept_warnings(folder: Path) -> list[str]:
    path = folder / _WARNINGS
    return path.read_text("utf-8", "replace").split("\n\n") if path.exists() else []


def _warn(messages: Iterable[str], stacklevel: int = 3) -> None:
    for message in messages:
        warnings.warn(message, CompileWarning, stacklevel)
