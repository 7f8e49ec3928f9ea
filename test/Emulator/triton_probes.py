"""Inputs for triton_kernels.py, and what NumPy makes of them.

The inputs make every result exact, so no comparison has a tolerance.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from peers import isolation

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
FP8 = {"gfx942": ml_dtypes.float8_e4m3fnuz, "gfx950": ml_dtypes.float8_e4m3fn}
E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)


class Probe(NamedTuple):
    kernel: str
    inputs: tuple
    options: dict
    expected: np.ndarray


def integers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-7, 8, shape).astype(dtype)


def product(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(F32)


def dot(side, depth, dtype, unit=1.0):
    a = (integers((side, depth), F32) * unit).astype(dtype)
    b = integers((depth, side), dtype, 1)
    options = {"M": side, "K": depth, "matrix_instr_nonkdim": side}
    return Probe("dot", (a, b), options, product(a, b))


def pipelined_dot():
    a, b = integers((4, 64, 64), F16), integers((4, 64, 64), F16, 1)
    options = {"M": 64, "K": 64, "STEPS": 4, "num_warps": 4, "num_stages": 2}
    return Probe("pipelined_dot", (a, b), options, product(a, b).sum(0))


def block_scaled(rows, depth, element, seed):
    """Codes, E8M0 scales, and the values that they stand for."""
    rng = np.random.default_rng(seed)
    scales = rng.integers(126, 130, (rows, depth // 32), np.uint8)
    factors = np.repeat(np.exp2(scales - 127.0), 32, axis=1)
    if element == "e4m3":
        codes = integers((rows, depth), ml_dtypes.float8_e4m3fn, seed)
        return codes, scales, codes.astype(np.float64) * factors
    codes = rng.integers(0, 16, (rows, depth), np.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales, E2M1[codes] * factors


def scaled_dot(side, depth, a_format, b_format):
    a, a_scales, a_values = block_scaled(side, depth, a_format, 0)
    b, b_scales, b_values = block_scaled(side, depth, b_format, 1)
    options = {"M": side, "K": depth, "A": a_format, "B": b_format, "matrix_instr_nonkdim": side}
    # With one wave Triton falls back on a software decode.
    options["num_warps"] = 2
    inputs = (a, a_scales, b.T.copy(), b_scales)
    return Probe("scaled_dot", inputs, options, product(a_values, b_values.T))


def transposed_fp4_dot(side):
    probe = scaled_dot(64, 128, "e2m1", "e4m3")
    pairs, *others = probe.inputs
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(64, 128)
    options = {"M": 64, "K": 128, "matrix_instr_nonkdim": side, "num_warps": 2}
    inputs = (codes[0::2] | codes[1::2] << 4, *others)
    return Probe("transposed_fp4_dot", inputs, options, probe.expected)


def upcast_dot(b_format, dtype):
    a, scales, values = block_scaled(32, 128, "e2m1", 0)
    b = integers((128, 32), dtype)
    return Probe(
        "upcast_dot", (a, scales, b), {"M": 32, "K": 128, "B": b_format}, product(values, b)
    )


def convert(source, target):
    rng = np.random.default_rng(0)
    # Few mantissa bits, so that many values are ties, over a range that includes subnormals.
    x = np.ldexp(
        rng.integers(-4095, 4096, 1024) >> rng.integers(0, 9, 1024), rng.integers(-20, -4, 1024)
    )
    x = x.astype(source)
    return Probe("convert", (x,), {"N": x.size}, x.astype(target))


def cut():
    (x,) = convert(F32, F16).inputs
    nearest = x.astype(F16)
    toward_zero = np.where(abs(nearest) > abs(x), np.nextafter(nearest, F16(0)), nearest)
    return Probe("cut", (x,), {"N": x.size}, toward_zero)


def lane_probes():
    a, b = integers((32, 32), F16), integers((32, 32), F16, 1)
    for side in (16, 32):
        c = product(a, b)
        options = {"M": 32, "K": 32, "matrix_instr_nonkdim": side}
        expected = c - c.max(1)[:, None] - c.max(0)
        yield f"centred dot {side}", Probe("centred_dot", (a, b), options, expected)
    for rows, columns in ((1, 64), (4, 64), (8, 32), (64, 4)):
        x = integers((rows, columns), F32)
        options = {"M": rows, "N": columns}
        yield f"row sums {rows}", Probe("row_sums", (x,), options, x.sum(1))
        yield f"column sums {rows}", Probe("column_sums", (x,), options, x.sum(0))
    x = integers(256, F32)
    yield "running sums", Probe("running_sums", (x,), {"N": 256}, x.cumsum())
    for dtype in (np.int8, F16, F32):
        x = integers((32, 32), dtype)
        yield f"transpose {x.dtype}", Probe("transpose", (x,), {"M": 32, "N": 32}, x.T)


@functools.cache
def probes(chip):
    found = dict(lane_probes())
    for side in (16, 32):
        for dtype in (F16, BF16, F32, FP8[chip]):
            # The shallow one keeps gfx950 from choosing its wider instruction.
            shallow = 256 // side * (2 if dtype is FP8[chip] else 1)
            for depth in (shallow, 128):
                found[f"dot {side} {depth} {dtype.__name__}"] = dot(side, depth, dtype)
    found["dot of f16 subnormals"] = dot(16, 32, F16, 2.0**-24)
    for dtype in (F16, BF16, FP8[chip]):
        found[f"to {dtype.__name__}"] = convert(F32, dtype)
        found[f"from {dtype.__name__}"] = convert(dtype, F32)
    for source, target in (
        (np.int32, F32),
        (np.uint32, F32),
        (np.uint8, F32),
        (np.int16, F16),
        (np.uint16, F16),
    ):
        x = np.frombuffer(np.random.default_rng(0).bytes(1024), source) // 2
        found[f"{x.dtype} to float"] = Probe("convert", (x,), {"N": x.size}, x.astype(target))
        y = (x / 3).astype(target)
        found[f"float to {x.dtype}"] = Probe("convert", (y,), {"N": y.size}, y.astype(source))
    # Too small for the matrix cores, so Triton uses the vector unit's dot products.
    found["small dot"] = dot(8, 32, F16)._replace(options={"M": 8, "K": 32})
    x = integers(64, F32) / 7
    found["to f16, one a lane"] = Probe("convert", (x,), {"N": 64}, x.astype(F16))
    found["to f16, toward zero"] = cut()
    x = integers((64, 64), F32)
    found["four waves"] = Probe("row_sums", (x,), {"M": 64, "N": 64, "num_warps": 4}, x.sum(1))
    found["fp4 to f16"] = upcast_dot("fp16", F16)
    found["fp4 to bf16"] = upcast_dot("bf16", BF16)
    if chip == "gfx950":
        # At a depth of 512, four scales share a register.
        for shape in ((16, 512), (32, 128)):
            for formats in (("e2m1", "e4m3"), ("e4m3", "e2m1"), ("e2m1", "e2m1")):
                found[f"scaled dot {shape} {formats}"] = scaled_dot(*shape, *formats)
        found["pipelined dot"] = pipelined_dot()
        for side in (16, 32):
            found[f"transposed fp4 dot {side}"] = transposed_fp4_dot(side)
    return found


@functools.cache
def results(chip):
    launches = {
        name: (
            probe.kernel,
            np.zeros(probe.expected.shape, probe.expected.dtype),
            probe.inputs,
            probe.options,
        )
        for name, probe in probes(chip).items()
    }
    return isolation.call(chip, "triton_kernels:run_all", launches, path=Path(__file__).parent)[0]
