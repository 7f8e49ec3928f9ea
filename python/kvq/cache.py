"""Folders of compiled bundles that threads and processes share."""

import os
from collections.abc import Callable
from pathlib import Path

from kvq.saving import replacing


def default_cache() -> Path:
    if chosen := os.environ.get("KVQ_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvq")


def fill_once(folder: Path, write: Callable[[Path], object]) -> Path:
    """Has `write` make the folder, unless it is there.

    It appears whole or not at all, and never changes. Of racing callers, the first wins.
    """
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(folder) as draft:
            write(draft)
    except OSError:
        # A rename fails on the folder that another caller has filled.
        if not folder.exists():
            raise
    return folder
