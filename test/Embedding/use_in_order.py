"""use_in_order.py local|global NAME...: has each package work, in that order and then once more.

With `global`, every library that Python loads offers its symbols to all later ones.
"""

import os
import sys
import tempfile

FUNCTION = """
func.func @twice(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.addf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
"""


def use_kvq():
    import kvq
    from kvq import reference
    from kvq.workload import random_batch

    config = kvq.Config("ultraquant_4bit", "aos", 64, q_heads=4, kv_heads=1, block_size=16)
    with tempfile.TemporaryDirectory() as cache:
        bundle = kvq.Bundle(kvq.compile(config, "gfx950", cache=cache), emulate=True)
    batch = random_batch(config, [20])
    bundle["store"].run(batch)
    output = bundle["attention"].run(batch)["output"]
    inputs = (batch[name] for name in ("query", "cache", "block_table", "seq_lens"))
    expected = reference.attention(config.format, *inputs)
    assert reference.relative_error(output, expected) <= reference.attention_bound()


def use_torch():
    import torch

    assert (torch.ones(3, 3) @ torch.ones(3)).tolist() == [3, 3, 3]


def use_triton():
    from triton._C.libtriton import ir, llvm

    ir.load_dialects(ir.context())
    llvm.init_targets()
    kernel = "define amdgpu_kernel void @idle() { ret void }"
    assembly = llvm.translate_to_asm(kernel, "amdgcn-amd-amdhsa", "gfx942", "", [], False, False)
    assert "s_endpgm" in assembly


def use_iree():
    from iree.compiler.api import Output, Session, Source

    session = Session()
    session.set_flags("--iree-hal-target-backends=vmvx")
    invocation, output = session.invocation(), Output.open_membuffer()
    assert invocation.parse_source(Source.wrap_buffer(session, FUNCTION.encode()))
    assert invocation.execute()
    invocation.output_vm_bytecode(output)
    assert b"twice" in bytes(output.map_memory())


def use_torch_mlir():
    from torch_mlir import ir

    assert "arith.addf" in str(ir.Module.parse(FUNCTION, ir.Context()))


if __name__ == "__main__":
    scope, *names = sys.argv[1:]
    if scope == "global":
        sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
    for name in names * 2:
        globals()[f"use_{name}"]()
        print(name)
