"""Compile and launch kernels for quantized KV caches. Launching alone loads no compiler."""

from kvq import formats, models
from kvq._launching.bundle import Bundle, Entry
from kvq._launching.labels import cache_metadata, label_cache, restore_labels
from kvq.compiler import compile, emit, run_pipeline
from kvq.config import Config
from kvq.diagnostics import CompileError, CompileWarning, Diagnostic, Severity
from kvq.errors import KvqError, Status
from kvq.rope import rope_table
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
    "cache_metadata",
    "compile",
    "emit",
    "formats",
    "label_cache",
    "models",
    "restore_labels",
    "rope_table",
    "run_pipeline",
]
