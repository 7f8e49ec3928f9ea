"""Describes NumPy, PyTorch and DLPack arrays to the runtime, without copying them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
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
# DLPack's type code, bits and lanes.
_DLPACK_DTYPES = {
    (4, 16, 1): "bf16",
    (2, 16, 1): "f16",
    (2, 32, 1): "f32",
    (1, 8, 1): "u8",
    (0, 32, 1): "i32",
    (0, 64, 1): "i64",
}
# Whether a device of DLPack's is a GPU: the CPU, CUDA, its pinned and managed memory, ROCm and its
# pinned memory.
_DLPACK_ON_GPU = {1: False, 2: True, 3: False, 13: True, 10: True, 11: False}
_DLPACK_ON_ONE_GPU = (2, 10)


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
    # Which GPU, where the array says.
    gpu_index: int | None = None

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
    """Accepts a View, a NumPy array, a PyTorch tensor or its look-alike, or a DLPack exporter."""
    if isinstance(tensor, View):
        return tensor
    if isinstance(tensor, np.ndarray) or hasattr(tensor, "data_ptr"):
        view = _direct_view(name, tensor)
    elif hasattr(tensor, "__dlpack__"):
        view = _dlpack_view(name, tensor)
    else:
        raise refusal(name, f"expected an array or a tensor, got {type(tensor).__name__}")
    if len(view.shape) > capi.MAX_RANK:
        raise refusal(name, f"expected at most {capi.MAX_RANK} dimensions, got {len(view.shape)}")
    return view


def _direct_view(name: str, tensor: Any) -> View:
    if isinstance(tensor, np.ndarray):
        address, strides = tensor.ctypes.data, tensor.strides
        on_gpu, writable, index = False, tensor.flags.writeable, None
    elif tensor.device.type not in ("cpu", "cuda"):
        raise refusal(name, f"expected CPU, CUDA or ROCm memory, got {tensor.device.type}")
    else:
        address = tensor.data_ptr()
        strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
        on_gpu, writable = tensor.device.type == "cuda", True
        index = getattr(tensor.device, "index", None)
    dtype = _DTYPE_NAMES.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None:
        raise refusal(name, f"expected one of {', '.join(_DTYPE_NAMES)}, got {tensor.dtype}")
    return View(address, dtype, tuple(tensor.shape), strides, on_gpu, writable, tensor, index)


def _dlpack_view(name: str, exporter: Any) -> View:
    from kvq import native

    array = native.import_array(exporter)
    if array is None:
        raise refusal(name, f"the __dlpack__ of {type(exporter).__name__} gave no array")
    dtype = _DLPACK_DTYPES.get(array.dtype)
    if dtype is None:
        actual = f"DLPack's type (code, bits, lanes) = {array.dtype}"
        raise refusal(name, f"expected one of {', '.join(_DTYPE_NAMES)}, got {actual}")
    on_gpu = _DLPACK_ON_GPU.get(array.device_type)
    if on_gpu is None:
        actual = f"DLPack's device type {array.device_type}"
        raise refusal(name, f"expected CPU, CUDA or ROCm memory, got {actual}")
    shape = tuple(extent for extent, _ in array.dimensions)
    strides = tuple(stride * NUMPY_DTYPES[dtype].itemsize for _, stride in array.dimensions)
    index = exporter.__dlpack_device__()[1] if array.device_type in _DLPACK_ON_ONE_GPU else None
    return View(array.address, dtype, shape, strides, on_gpu, array.writable, array, index)


def host_array(name: str, tensor: Any) -> Array:
    """A NumPy array on the same memory, which it keeps alive."""
    if isinstance(tensor, np.ndarray):
        return tensor
    view = view_of(name, tensor)
    if view.on_gpu:
        raise refusal(name, "expected host memory, got GPU memory; `launch` takes that")
    dtype = NUMPY_DTYPES[view.dtype]
    interface = {
        "version": 3,
        "data": (view.address, not view.writable),
        "typestr": f"|V{dtype.itemsize}",
        "shape": view.shape,
        "strides": view.byte_strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, view=view)).view(dtype)


def aligned_full(shape: Sequence[int], dtype: DTypeLike, byte: int = 0) -> Array:
    """An array aligned as a GPU allocation is, with every byte set to `byte`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _GPU_ALIGNMENT, np.uint8)
    if byte:
        memory.fill(byte)
    start = -memory.ctypes.data % _GPU_ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
