"""Turns Python's arguments into the compiler's, and its results into text or errors."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from kvq import _extensions
from kvq._compiling.call import Call
from kvq._extensions import c_string
from kvq.config import Config
from kvq.diagnostics import CompileError, Diagnostic, Severity

# MLIR text, MLIR bytecode, or the path of a file with either.
Program = str | bytes | os.PathLike[str]
# The compiler's own limit, which must hold before a file is read.
_LARGEST_PROGRAM = 2**31


class Source(NamedTuple):
    name: bytes
    contents: bytes


class Output(NamedTuple):
    text: str
    warnings: list[str]


@dataclass(frozen=True)
class Request:
    """`options` are kvq-compile's flags, named without their dashes."""

    source: Source | None
    options: dict[str, str]

    @classmethod
    def of(
        cls, program: Config | Call | Program, chip: str, splits: int | None, pipeline_options: str
    ) -> Self:
        options = {"chip": chip, "pipeline-options": pipeline_options}
        source = None
        if isinstance(program, Config):
            for flag in program.flags():
                name, has_value, value = flag.removeprefix("--").partition("=")
                options[name] = value if has_value else "true"
        elif isinstance(program, Call):
            options["call"] = program.text
        else:
            source = read_source(program)
        if splits is not None and options.setdefault("splits", str(splits)) != str(splits):
            expected = f"the configuration's splits={options['splits']}"
            raise ValueError(f"expected {expected}, got {splits}")
        return cls(source, options)

    def digest(self, *more: str) -> str:
        """It covers the program's bytes, every option and `more`, but not the program's name."""
        key = repr((self.source and self.source.contents, sorted(self.options.items()), more))
        return hashlib.sha256(key.encode()).hexdigest()[:32]

    def run(self, **more: str | os.PathLike[str]) -> Output:
        options = {name: c_string(value) for name, value in (self.options | more).items()}
        return read_result(*_extensions.compiler.compile(self.source, options))


def read_source(program: Program) -> Source:
    if isinstance(program, os.PathLike):
        return Source(os.fsencode(program), _read_file(Path(program).expanduser()))
    if isinstance(program, str) and program.endswith((".mlir", ".mlirbc")) and "\n" not in program:
        raise TypeError(f"expected MLIR text or a pathlib.Path, got the string {program!r}")
    if isinstance(program, str | bytes):
        return Source(b"<program>", program.encode() if isinstance(program, str) else program)
    raise TypeError(f"expected MLIR text, bytecode or a path, got {type(program).__name__}")


def read_result(
    succeeded: bool, text: str, log: str, reported: list[tuple[int, str, str, int, int]]
) -> Output:
    diagnostics = [Diagnostic(Severity(row[0]), *row[1:]) for row in reported]
    if not succeeded:
        raise CompileError(log.rstrip(), diagnostics)
    return Output(
        text, [_placed(each) for each in diagnostics if each.severity == Severity.WARNING]
    )


def _placed(diagnostic: Diagnostic) -> str:
    """A program that was given as text has no lines that its author could look up."""
    has_file = diagnostic.file and not diagnostic.file.startswith("<")
    return (f"{diagnostic.file}:{diagnostic.line}: " if has_file else "") + diagnostic.message


def _read_file(path: Path) -> bytes:
    size, pieces = path.stat().st_size, []
    with path.open("rb") as file:
        # A pipe or a device has no size, and may never end.
        while size <= _LARGEST_PROGRAM and (piece := file.read(1 << 24)):
            pieces.append(piece)
            size = max(size, sum(map(len, pieces)))
    if size > _LARGEST_PROGRAM:
        message = f"cannot read '{path}': expected at most {_LARGEST_PROGRAM} bytes, but got {size}"
        raise CompileError(message, [Diagnostic(Severity.ERROR, message, "", 0, 0)])
    return b"".join(pieces)
