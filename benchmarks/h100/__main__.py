"""Checks and times kvq beside its peers, and rewrites docs/h100-performance.md."""

import argparse
import sys
import tempfile
from pathlib import Path

from h100 import cases, report
from kvq.paths import ROOT
from pages import with_tables
from peers import isolation

PAGE = ROOT / "docs" / "h100-performance.md"


def run(bundles: Path) -> bool:
    try:
        # Only the machine with the GPU has PyTorch.
        from h100.measure import measure
    except ModuleNotFoundError as error:
        sys.exit(f"kvq: {sys.executable} has no {error.name}. Set PYTHON to one with CUDA PyTorch.")
    results = measure(bundles)
    tables = report.tables(results)
    print("\n\n".join(tables.values()))
    PAGE.write_text(with_tables(PAGE.read_text(), tables))
    report.draw(results, PAGE.with_suffix(".png"))
    return all(target.met for target in report.targets(results))


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmark-h100", description=__doc__)
    parser.add_argument("--bundles", type=Path, help="keep bundles here, and reuse those it holds")
    parser.add_argument(
        "--prepare", action="store_true", help="only compile into --bundles, and install the peers"
    )
    options = parser.parse_args()
    if options.prepare and not options.bundles:
        parser.error("--prepare needs --bundles")

    isolation.install()
    with tempfile.TemporaryDirectory() as temporary:
        bundles = options.bundles or Path(temporary)
        for config in cases.all_configs():
            cases.bundle_folder(config, bundles)
        if not options.prepare and not run(bundles):
            sys.exit("kvq: a target was missed")


if __name__ == "__main__":
    main()
