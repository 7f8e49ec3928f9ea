"""A loaded bundle and its entries."""

import ctypes
import json
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kvq import capi
from kvq.capi import c_string, check, library
from kvq.tensors import NUMPY_DTYPES, Array, View, aligned_full, host_array, refusal, view_of

Tensors = Mapping[str, Any]
# All ones is a NaN in every float type.
_POISON = 0xFF


class _Handle:
    """Unloads a bundle once it, its entries and its GPU memory are all gone."""

    def __init__(self, directory: str | os.PathLike[str], emulate: bool) -> None:
        self._as_parameter_ = ctypes.c_void_p()
        check(library().kvqLoad(c_string(directory), emulate, self._as_parameter_))
        weakref.finalize(self, library().kvqUnload, self._as_parameter_)


class _GpuMemory:
    def __init__(self, handle: _Handle, size: int) -> None:
        pointer = ctypes.c_void_p()
        check(library().kvqGpuAllocate(handle, size, pointer))
        self.address = pointer.value or 0
        weakref.finalize(self, library().kvqGpuFree, handle, pointer)


class Bundle:
    """A folder that kvq-compile wrote, loaded on its chip or on the emulator."""

    def __init__(self, directory: str | os.PathLike[str], *, emulate: bool = False) -> None:
        self.handle = _Handle(directory, emulate)
        info = capi.BundleInfo()
        check(library().kvqGetBundleInfo(self.handle, info))
        self.chip: str = info.chip.decode()
        self.device: str = info.device.decode()
        self.on_gpu = bool(info.on_gpu)
        self.manifest: dict[str, Any] = json.loads(info.manifest)
        self.gpu_index: int | None = None
        if self.on_gpu:
            check(library().kvqGetGpuIndex(self.handle, index := ctypes.c_int()))
            self.gpu_index = index.value

    def __getitem__(self, name: str) -> "Entry":
        return Entry(self, name)

    def take_emulator_stats(self) -> dict[str, Any]:
        """The emulator's counts since the last call."""
        text = ctypes.c_char_p()
        check(library().kvqTakeEmulatorStats(self.handle, text))
        return dict(json.loads(text.value or b""))

    def upload(self, array: Array, name: str = "array") -> View:
        """A copy of `array` on the GPU, with the same strides."""
        host = view_of(name, array)
        if min(host.byte_strides, default=0) < 0:
            raise refusal(name, f"expected no negative stride, got {host.byte_strides}")
        memory = _GpuMemory(self.handle, host.span)
        check(library().kvqCopyToGpu(self.handle, memory.address, host.address, host.span))
        return replace(
            host, address=memory.address, on_gpu=True, owner=memory, gpu_index=self.gpu_index
        )

    def download(self, view: View) -> Array:
        memory = np.empty(view.span, np.uint8)
        check(library().kvqCopyFromGpu(self.handle, memory.ctypes.data, view.address, view.span))
        return np.ndarray(view.shape, NUMPY_DTYPES[view.dtype], memory, strides=view.byte_strides)


class Entry:
    """One function of a bundle. It picks its tensors by name and ignores the rest."""

    def __init__(self, bundle: Bundle, name: str) -> None:
        self.bundle = bundle
        self._handle = ctypes.c_void_p()
        check(library().kvqFindEntry(bundle.handle, c_string(name), self._handle))
        self.manifest: dict[str, Any] = next(
            entry for entry in bundle.manifest["entries"] if entry["name"] == name
        )
        self._tensors = {tensor["name"]: tensor for tensor in self.manifest["tensors"]}
        self._written = [name for name, spec in self._tensors.items() if spec["access"] != "read"]

    def scratch_bytes(self, tensors: Tensors) -> int:
        descriptors = _describe([self._views(tensors)])
        size = ctypes.c_uint64()
        check(library().kvqGetScratchBytes(self._handle, descriptors, len(descriptors), size))
        return size.value

    def launch(
        self,
        tensors: Tensors,
        scratch: Any = None,
        stream: Any = None,
        *,
        checked: bool | None = None,
    ) -> None:
        """Launches on tensors that are already where the kernels run.

        It allocates no GPU memory and does not synchronise. `scratch` is a dense u8 vector. A GPU
        needs `stream`: a torch.cuda.Stream or a raw handle, with 0 for the default stream.

        `checked`, which defaults to KVQ_CHECKED, first refuses a slot, a length or a block index
        that is out of range. That does wait for the GPU, and cannot be captured.
        """
        if self.bundle.on_gpu and stream is None:
            raise capi.KvqError(capi.Status.ARGUMENT, "a launch on a GPU needs a stream")
        descriptors = _describe([self._resident_views(tensors)])
        handle = getattr(stream, "cuda_stream", stream)
        arguments = (descriptors, len(descriptors), *self._scratch(scratch), handle)
        if _is_checked_by_default() if checked is None else checked:
            check(library().kvqCheckIndices(self._handle, descriptors, len(descriptors), handle))
        check(library().kvqLaunch(self._handle, *arguments))

    def run(self, tensors: Tensors, *, checked: bool | None = None) -> dict[str, Array]:
        """Runs to the end on host memory, on any backend, and returns what was written as NumPy.

        Tensors are written in place. Scratch, and any output that is not given, starts as NaN.
        """
        arrays = {
            name: host_array(name, tensors[name]) for name in self._tensors if name in tensors
        }
        arrays |= self._missing_outputs(arrays)
        scratch = aligned_full([self.scratch_bytes(arrays)], np.uint8, _POISON)
        if self.bundle.on_gpu:
            views = {name: self.bundle.upload(array, name) for name, array in arrays.items()}
            gpu_scratch = self.bundle.upload(scratch)
            self.launch(views, gpu_scratch, stream=0, checked=checked)
            for name in self._written:
                arrays[name][...] = self.bundle.download(views[name])
        else:
            self.launch(arrays, scratch, checked=checked)
        return {name: arrays[name] for name in self._written}

    def time(self, sets: Sequence[Tensors], scratch: Any, replays: int) -> list[float]:
        """Microseconds per launch in each replay of a graph that launches once on every set."""
        descriptors = _describe([self._resident_views(tensors) for tensors in sets])
        count = len(descriptors) // max(len(sets), 1)
        samples = (ctypes.c_double * replays)()
        arguments = (descriptors, count, len(sets), *self._scratch(scratch), samples, replays)
        check(library().kvqTime(self._handle, *arguments))
        return list(samples)

    def _views(self, tensors: Tensors) -> dict[str, View]:
        return {name: view_of(name, tensors[name]) for name in self._tensors if name in tensors}

    def _check_resident(self, name: str, view: View, written: bool) -> None:
        if view.on_gpu != self.bundle.on_gpu:
            expected, actual = ("host", "GPU") if view.on_gpu else ("GPU", "host")
            raise refusal(name, f"expected {expected} memory, got {actual} memory")
        if view.on_gpu and view.gpu_index not in (None, self.bundle.gpu_index):
            expected = f"memory of GPU {self.bundle.gpu_index}, where the bundle was loaded"
            raise refusal(name, f"expected {expected}, got GPU {view.gpu_index}")
        if written and not view.writable:
            raise refusal(name, "it is written, but the array is read-only")

    def _resident_views(self, tensors: Tensors) -> dict[str, View]:
        views = self._views(tensors)
        for name, view in views.items():
            self._check_resident(name, view, written=name in self._written)
        return views

    def _scratch(self, scratch: Any) -> tuple[int, int]:
        if scratch is None:
            return 0, 0
        view = view_of("scratch", scratch)
        self._check_resident("scratch", view, written=True)
        if view.dtype != "u8" or view.shape != (view.span,):
            raise refusal("scratch", f"expected a dense u8 vector, got {view.dtype} {view.shape}")
        return view.address, view.span

    def _missing_outputs(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        extents: dict[str, int] = {}
        for name, view in self._views(arrays).items():
            for extent, size in zip(self._tensors[name]["shape"], view.shape, strict=False):
                if isinstance(extent, str):
                    extents.setdefault(extent, size)
        outputs = {}
        for name, spec in self._tensors.items():
            shape = [extents.get(extent, extent) for extent in spec["shape"]]
            known = all(isinstance(extent, int) for extent in shape)
            # Where the shape is unknown, the runtime reports the tensor that is missing.
            if spec["access"] == "write" and name not in arrays and known:
                outputs[name] = aligned_full(shape, NUMPY_DTYPES[spec["dtype"]], _POISON)
        return outputs


def _is_checked_by_default() -> bool:
    if (setting := os.environ.get("KVQ_CHECKED", "")) not in ("", "0", "1"):
        raise ValueError(f"expected KVQ_CHECKED to be 0 or 1, got {setting!r}")
    return setting == "1"


def _describe(sets: Sequence[Mapping[str, View]]) -> ctypes.Array[capi.Tensor]:
    descriptors = [
        capi.Tensor(
            name.encode(),
            view.address,
            capi.DTYPES.index(view.dtype),
            len(view.shape),
            view.shape,
            view.byte_strides,
        )
        for views in sets
        for name, view in views.items()
    ]
    return (capi.Tensor * len(descriptors))(*descriptors)
