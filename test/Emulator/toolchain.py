"""Builds code objects with LLVM's own tools."""

import subprocess
import tempfile

import numpy as np

from kvq_testing import llvm_tool
from peers.emulator import launch

CHIPS = ("gfx942", "gfx950")


def tool(name, *arguments, stdin=b""):
    done = subprocess.run([llvm_tool(name), *arguments], input=stdin, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def link(relocatable):
    with tempfile.NamedTemporaryFile() as file:
        file.write(relocatable)
        file.flush()
        return tool("ld.lld", "-shared", file.name, "-o", "-")


def assemble(body, chip="gfx950", **directives):
    """Kernel `k`, with `data` in s[4:5], the workgroup in s2, and 4 * thread in v1."""
    directives = {
        "kernarg_size": 8,
        "user_sgpr_kernarg_segment_ptr": 1,
        "next_free_vgpr": 64,
        "next_free_sgpr": 32,
        "accum_offset": 48,
        "float_denorm_mode_32": 3,
    } | directives
    descriptor = "\n".join(f".amdhsa_{name} {value}" for name, value in directives.items())
    source = f"""
        .text
        .globl k
        .protected k
        .p2align 8
        .type k,@function
        k:
        s_load_dwordx2 s[4:5], s[0:1], 0
        v_lshlrev_b32 v1, 2, v0
        s_waitcnt lgkmcnt(0)
        {body}
        s_endpgm
        .rodata
        .p2align 6
        .amdhsa_kernel k
        {descriptor}
        .end_amdhsa_kernel
    """
    flags = ("-triple=amdgcn-amd-amdhsa", f"-mcpu={chip}", "-filetype=obj")
    return link(tool("llvm-mc", *flags, stdin=source.encode()))


def run(body, data=None, chip="gfx950", threads=64, grid=1, **directives):
    data = np.zeros(1024, np.uint32) if data is None else data
    return launch(assemble(body, chip, **directives), "k", [grid], [threads], {"data": data})


def compile_c(source, chip, *flags):
    target = ("--target=amdgcn-amd-amdhsa", f"-mcpu={chip}", "-nogpulib")
    command = ("-xc", "-O2", "-ffp-contract=off", *flags, "-c", "-", "-o", "-")
    return link(tool("clang", *target, *command, stdin=source.encode()))
