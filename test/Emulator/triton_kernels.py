"""Small Triton kernels. Only the peers' child process can import this."""

import triton
import triton.language as tl

from peers.child import device, triton_driver
from peers.child.numpy_torch import tensor

triton_driver.activate()


@triton.jit
def tile(pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return pointer + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def dot(out, a, b, M: tl.constexpr, K: tl.constexpr):
    product = tl.dot(tl.load(tile(a, M, K)), tl.load(tile(b, K, M)), input_precision="ieee")
    tl.store(tile(out, M, M), product)


@triton.jit
def pipelined_dot(out, a, b, M: tl.constexpr, K: tl.constexpr, STEPS: tl.constexpr):
    """Each step's tiles are loaded straight to LDS, while the last step's are multiplied."""
    total = tl.zeros((M, M), tl.float32)
    for step in range(STEPS):
        left, right = tile(a + step * M * K, M, K), tile(b + step * M * K, K, M)
        total = tl.dot(tl.load(left), tl.load(right), total)
    tl.store(tile(out, M, M), total)


@triton.jit
def scaled_dot(
    out,
    a,
    a_scales,
    b,
    b_scales,
    M: tl.constexpr,
    K: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
):
    left = tl.load(tile(a, M, K // 2 if A == "e2m1" else K))
    right = tl.load(tile(b, K // 2 if B == "e2m1" else K, M))
    left_scales = tl.load(tile(a_scales, M, K // 32))
    right_scales = tl.load(tile(b_scales, M, K // 32))
    tl.store(tile(out, M, M), tl.dot_scaled(left, left_scales, A, right, right_scales, B))


@triton.jit
def transposed_fp4_dot(out, a, a_scales, b, b_scales, M: tl.constexpr, K: tl.constexpr):
    """A's bytes pair two rows, so its nibbles are transposed on their way from LDS."""
    left, right = tl.load(tile(a, M // 2, K)), tl.load(tile(b, K, M))
    left_scales = tl.load(tile(a_scales, M, K // 32))
    right_scales = tl.load(tile(b_scales, M, K // 32))
    product = tl.dot_scaled(
        left, left_scales, "e2m1", right, right_scales, "e4m3", lhs_k_pack=False
    )
    tl.store(tile(out, M, M), product)


@triton.jit
def upcast_dot(out, a, a_scales, b, M: tl.constexpr, K: tl.constexpr, B: tl.constexpr):
    """A is FP4, and is converted to B's 16-bit format first."""
    left = tl.load(tile(a, M, K // 2))
    scales = tl.load(tile(a_scales, M, K // 32))
    tl.store(tile(out, M, M), tl.dot_scaled(left, scales, "e2m1", tl.load(tile(b, K, M)), None, B))


@triton.jit
def convert(out, x, N: tl.constexpr):
    index = tl.arange(0, N)
    tl.store(out + index, tl.load(x + index).to(out.dtype.element_ty))


@triton.jit
def cut(out, x, N: tl.constexpr):
    index = tl.arange(0, N)
    tl.store(out + index, tl.load(x + index).to(tl.float16, fp_downcast_rounding="rtz"))


@triton.jit
def row_sums(out, x, M: tl.constexpr, N: tl.constexpr):
    tl.store(out + tl.arange(0, M), tl.sum(tl.load(tile(x, M, N)), 1))


@triton.jit
def column_sums(out, x, M: tl.constexpr, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.sum(tl.load(tile(x, M, N)), 0))


@triton.jit
def running_sums(out, x, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.cumsum(tl.load(x + tl.arange(0, N))))


@triton.jit
def transpose(out, x, M: tl.constexpr, N: tl.constexpr):
    tl.store(tile(out, N, M), tl.trans(tl.load(tile(x, M, N))))


@triton.jit
def centred_dot(out, a, b, M: tl.constexpr, K: tl.constexpr):
    """Reduces across the lanes of a matrix result, as a softmax does."""
    product = tl.dot(tl.load(tile(a, M, K)), tl.load(tile(b, K, M)))
    tl.store(tile(out, M, M), product - tl.max(product, 1)[:, None] - tl.max(product, 0)[None, :])


def run_all(launches):
    """For each named launch, its output, the instructions that it executed, and its assembly."""
    results = {}
    for name, (kernel, out, inputs, options) in launches.items():
        launch = globals()[kernel][(1,)]
        with triton.knobs.amd.scope():
            if kernel == "pipelined_dot":
                triton.knobs.amd.use_async_copy, triton.knobs.amd.use_buffer_ops = True, False
            compiled = launch(tensor(out), *map(tensor, inputs), **({"num_warps": 1} | options))
        executed = set(device.stats()["launches"][-1]["instructions"])
        results[name] = out, executed, compiled.asm["amdgcn"]
    return results
