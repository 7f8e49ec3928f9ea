"""Arrays that offer only DLPack."""

import ctypes
import gc
import re
import weakref

import ml_dtypes
import numpy as np
import pytest

from kvq import Bundle, KvqError, aligned_full
from kvq.tensors import host_array, view_of
from kvq_testing import aligned_copy

# Where an unversioned DLManagedTensor has its device type and its type code.
DEVICE_TYPE, TYPE_CODE = 8, 20
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exporter:
    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


class Relabelled(Exporter):
    """Changes one byte of the description, to export what NumPy does not."""

    def __init__(self, array, offset, byte):
        super().__init__(array)
        self._offset, self._byte = offset, byte

    def __dlpack__(self, **options):
        capsule = self._array.__dlpack__()
        ctypes.memset(capsule_pointer(capsule, b"dltensor") + self._offset, self._byte, 1)
        return capsule


def test_strided_exporters_are_written_in_place(backend, tensors):
    folder, emulate = backend
    fused = aligned_full((3, 20), np.float32)
    fused[:, :8] = tensors["input"]
    arrays = {"input": fused[:, :8], "output": fused[:, 12:], "cache": tensors["cache"]}
    exporters = {name: Exporter(array) for name, array in arrays.items()}
    written = Bundle(folder, emulate=emulate)["double"].run(exporters)
    np.testing.assert_array_equal(fused[:, 12:], 2 * tensors["input"])
    np.testing.assert_array_equal(written["output"], fused[:, 12:])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.uint8, np.int32, np.int64])
def test_each_type_is_seen_as_numpy_sees_it(dtype):
    array = np.arange(24).astype(dtype).reshape(4, 6)[::2, 1:4]
    seen = host_array("x", Exporter(array))
    assert seen.__array_interface__ == array.__array_interface__


def test_bfloat16():
    array = np.array([1.5, -3], ml_dtypes.bfloat16)
    seen = host_array("x", Relabelled(array.view(np.uint16), TYPE_CODE, 4))
    assert (seen.dtype, seen.tolist()) == (array.dtype, [1.5, -3])


def test_a_view_keeps_the_memory_and_then_lets_it_go():
    array = np.ones(4, np.float32)
    alive, view = weakref.ref(array), view_of("x", Exporter(array))
    del array
    assert alive() is not None
    del view
    gc.collect()
    assert alive() is None


def read_only(array):
    copy = aligned_copy(array)
    copy.flags.writeable = False
    return Exporter(copy)


REFUSALS = [
    (read_only, "it is written, but the array is read-only"),
    (lambda a: Exporter(a.astype(np.float64)), "(code, bits, lanes) = (2, 64, 1)"),
    (lambda a: Exporter(a.astype(">f4")), "the __dlpack__ of Exporter gave no array"),
    (lambda a: Relabelled(a, DEVICE_TYPE, 10), "expected host memory, got GPU memory"),
    (lambda a: Relabelled(a, DEVICE_TYPE, 7), "got DLPack's device type 7"),
]


@pytest.mark.parametrize(("export", "message"), REFUSALS, ids=[r[1] for r in REFUSALS])
def test_refusal(cpu_bundle, tensors, export, message):
    entry = Bundle(cpu_bundle)["double"]
    for call in (entry.run, entry.launch):
        with pytest.raises(KvqError, match=f"'output': .*{re.escape(message)}"):
            call(tensors | {"output": export(tensors["output"])})
