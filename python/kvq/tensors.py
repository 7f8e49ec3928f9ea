"""Describes NumPy arrays and PyTorch tensors to the runtime, without copying them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from kvq import capi

Array = NDArray[Any]

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "u8": np.dtype(np.uint8),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
}
# PyTorch spells these types as NumPy does, after its own prefix.
_DTYPE_NAMES = {str(dtype): name for name, dtype in NUMPY_DTYPES.items()}
_GPU_ALIGNMENT = 256


@dataclass(frozen=True)
class View:
    """Memory that holds a tensor. `owner` keeps it alive."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    on_gpu: bool
    writable: bool
    owner: object

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        steps = zip(self.shape, self.byte_strides, strict=True)
        last = sum((extent - 1) * stride for extent, stride in steps)
        return last + NUMPY_DTYPES[self.dtype].itemsize


def refusal(name: str, reason: str) -> capi.KvqError:
    return capi.KvqError(capi.Status.ARGUMENT, f"tensor '{name}': {reason}")


def view_of(name: str, tensor: Any) -> View:
    """Accepts a View, a NumPy array, or anything that looks like a PyTorch tensor."""
    if isinstance(tensor, View):
        return tensor
    if isinstance(tensor, np.ndarray):
        address, strides = tensor.ctypes.data, tensor.strides
        on_gpu, writable = False, tensor.flags.writeable
    elif hasattr(tensor, "data_ptr"):
        address = tensor.data_ptr()
        strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
        on_gpu, writable = tensor.device.type != "cpu", True
    else:
        raise refusal(name, f"expected an array or a tensor, got {type(tensor).__name__}")
    dtype = _DTYPE_NAMES.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None:
        raise refusal(name, f"expected one of {', '.join(_DTYPE_NAMES)}, got {tensor.dtype}")
    if len(strides) > capi.MAX_RANK:
        raise refusal(name, f"expected at most {capi.MAX_RANK} dimensions, got {len(strides)}")
    return View(address, dtype, tuple(tensor.shape), strides, on_gpu, writable, tensor)


def aligned_full(shape: Sequence[int], dtype: DTypeLike, byte: int = 0) -> Array:
    """An array aligned as a GPU allocation is, with every byte set to `byte`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _GPU_ALIGNMENT, np.uint8)
    if byte:
        memory.fill(byte)
    start = -memory.ctypes.data % _GPU_ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
