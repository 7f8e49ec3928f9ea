"""Compiles programs and whole models with IREE. docs/iree.md describes it."""

from kvq.iree.compiling import compile, driver, lower, target_flags
from kvq.iree.model import CompiledModel, compile_model, import_model, load_functions

__all__ = [
    "CompiledModel",
    "compile",
    "compile_model",
    "driver",
    "import_model",
    "load_functions",
    "lower",
    "target_flags",
]
