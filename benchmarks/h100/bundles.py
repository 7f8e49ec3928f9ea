"""The compiled kernels of the cases."""

from dataclasses import dataclass
from pathlib import Path

from h100.cases import CHIP, Attention, Store
from kvq.compiler import cached_bundle


@dataclass(frozen=True)
class Bundles:
    root: Path
    pipeline_options: str = ""

    def folder(self, case: Attention | Store) -> Path:
        options = self.pipeline_options
        if isinstance(case, Attention) and case.product_bits == 8:
            options = f"{options} product-bits=8".lstrip()
        return cached_bundle(case.config, CHIP, self.root, pipeline_options=options)
