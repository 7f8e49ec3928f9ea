"""The compiled kernels of the cases."""

import re
from dataclasses import dataclass
from pathlib import Path

from h100.cases import CHIP
from kvq.compiler import compile_bundle
from kvq.config import Config


@dataclass(frozen=True)
class Bundles:
    root: Path
    pipeline_options: str = ""

    def folder(self, config: Config) -> Path:
        """Compiles the bundle unless it is there."""
        words = [str(config), CHIP, *re.findall(r"[\w-]+", self.pipeline_options)]
        folder = self.root / "-".join(words)
        if not (folder / "manifest.json").exists():
            self.root.mkdir(parents=True, exist_ok=True)
            flags = [*config.flags(), f"--pipeline-options={self.pipeline_options}"]
            compile_bundle(flags, CHIP, folder)
        return folder
