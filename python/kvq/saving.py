"""Makes a file or a folder appear all at once, or not at all."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path of the same name to write, which becomes `path` unless the block raises."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as workspace:
        draft = Path(workspace, path.name)
        yield draft
        draft.replace(path)
