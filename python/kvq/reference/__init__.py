"""docs/formats.md in NumPy. It shares no code with the compiler, whose output it judges."""

from kvq.reference.attention import (
    attend,
    attention,
    attention_bound,
    byte_product_bound,
    cancellation_allowance,
    fp4_value_bound,
    logits,
    relative_error,
    seen_tokens,
    sparse_attention,
    weigh,
    whole_keys,
)
from kvq.reference.cache import CacheCodec, load, store, store_mismatches
from kvq.reference.entries import attention_of, parameters_of, store_of

__all__ = [
    "CacheCodec",
    "attend",
    "attention",
    "attention_bound",
    "attention_of",
    "byte_product_bound",
    "cancellation_allowance",
    "fp4_value_bound",
    "load",
    "logits",
    "parameters_of",
    "relative_error",
    "seen_tokens",
    "sparse_attention",
    "store",
    "store_mismatches",
    "store_of",
    "weigh",
    "whole_keys",
]
