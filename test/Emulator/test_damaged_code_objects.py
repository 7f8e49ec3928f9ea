"""Code objects that no linker writes."""

import struct

import numpy as np
import pytest

from peers.emulator import EmulatorError, launch
from toolchain import assemble, compile_c

EXECUTABLE_LOAD = struct.pack("<II", 1, 5)


def run(code):
    return launch(bytes(code), "k", [1], [64], {"data": np.zeros(64, np.uint32)})


def with_text_segment(field, value):
    code = bytearray(assemble(""))
    offset = {"address": 16, "memory size": 40}[field]
    struct.pack_into("<Q", code, code.index(EXECUTABLE_LOAD, 64) + offset, value)
    return code


@pytest.mark.parametrize("field", ["address", "memory size"])
@pytest.mark.parametrize("value", [1 << 27, (1 << 64) - 1])
def test_a_small_file_takes_little_memory(field, value):
    with pytest.raises(EmulatorError, match="malformed code object: expected segments within"):
        run(with_text_segment(field, value))


def test_metadata_with_arrays_as_keys():
    code = compile_c("__attribute__((amdgpu_kernel)) void k(int *data) {}", "gfx942")
    start = code.index(b"\xaeamdhsa.kernels") - 1
    with pytest.raises(EmulatorError, match="expected strings as the metadata's keys"):
        run(code[:start] + b"\x82\x90\x00\x90\x00" + code[start + 5 :])
