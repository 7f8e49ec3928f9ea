"""Programs other than store and attention, compiled for the cpu and run by kvq-run."""

import subprocess

import ml_dtypes
import numpy as np
import pytest

from kvq.paths import KVQ_COMPILE
from kvq.reference import relative_error
from kvq_testing import assert_succeeded, kvq_run, load_file, save_file
from vllm_vectors import load_vector

NARROW_TYPES = pytest.mark.parametrize(
    ("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)]
)


def run_main(program, tensors, folder):
    command = [KVQ_COMPILE, "-", "--chip=cpu", "-o", folder]
    assert_succeeded(subprocess.run(command, input=program, capture_output=True, text=True))
    source = save_file(folder / "in.safetensors", tensors)
    assert_succeeded(kvq_run(folder, "main", source, folder / "out.safetensors"))
    return load_file(folder / "out.safetensors")[0]


def assert_converts_like_numpy(op, source, target, values, dtype, folder):
    program = f"""
        func.func @main(%x: tensor<?x{source}>) -> tensor<?x{target}> {{
          %y = arith.{op} %x : tensor<?x{source}> to tensor<?x{target}>
          return %y : tensor<?x{target}>
        }}"""
    actual = run_main(program, {"input": values}, folder)["output"]
    with np.errstate(all="ignore"):
        expected = values.astype(dtype)
        is_nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), is_nan)
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()


@NARROW_TYPES
def test_every_narrow_float_extends(name, dtype, tmp_path):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    assert_converts_like_numpy("extf", name, "f32", values, np.float32, tmp_path)


@NARROW_TYPES
def test_rounding_at_and_around_every_tie(name, dtype, tmp_path):
    # Every tie of either type has its low 12 bits clear.
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    assert_converts_like_numpy("truncf", "f32", name, values, dtype, tmp_path)


def test_unfused_rows_are_the_bytes_of_vllms_slots(tmp_path):
    _, _, tensors = load_vector("ultraquant_4bit-aos-d64-q8-kv2-b16")
    program = """
        !cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                            block_size = 16, kv_heads = 2, head_dim = 64>
        !rows = tensor<?x2x64xbf16>
        !codes = !kvq.quantized<?x2x64, #kvq.mxfp4>
        func.func @main(%key: !rows {kvq.name = "key"}, %cache: !cache, %slots: tensor<?xi64>)
            -> (!codes {kvq.name = "encoded"}, !codes {kvq.name = "read"}) {
          %rotated = kvq.rotate %key by(#kvq.hadamard) : !rows -> tensor<?x2x64xf32>
          %encoded = kvq.quantize %rotated : tensor<?x2x64xf32> -> !codes
          %read:2 = kvq.cache_read %cache[%slots] : (!cache, tensor<?xi64>) -> (!codes, !codes)
          return %encoded, %read#0 : !codes, !codes
        }"""
    results = run_main(program, tensors, tmp_path)
    slots = tensors["slot_mapping"]
    stored = tensors["cache"].reshape(-1, 2, 68)[slots[slots >= 0], :, :34]
    np.testing.assert_array_equal(results["encoded"][slots >= 0], stored)
    np.testing.assert_array_equal(results["read"][slots >= 0], stored)
    assert not results["read"][slots < 0].any()


def test_centroids_are_vllms(tmp_path):
    _, _, tensors = load_vector("turboquant_4bit_nc-aos-d128-q12-kv2-b16")
    program = """
        !codes = !kvq.quantized<1x1x128, #kvq.codebook<bits = 4, norm = plain>>
        func.func @main(%codes: !codes) -> tensor<1x1x128xf32> {
          %rows = kvq.dequantize %codes : !codes -> tensor<1x1x128xf32>
          return %rows : tensor<1x1x128xf32>
        }"""
    every_code_and_norm_one = bytes.fromhex("1032547698badcfe" * 8 + "003c")
    row = np.frombuffer(every_code_and_norm_one, np.uint8).reshape(1, 1, -1)
    decoded = run_main(program, {"input": row}, tmp_path)["output"]
    np.testing.assert_array_equal(decoded[0, 0, :16], tensors["centroids"])


def test_one_entry_stores_in_place_and_then_attends(tmp_path):
    _, _, tensors = load_vector("ultraquant_4bit-aos-d64-q8-kv2-b16")
    program = """
        !cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                            block_size = 16, kv_heads = 2, head_dim = 64>
        !bytes = tensor<?x16x2x68xi8>
        !kv = tensor<?x2x64xbf16>
        !output = tensor<?x8x64xf32>
        func.func @main(%k: !kv, %v: !kv, %slots: tensor<?xi64>, %bytes: !bytes,
                        %q: tensor<?x8x64xbf16>, %table: tensor<?x?xi32>, %lens: tensor<?xi32>)
            -> (!bytes, !output) {
          %cache = kvq.view_as_cache %bytes : !bytes -> !cache
          %new = kvq.store %k, %v into %cache[%slots] rotate_key
              : (!kv, !kv, !cache, tensor<?xi64>) -> !cache
          %output = kvq.paged_attention %q, %new[%table, %lens] rotate_query
              : (tensor<?x8x64xbf16>, !cache, tensor<?x?xi32>, tensor<?xi32>) -> !output
          %result = kvq.view_as_bytes %new : !cache -> !bytes
          return %result, %output : !bytes, !output
        }"""
    results = run_main(program, tensors | {"cache": np.zeros_like(tensors["cache"])}, tmp_path)
    np.testing.assert_array_equal(results["cache"], tensors["cache"])
    # With an f32 output, only f32 rounding separates it from the f64 reference.
    assert relative_error(results["output"], tensors["reference"]) < 1e-5
