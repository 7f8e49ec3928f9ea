"""Folders of compiled bundles that threads and processes share."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path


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
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as workspace:
        draft = Path(workspace, "bundle")
        write(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise
    return folder
