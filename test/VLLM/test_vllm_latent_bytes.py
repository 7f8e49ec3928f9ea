"""kvq's stores give the bytes of vLLM's own kernels for MLA, which run in Triton's interpreter."""

import contextlib
import types

import ml_dtypes
import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter
from vllm.models.deepseek_v32.common import kernels
from vllm.v1.attention.ops.mxfp4_mla.store import store_mxfp4_mla

import kvq.torch
from kvq.formats import Format

TOKENS, LATENT, ROPE = 32, 512, 64
_NUMBERS = {tl.float32: np.float32, tl.bfloat16: ml_dtypes.bfloat16}
_NUMBERS[tl.float8e4nv] = ml_dtypes.float8_e4m3fn


@pytest.fixture
def ptx_conversions(monkeypatch, triton_on_the_cpu):
    """The interpreter rounds ties away from zero, and has no cvt.rn.satfinite.e2m1x2."""

    def convert(data, source, target, rounding):
        numbers = data.view(_NUMBERS[source]).astype(np.float32)
        if target == tl.float8e4nv:
            numbers = numbers.clip(-448, 448)
        return numbers.astype(_NUMBERS[target])

    def pack_e2m1(builder, text, constraints, values, result_types, *_):
        assert "cvt.rn.satfinite.e2m1x2.f32 t, $2, $1" in text
        low, high = (each.data.astype(ml_dtypes.float4_e2m1fn).view(np.uint8) for each in values)
        packed = interpreter.TensorHandle((low | high << 4).astype(np.int32), tl.int32)
        return types.SimpleNamespace(get_result=lambda index: packed)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", pack_e2m1)


def random_rows():
    """Of many sizes, with a row of zeros and an outlier. BF16 makes ties common."""
    torch.manual_seed(0)
    rows = torch.randn(TOKENS, LATENT + ROPE) * torch.logspace(-4, 2, TOKENS)[:, None]
    rows[3], rows[20, 77] = 0, 900
    return rows.bfloat16().float().split([LATENT, ROPE], dim=1)


def stored_by_kvq(preset, latent, rope, slots, chip):
    cache_format = Format.preset(preset, "aos")
    slot_bytes = cache_format.slot_bytes(LATENT + rope.shape[1], LATENT)
    cache = torch.zeros(2, 16, 1, slot_bytes, dtype=torch.uint8)
    with contextlib.nullcontext() if chip == "cpu" else kvq.torch.emulate(chip):
        torch.ops.kvq.store_(cache, rope[:, None], latent[:, None], slots, str(cache_format))
    return cache[:, :, 0]


@pytest.mark.parametrize("chip", ["cpu", "gfx942", "gfx950"])
def test_mxfp4_mla(ptx_conversions, chip):
    (latent, rope), slots = random_rows(), torch.randperm(TOKENS)
    expected = torch.zeros(2, 16, 272, dtype=torch.uint8)
    store_mxfp4_mla(latent.contiguous(), slots, expected)
    assert torch.equal(stored_by_kvq("mxfp4_mla", latent, rope[:, :0], slots, chip), expected)


@pytest.mark.parametrize("chip", ["cpu", "gfx942", "gfx950"])
@pytest.mark.parametrize(("preset", "slot_bytes"), [("fp8_ds_mla", 656), ("nvfp4_ds_mla", 352)])
def test_deepseeks_caches(ptx_conversions, monkeypatch, preset, slot_bytes, chip):
    """Their kernel also normalizes and turns each row. Here both leave it as it is."""
    monkeypatch.setattr(kernels, "_rms_norm", lambda x, *_: x)
    (latent, rope), slots = random_rows(), torch.randperm(TOKENS)
    unturned = torch.tensor([[1.0] * (ROPE // 2) + [0.0] * (ROPE // 2)])
    expected = torch.zeros(2, 16, slot_bytes, dtype=torch.uint8)
    normalized = latent, torch.ones(LATENT), 0.0
    kernels.fused_norm_rope(
        torch.zeros(TOKENS, dtype=torch.int64),
        *normalized,
        *normalized,
        rope,
        unturned,
        *(None, None, None, 0.0, None),
        topk_indices_buffer=torch.zeros(TOKENS, 1, dtype=torch.int32),
        slot_mapping=slots,
        mla_kv_cache=expected,
        mla_kv_cache_dtype=preset,
        has_indexer=False,
    )
    assert torch.equal(stored_by_kvq(preset, latent, rope, slots, chip), expected)
