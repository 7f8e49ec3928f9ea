"""The compiled part of the package. Import it on first use: launching a bundle does without it."""

import kvq
from kvq.capi import KvqError, Status
from kvq.paths import EXTENSIONS

kvq.__path__.append(str(EXTENSIONS))
try:
    from kvq._native import DIGEST, VERSION, compile, import_array, run_pipeline
except ImportError as error:
    kvq.__path__.pop()
    raise KvqError(
        Status.UNAVAILABLE,
        f"expected kvq's compiler for this Python in {EXTENSIONS}, got: {error}; "
        "install the package with pip, or run scripts/build",
    ) from error

__all__ = ["DIGEST", "VERSION", "compile", "import_array", "run_pipeline"]
