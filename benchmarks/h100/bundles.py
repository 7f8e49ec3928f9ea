"""The compiled kernels of the cases."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from h100.cases import CHIP
from kvq.cache import fill_once
from kvq.compiler import compile_bundle
from kvq.config import Config


@dataclass(frozen=True)
class Bundles:
    root: Path
    pipeline_options: str = ""

    def folder(self, config: Config) -> Path:
        """Compiles the bundle unless it is there."""
        words = [str(config), CHIP, *re.findall(r"[\w-]+", self.pipeline_options)]
        flags = [*config.flags(), f"--pipeline-options={self.pipeline_options}"]
        return fill_once(self.root / "-".join(words), partial(compile_bundle, flags, CHIP))
