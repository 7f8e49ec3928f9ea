"""The part of torch that vLLM's launchers, Triton and FlyDSL use, on NumPy arrays."""

from __future__ import annotations

import builtins
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

bool = np.dtype(np.bool_)
uint8, uint16 = np.dtype("u1"), np.dtype("u2")
int8, int16, int32, int64 = np.dtype("i1"), np.dtype("i2"), np.dtype("i4"), np.dtype("i8")
float16, float32, float64 = np.dtype("f2"), np.dtype("f4"), np.dtype("f8")
bfloat16, float8_e4m3fn = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)
long = int64
dtype = np.dtype


@dataclass(frozen=True)
class device:
    index: int = 0


class Tensor(np.ndarray[Any, Any]):
    @property
    def device(self) -> Any:
        return device()

    def data_ptr(self) -> int:
        return self.ctypes.data

    def ptr_range(self) -> int:
        """Triton uses buffer instructions on a tensor under 2 GiB."""
        return self.nbytes

    def stride(self, dim: int | None = None) -> Any:
        strides = tuple(stride // self.itemsize for stride in self.strides)
        return strides if dim is None else strides[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.size

    def element_size(self) -> int:
        return self.itemsize

    def is_contiguous(self) -> builtins.bool:
        return self.flags.c_contiguous

    def contiguous(self) -> Tensor:
        return tensor(np.ascontiguousarray(self))

    def to(self, dtype: Any, device: Any = None) -> Tensor:
        return tensor(self, dtype)

    def float(self) -> Tensor:
        return self.to(float32)

    def view(self, *shape_or_dtype: Any) -> Any:  # type: ignore[override]
        if isinstance(shape_or_dtype[0], int):
            return self.reshape(shape_or_dtype, copy=False)
        return super().view(*shape_or_dtype)

    def norm(self, dim: int, keepdim: builtins.bool) -> Tensor:
        return tensor(np.linalg.norm(self, axis=dim, keepdims=keepdim))

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return tensor(np.take(self, index, dim))

    def copy_(self, source: Tensor) -> None:
        self[...] = source


def tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return np.asarray(data, dtype).view(Tensor)


def empty(*shape: Any, dtype: Any, device: Any = None) -> Tensor:
    return tensor(np.zeros(shape[0] if len(shape) == 1 else shape, dtype))


def empty_like(other: Tensor) -> Tensor:
    return empty(other.shape, dtype=other.dtype)


def arange(stop: int, dtype: Any, device: Any = None) -> Tensor:
    return tensor(np.arange(stop), dtype)


def mm(left: Tensor, right: Tensor, out: Tensor) -> None:
    out[...] = left @ right


def finfo(dtype: Any) -> SimpleNamespace:
    limit = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return SimpleNamespace(min=-limit, max=limit)


class _Stream:
    cuda_stream = 0


cuda = SimpleNamespace(
    Stream=_Stream, current_stream=_Stream, get_device_capability=lambda device: (9, 4)
)
