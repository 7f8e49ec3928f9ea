"""Measures programs of 10 to 100 layers, and rewrites the table of docs/limits.md."""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kvq.config import Config
from kvq.paths import KVQ_COMPILE, ROOT
from pages import table, with_tables
from scaling.programs import function_each, one_function

PAGE = ROOT / "docs" / "limits.md"
CHIPS = ("gfx950", "sm_90", "cpu")
COUNTS = (10, 30, 100)
LAYER = Config("turboquant_4bit_nc", "soa", 64, 8, 2, 16)
QUANTIZE = f"--kvq-quantize-cache=preset={LAYER.preset} layout={LAYER.layout}"


@dataclass(frozen=True)
class Case:
    layers: str
    form: str
    layer: Callable[[int], Config]
    program: Callable[[Sequence[Config]], str]
    passes: tuple[str, ...] = ()


def windowed(index: int) -> Config:
    return replace(LAYER, window=1000 + index)


def plain(_: int) -> Config:
    return replace(LAYER, preset="bf16")


CASES = (
    Case("Equal", "One function", lambda _: LAYER, one_function),
    Case("Equal", "A function each", lambda _: LAYER, function_each),
    Case("BF16, then `--kvq-quantize-cache`", "One function", plain, one_function, (QUANTIZE,)),
    Case("Another window each", "One function", windowed, one_function),
)


def run(*command: str | Path) -> tuple[float, float]:
    """The command's user time in seconds, and its peak resident memory in MiB."""
    with subprocess.Popen(command) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return usage.ru_utime, usage.ru_maxrss / 1024


def measure(case: Case, chip: str, count: int) -> tuple[str, int]:
    """The time and memory as text, and the kernels in the bundle."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = folder / "program.mlir"
        source.write_text(case.program([case.layer(index) for index in range(count)]))
        costs = []
        if case.passes:
            rewritten = folder / "rewritten.mlir"
            costs.append(
                run(KVQ_COMPILE.with_name("kvq-opt"), source, *case.passes, "-o", rewritten)
            )
            source = rewritten
        costs.append(run(KVQ_COMPILE, source, "--chip", chip, "-o", folder / "bundle"))
        entries = json.loads((folder / "bundle" / "manifest.json").read_text())["entries"]
    seconds, peaks = zip(*costs, strict=True)
    kernels = {launch["kernel"] for entry in entries for launch in entry["launches"]}
    return f"{sum(seconds):.2f} s, {max(peaks):.0f} MiB", len(kernels)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark-scaling", description=__doc__)
    parser.add_argument("--chip", choices=CHIPS, help="only this chip, and leave the page alone")
    chosen = parser.parse_args().chip
    rows = []
    for case in CASES:
        for chip in [chosen] if chosen else CHIPS:
            cells, kernels = zip(*(measure(case, chip, count) for count in COUNTS), strict=True)
            most = "" if chip == "cpu" else str(kernels[-1])
            rows.append([case.layers, case.form, f"`{chip}`", *cells, most])
            print(*rows[-1], sep=" | ", flush=True)
    if not chosen:
        sizes = [f"{count} layers" for count in COUNTS]
        header = ["Layers", "Program", "Chip", *sizes, f"Kernels at {COUNTS[-1]}"]
        PAGE.write_text(with_tables(PAGE.read_text(), {"scaling": table(header, rows)}))


if __name__ == "__main__":
    main()
