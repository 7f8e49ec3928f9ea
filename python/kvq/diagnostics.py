"""What the compiler reports."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass


class Severity(enum.IntEnum):
    """In the order of KvqSeverity."""

    ERROR = 0
    WARNING = 1
    REMARK = 2
    NOTE = 3


@dataclass(frozen=True)
class Diagnostic:
    """`file` is empty, and `line` and `column` are 0, if it concerns no place in a program."""

    severity: Severity
    message: str
    file: str
    line: int
    column: int


class CompileError(RuntimeError):
    """Its text is what the tools would print."""

    def __init__(self, log: str, diagnostics: Sequence[Diagnostic] = ()) -> None:
        super().__init__(log)
        self.diagnostics = tuple(diagnostics)


class CompileWarning(UserWarning):
    pass
