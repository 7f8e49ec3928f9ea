"""Runs a NEON bundle's entries under qemu-user, through RunKernel.c."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np

from kvq_testing import llvm_tool, require

SYSROOT = Path("/usr/aarch64-linux-gnu")


class ArmTarget:
    """It has the `store` and `attend` of a Target, which `compiler` is."""

    def __init__(self, compiler, folder):
        self._qemu = require(Path(shutil.which("qemu-aarch64") or "qemu-aarch64"))
        require(SYSROOT / "include" / "stdio.h")
        self._compiler, self._runner, self._memory = compiler, folder / "run", folder / "memory"
        flags = ["--target=aarch64-linux-gnu", "-fuse-ld=lld", "-o", self._runner]
        source = Path(__file__).with_name("RunKernel.c")
        subprocess.check_call([llvm_tool("clang"), *flags, source])

    def store(self, config, batch):
        batch["cache"][...] = self._run(config, "store", batch)["cache"]
        return batch["cache"]

    def attend(self, config, batch):
        output = np.full_like(batch["query"][..., : config.value_dim], np.nan)
        return self._run(config, "attention", batch | {"output": output})["output"]

    def _run(self, config, name, batch):
        folder = self._compiler.compile(config)
        entries = json.loads((folder / "manifest.json").read_text())["entries"]
        (launch,) = next(entry for entry in entries if entry["name"] == name)["launches"]
        arguments = launch["arguments"]
        tensors = {
            each["tensor"]: np.ascontiguousarray(batch[each["tensor"]]) for each in arguments
        }
        sizes = [8 * len(arguments), *(each.nbytes for each in tensors.values())]
        offsets = dict(
            zip(tensors, np.cumsum([-(-size // 64) * 64 for size in sizes]), strict=False)
        )

        def value_of(argument):
            if argument["kind"] == "pointer":
                return offsets[argument["tensor"]]
            tensor = tensors[argument["tensor"]]
            extents = tensor.shape if argument["kind"] == "extent" else tensor.strides
            return extents[argument["dimension"]]

        with self._memory.open("wb") as file:
            file.write(np.array([value_of(each) for each in arguments], np.uint64).tobytes())
            for tensor, offset in offsets.items():
                file.seek(offset)
                file.write(tensors[tensor].tobytes())
        counts = map(str, (len(tensors), len(arguments) - len(tensors)))
        command = [self._runner, folder / "kernels.so", launch["kernel"], self._memory, *counts]
        subprocess.check_call([self._qemu, "-L", SYSROOT, *command])
        written = self._memory.read_bytes()
        return {
            name: np.frombuffer(written, each.dtype, each.size, offsets[name]).reshape(each.shape)
            for name, each in tensors.items()
        }
