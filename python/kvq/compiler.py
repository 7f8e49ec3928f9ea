"""Calls kvq-compile."""

import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from kvq.paths import KVQ_COMPILE
from kvq.reference import CacheFormat


class CompileError(RuntimeError):
    pass


@dataclass(frozen=True)
class Config:
    """The flag form of kvq-compile: each field is the option of the same name."""

    preset: str
    layout: str
    head_dim: int
    q_heads: int
    kv_heads: int
    block_size: int
    dtype: str = "bf16"
    splits: int | None = None
    max_query_len: int | None = None
    sinks: bool = False
    window: int | None = None
    soft_cap: float | None = None

    @property
    def takes_query_starts(self) -> bool:
        return (self.max_query_len or 1) > 1

    @property
    def format(self) -> CacheFormat:
        return CacheFormat(self.preset, self.layout, self.head_dim)

    def cache_shape(self, blocks: int) -> tuple[int, int, int, int]:
        return blocks, self.block_size, self.kv_heads, self.format.slot_bytes

    def flags(self) -> list[str]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in values.items()
            if value is not None and value is not False
        ]

    def __str__(self) -> str:
        options = {"s": self.splits, "m": self.max_query_len, "w": self.window, "c": self.soft_cap}
        suffix = "".join(f"-{name}{value}" for name, value in options.items() if value is not None)
        return (
            f"{self.preset}-{self.layout}-d{self.head_dim}-q{self.q_heads}-kv{self.kv_heads}"
            f"-b{self.block_size}-{self.dtype}{suffix}{'-sinks' * self.sinks}"
        )


def compile_bundle(arguments: Sequence[str], chip: str, directory: Path) -> None:
    """Compiles a program's path, or a Config's flags, into `directory`."""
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
