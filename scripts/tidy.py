"""Runs clang-tidy on C and C++ sources, several to a translation unit.

Some checks walk every declaration of MLIR's headers, which takes far longer than any of our files.
So sources that share a folder and their flags are joined. They are pasted and not included, because
other checks look at the main file alone.
"""

import argparse
import bisect
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIDY = ("clang-tidy-22", "--quiet", f"--config-file={ROOT / '.clang-tidy'}")
# Enough to find most clashes between joined files, in a second or two.
DECLARATIONS_ONLY = (
    "--checks=-*,llvm-twine-local",
    "--extra-arg=-Xclang",
    "--extra-arg=-skip-function-bodies",
)
# Any change of a macro makes readability-duplicate-include forget the file before.
SEPARATOR = "#define KVQ_NEXT_FILE\n#undef KVQ_NEXT_FILE\n"


@dataclass(frozen=True)
class Unit:
    sources: Sequence[Path]
    # Empty if the build does not compile the source. clang-tidy then borrows a neighbour's.
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Result:
    passed: bool
    output: str


def read_flags(build: Path) -> dict[Path, tuple[str, ...]]:
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        _, *words = shlex.split(entry["command"])
        flags[Path(entry["file"]).resolve()] = tuple(words[: words.index("-o")])
    return flags


def folder_of(source: Path) -> tuple[str, ...]:
    """Each dialect stays apart, because TableGen gives their parsers one name."""
    return source.parts[: 3 if "Dialect" in source.parts else 2]


def plan_units(sources: Sequence[Path], build: Path) -> list[Unit]:
    """The longest first, so that no core idles at the end."""
    flags = read_flags(build)
    groups = defaultdict(list)
    for source in sources:
        folder = folder_of(source.relative_to(build.parent)) if source in flags else source
        groups[folder, flags.get(source, ())].append(source)
    units = [Unit(members, shared) for (_, shared), members in groups.items()]
    return sorted(units, key=lambda unit: -sum(path.stat().st_size for path in unit.sources))


def movable_text(source: Path) -> str:
    """The source, with the includes of its neighbours made absolute."""

    def locate(match: re.Match[str]) -> str:
        neighbour = source.parent / match[1]
        return f'#include "{neighbour.resolve()}"' if neighbour.exists() else match[0]

    return re.sub(r'^#include "(.+?)"', locate, source.read_text(), flags=re.M) + "\n" + SEPARATOR


def run_tidy(*arguments: str | Path) -> Result:
    run = subprocess.run([*TIDY, *arguments], capture_output=True, text=True, check=False)
    return Result(run.returncode == 0, run.stdout + (run.stderr if run.returncode else ""))


def check_joined(unit: Unit, *options: str) -> Result:
    """Findings name the original files and lines."""
    texts = [movable_text(source) for source in unit.sources]
    starts = [0]
    for text in texts[:-1]:
        starts.append(starts[-1] + text.count("\n"))

    def locate(match: re.Match[str]) -> str:
        index = bisect.bisect_left(starts, int(match[1])) - 1
        return f"{unit.sources[index]}:{int(match[1]) - starts[index]}"

    with tempfile.NamedTemporaryFile("w", prefix="joined-", suffix=".cpp") as joined:
        joined.write("".join(texts))
        joined.flush()
        result = run_tidy(*options, joined.name, "--", *unit.flags)
    return Result(result.passed, re.sub(rf"{re.escape(joined.name)}:(\d+)", locate, result.output))


def check(unit: Unit, build: Path) -> Result:
    if len(unit.sources) == 1:
        return run_tidy("-p", build, unit.sources[0])
    for options in (DECLARATIONS_ONLY, ()):
        result = check_joined(unit, *options)
        if errors := re.findall(r"^.*\[clang-diagnostic-error\]$", result.output, re.M):
            return check_apart(unit, errors, build)
    return result


def check_apart(unit: Unit, errors: Sequence[str], build: Path) -> Result:
    """Two files may well give one name to different things of their own."""
    named = {Path(error.partition(":")[0]) for error in errors}
    apart = [source for source in unit.sources[1:] if source in named] or unit.sources[1::2]
    rest = [source for source in unit.sources if source not in apart]
    first, second = (check(Unit(part, unit.flags), build) for part in (rest, apart))
    return Result(first.passed and second.passed, first.output + second.output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="in the sources' root")
    options = parser.parse_args()
    build = options.build.resolve()
    units = plan_units([source.resolve() for source in options.sources], build)
    passed = True
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for result in pool.map(lambda unit: check(unit, build), units):
            print(result.output, end="", flush=True)
            passed &= result.passed
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
