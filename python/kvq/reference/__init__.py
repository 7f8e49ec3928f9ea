"""docs/formats.md in NumPy. It shares no code with the compiler, whose output it judges."""

from kvq.reference.attention import attend, attention, attention_bound, relative_error
from kvq.reference.cache import CacheFormat, store, store_mismatches

__all__ = [
    "CacheFormat",
    "attend",
    "attention",
    "attention_bound",
    "relative_error",
    "store",
    "store_mismatches",
]
