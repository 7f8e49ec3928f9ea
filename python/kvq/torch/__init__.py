"""Importing this registers torch.ops.kvq."""

from kvq.torch import ops
from kvq.torch.launch import emulate

__all__ = ["emulate", "ops"]
