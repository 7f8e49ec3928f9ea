"""Compile and launch kernels for quantized KV caches. Launching alone loads no compiler."""

from kvq import formats, models
from kvq.bundle import Bundle, Entry
from kvq.capi import KvqError, Status
from kvq.config import Config
from kvq.diagnostics import CompileError, CompileWarning, Diagnostic, Severity
from kvq.driver import compile, emit, run_pipeline
from kvq.tensors import aligned_full

__all__ = [
    "Bundle",
    "CompileError",
    "CompileWarning",
    "Config",
    "Diagnostic",
    "Entry",
    "KvqError",
    "Severity",
    "Status",
    "aligned_full",
    "compile",
    "emit",
    "formats",
    "models",
    "run_pipeline",
]
