"""What the runtime's tests and the end-to-end tests share."""

import json
import os
import re
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from kvq.config import Config
from kvq.paths import BUILD, KVQ_RUN, ROOT
from kvq.tensors import aligned_full

STAND_IN_HIP = BUILD / "lib" / "libkvq-stand-in-hip.so"
VECTORS = ROOT.parent / "shared" / "vectors"
VECTOR_NAMES = [
    "turboquant_3bit_nc-aos-d128-q12-kv2-b16",
    "turboquant_3bit_nc-soa-d128-q12-kv2-b16",
    "turboquant_4bit_nc-aos-d128-q12-kv2-b16",
    "turboquant_4bit_nc-aos-d256-q8-kv1-b32",
    "turboquant_4bit_nc-soa-d128-q12-kv2-b16",
    "turboquant_4bit_nc-soa-d64-q8-kv1-b32-multi-sinks",
    "turboquant_k3v4_nc-aos-d128-q12-kv2-b16",
    "turboquant_k3v4_nc-soa-d128-q12-kv2-b16",
    "turboquant_k8v4-aos-d128-q12-kv2-b16",
    "turboquant_k8v4-soa-d128-q12-kv2-b16",
    "ultraquant_4bit-aos-d128-q8-kv2-b32",
    "ultraquant_4bit-aos-d256-q8-kv1-b64",
    "ultraquant_4bit-aos-d64-q8-kv2-b16",
]


def require(path):
    """Skips the test if an input from outside the checkout is absent, except in CI."""
    if not path.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{path} is missing")
    return path


def cmake_variable(name):
    return re.search(rf"^{name}:\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.M)[1]


def llvm_tool(name):
    return Path(cmake_variable("LLVM_DIR")).parents[2] / "bin" / name


def aligned_copy(array):
    copy = aligned_full(array.shape, array.dtype)
    copy[...] = array
    return copy


def read_tree(folder):
    """The bytes of each file, by its path within the folder."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def load_file(path):
    """A safetensors file's tensors and metadata."""
    with safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        return {name: aligned_copy(file.get_tensor(name)) for name in names}, file.metadata()


def save_file(path, tensors, metadata=None):
    dense = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(dense, path, metadata)
    return path


def safetensors_header(header):
    """The bytes that start a file, for files that the library would not write."""
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 256)
    return struct.pack("<Q", len(text)) + text


def load_vector(name):
    """The path, configuration and tensors of a file that vLLM wrote."""
    path = require(VECTORS / f"{name}.safetensors")
    tensors, metadata = load_file(path)
    _, block_size, kv_heads, _ = tensors["cache"].shape
    _, q_heads, head_dim = tensors["query"].shape
    config = Config(metadata["preset"], metadata["layout"], head_dim, q_heads, kv_heads, block_size)
    if (longest := int(np.diff(tensors["query_start_loc"]).max())) > 1:
        config = replace(config, max_query_len=longest)
    return path, replace(config, sinks="sinks" in tensors), tensors


def kvq_run(bundle, entry, source, target, *options):
    command = [KVQ_RUN, bundle, "--entry", entry, "--input", source, "--output", target, *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def assert_succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr


def assert_refused(result, *phrases):
    """A diagnostic with every phrase, and no crash."""
    assert result.returncode in (1, 2), result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


class StandInHip:
    """Routes this process's and its children's HIP calls to the stand-in, and reads its log."""

    def __init__(self, monkeypatch, folder, chip):
        self._log = folder / "hip.log"
        monkeypatch.setenv("KVQ_HIP_LIBRARY", str(STAND_IN_HIP))
        monkeypatch.setenv("KVQ_STAND_IN_CHIP", chip)
        monkeypatch.setenv("KVQ_STAND_IN_LOG", str(self._log))

    def take_calls(self):
        calls = self._log.read_text().splitlines()
        self._log.write_text("")
        return calls
