"""Launch compiled kvq bundles on NumPy arrays or PyTorch tensors. Needs no MLIR."""

from kvq.bundle import Bundle, Entry
from kvq.capi import KvqError, Status
from kvq.tensors import aligned_full

__all__ = ["Bundle", "Entry", "KvqError", "Status", "aligned_full"]
