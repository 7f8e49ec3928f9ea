"""The ctypes twin of include/kvq/Runtime/kvq.h."""

import ctypes
import enum
import functools
import os
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p

from kvq.paths import RUNTIME_LIBRARY

MAX_RANK = 8
# In the order of KvqDType.
DTYPES = ("bf16", "f16", "f32", "u8", "i32", "i64")


class Status(enum.IntEnum):
    OK = 0
    ARGUMENT = 1
    BUNDLE = 2
    UNAVAILABLE = 3
    EXECUTION = 4


class KvqError(RuntimeError):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class BundleInfo(ctypes.Structure):
    _fields_ = (
        ("chip", c_char_p),
        ("device", c_char_p),
        ("manifest", c_char_p),
        ("on_gpu", c_int),
        ("entry_count", c_size_t),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("dtype", c_int),
        ("rank", c_size_t),
        ("shape", c_int64 * MAX_RANK),
        ("byte_strides", c_int64 * MAX_RANK),
        ("preset", c_char_p),
        ("layout", c_char_p),
    )


_ENTRY_AND_TENSORS = (c_void_p, POINTER(Tensor), c_size_t)
_SIGNATURES = {
    "kvqLoad": (c_char_p, c_int, POINTER(c_void_p)),
    "kvqGetBundleInfo": (c_void_p, POINTER(BundleInfo)),
    "kvqFindEntry": (c_void_p, c_char_p, POINTER(c_void_p)),
    "kvqGetScratchBytes": (*_ENTRY_AND_TENSORS, POINTER(c_uint64)),
    "kvqLaunch": (*_ENTRY_AND_TENSORS, c_void_p, c_uint64, c_void_p),
    "kvqCheckIndices": (*_ENTRY_AND_TENSORS, c_void_p),
    "kvqTakeEmulatorStats": (c_void_p, POINTER(c_char_p)),
    "kvqGetGpuIndex": (c_void_p, POINTER(c_int)),
    "kvqGpuAllocate": (c_void_p, c_uint64, POINTER(c_void_p)),
    "kvqGpuFree": (c_void_p, c_void_p),
    "kvqCopyToGpu": (c_void_p, c_void_p, c_void_p, c_uint64),
    "kvqCopyFromGpu": (c_void_p, c_void_p, c_void_p, c_uint64),
    "kvqTime": (*_ENTRY_AND_TENSORS, c_size_t, c_void_p, c_uint64, POINTER(c_double), c_size_t),
}


@functools.cache
def library() -> ctypes.CDLL:
    """The runtime: KVQ_RUNTIME_LIBRARY, else this package's, else the system's."""
    built = str(RUNTIME_LIBRARY) if RUNTIME_LIBRARY.exists() else RUNTIME_LIBRARY.name
    try:
        runtime = ctypes.CDLL(os.environ.get("KVQ_RUNTIME_LIBRARY") or built)
    except OSError as error:
        message = f"{error}; run scripts/build, or set KVQ_RUNTIME_LIBRARY to the library's path"
        raise KvqError(Status.UNAVAILABLE, message) from error
    for name, arguments in _SIGNATURES.items():
        getattr(runtime, name).argtypes = arguments
    runtime.kvqLastError.restype = c_char_p
    runtime.kvqUnload.argtypes = (c_void_p,)
    runtime.kvqUnload.restype = None
    return runtime


def c_string(text: str | os.PathLike[str]) -> bytes:
    """C would read only up to a null character, and so take another name."""
    if b"\0" in (encoded := os.fspath(text).encode(errors="surrogateescape")):
        raise ValueError(f"expected no null character, got {text!r}")
    return encoded


def check(status: int) -> None:
    if status != Status.OK:
        raise KvqError(Status(status), library().kvqLastError().decode(errors="replace"))
