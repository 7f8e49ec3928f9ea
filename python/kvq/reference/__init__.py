"""docs/formats.md in NumPy. It shares no code with the compiler, whose output it judges."""

from kvq.reference.attention import attend, attention, attention_bound, relative_error
from kvq.reference.cache import CacheCodec, load, store, store_mismatches

__all__ = [
    "CacheCodec",
    "attend",
    "attention",
    "attention_bound",
    "load",
    "relative_error",
    "store",
    "store_mismatches",
]
