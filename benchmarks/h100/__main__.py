"""Checks and times kvq beside its peers, and rewrites its tables in docs/performance.md."""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from h100 import report
from h100.bundles import Bundles
from h100.cases import CASES, Attention, Case, Peer, Store
from h100.targets import ON_H200, TARGETS
from kvq.compiler import CompileError
from pages import PERFORMANCE, rewrite
from peers import isolation


def select(pattern: re.Pattern[str]) -> dict[str, Case]:
    """The cases that match, and those that their targets compare them with."""
    matching = set(filter(pattern.search, CASES))
    wanted = matching.union(*(target.cases for target in TARGETS if target.case in matching))
    return {name: case for name, case in CASES.items() if name in wanted}


def prepare(cases: dict[str, Case], variants: Sequence[Bundles]) -> None:
    ours = [case for case in cases.values() if isinstance(case, Attention | Store)]
    if any(isinstance(case, Peer) for case in cases.values()) or any(c.by_vllm for c in ours):
        isolation.install()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for bundles in variants:
            list(pool.map(bundles.folder, ours))


def run(cases: dict[str, Case], variants: Sequence[Bundles], writes_page: bool) -> list[str]:
    """Gives the targets that the page had as met, and that are now missed."""
    try:
        # Only the machine with the GPU has PyTorch.
        from h100 import measure
    except ModuleNotFoundError as error:
        sys.exit(f"kvq: {sys.executable} has no {error.name}. Set PYTHON to one with CUDA PyTorch.")
    machine, lost = measure.machine(), []
    if writes_page and "H200" in machine:
        cases = {name: cases[name] for target in ON_H200 for name in sorted(target.cases)}
    elif writes_page and "H100" not in machine:
        sys.exit(f"kvq: expected an H100 or H200 for the page, got {machine}. Use --only .")
    for bundles in variants:
        times = measure.measure(cases, bundles)
        if writes_page:
            tables = report.tables(machine, times)
            print("\n\n".join(tables.values()))
            lost = rewrite(PERFORMANCE, tables)
        else:
            options = bundles.pipeline_options or "default options"
            print(f"{machine}; {options}\n\n{report.summary(times)}\n", flush=True)
    return lost


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmark-h100", description=__doc__)
    parser.add_argument("--bundles", type=Path, help="keep bundles here, and reuse those it holds")
    parser.add_argument(
        "--prepare", action="store_true", help="only compile into --bundles, and install the peers"
    )
    parser.add_argument(
        "--only",
        type=re.compile,
        metavar="REGEX",
        help="time the cases that match, and what they are compared with; leave the page alone",
    )
    parser.add_argument(
        "--pipeline-options",
        action="append",
        help="compile with these, and leave the page alone; repeat it to compare several",
    )
    parser.add_argument("--list", action="store_true", help="only print the cases' names")
    options = parser.parse_args()
    # The page is of the default schedules.
    os.environ["KVQ_SCHEDULES"] = "none"
    if options.prepare and not options.bundles:
        parser.error("--prepare needs --bundles")
    cases = select(options.only) if options.only else CASES
    if not cases:
        parser.error(f"expected --only to match a name of --list, got '{options.only.pattern}'")
    if options.list:
        print("\n".join(cases))
        return

    with tempfile.TemporaryDirectory() as temporary:
        root = options.bundles or Path(temporary)
        variants = [Bundles(root, text) for text in options.pipeline_options or [""]]
        try:
            prepare(cases, variants)
        except CompileError as error:
            sys.exit(f"kvq: {error}")
        is_whole = not (options.only or options.pipeline_options)
        if not options.prepare and (lost := run(cases, variants, writes_page=is_whole)):
            sys.exit(f"kvq: no longer met: {'; '.join(lost)}")


if __name__ == "__main__":
    main()
