"""Importing this registers the attention implementation "kvq" with Hugging Face Transformers."""

from kvq.transformers import attention
from kvq.transformers.cache import PagedCache

__all__ = ["PagedCache", "attention"]
