"""Reads a safetensors file whose metadata holds a JSON header with a version."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open

Contents = TypeVar("Contents")


@dataclass(frozen=True)
class FileKind:
    # What writes such a file, as messages name it.
    writer: str
    metadata_key: str
    version: int

    def metadata(self, **header: Any) -> dict[str, str]:
        return {self.metadata_key: json.dumps({"version": self.version, **header})}

    def read(
        self, path: str | os.PathLike[str], framework: str, parse: Callable[[Any, Any], Contents]
    ) -> Contents:
        """`parse` takes the header and the open file, and may fail on either."""
        name = f"'{os.fspath(path)}'"
        try:
            with safe_open(Path(path).expanduser(), framework) as file:
                header = json.loads((file.metadata() or {})[self.metadata_key])
                if (version := header["version"]) == self.version:
                    return parse(header, file)
        except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"expected {name} to be a file of {self.writer}, got another: {reason}"
            ) from None
        raise ValueError(
            f"expected {name} to have version {self.version}, got {version}; update kvq"
        )
