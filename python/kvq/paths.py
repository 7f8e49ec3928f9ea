"""Where the tools and libraries are: inside an installed package, or in a checkout's build."""

import errno
import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# These two mean something only in a checkout.
ROOT = _PACKAGE.parents[1]
BUILD = Path(os.environ.get("KVQ_BUILD_DIR") or ROOT / "build")

PREFIX = _PACKAGE / "prefix" if (_PACKAGE / "prefix").is_dir() else BUILD
EXTENSIONS = PREFIX / "python"
KVQ_COMPILE = PREFIX / "bin" / "kvq-compile"
KVQ_OPT = PREFIX / "bin" / "kvq-opt"
KVQ_RUN = PREFIX / "bin" / "kvq-run"
RUNTIME_LIBRARY = PREFIX / "lib" / "libkvq-runtime.so.0"
COMPILER_LIBRARY = PREFIX / "lib" / "libkvq-compiler.so.0"


def default_cache() -> Path:
    """Where kvq.compile keeps bundles."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        return Path(os.environ.get("KVQ_CACHE_DIR") or Path(shared, "kvq")).expanduser()
    except RuntimeError as error:
        reason = "expected a home folder to keep bundles in, got none; set KVQ_CACHE_DIR"
        raise OSError(errno.ENOENT, reason) from error


def tuned_schedules() -> bytes:
    """What kvq-compile --tune has saved, which the compiler reads too."""
    if (name := os.environ.get("KVQ_SCHEDULES", "")).lower() == "none":
        return b""
    try:
        return Path(name or default_cache() / "schedules.json").read_bytes()
    except OSError:
        # The compiler does without the usual file, and reports one that was asked for.
        return os.fsencode(name)
