"""Corners of single instructions that compiled code seldom shows."""

import ml_dtypes
import numpy as np
import pytest

from Emulator.toolchain import compile_c, run
from peers.emulator import launch

LANE = np.arange(64)


def result_of(body, **options):
    """v2 after `body`. It starts as 100 + lane, and `data` as 1000 + index."""
    data = np.arange(1000, 2024, dtype=np.uint32)
    end = "s_waitcnt vmcnt(0) lgkmcnt(0)\n s_mov_b64 exec, -1\n global_store_dword v1, v2, s[4:5]"
    run(f"v_add_u32 v2, 100, v0\n {body}\n {end}", data, **options)
    return data[:64]


def dpp(control):
    return f"v_mov_b32_dpp v2, v0 {control}"


def unless(condition, moved):
    return np.where(condition, 100 + LANE, moved)


BUFFER = "s_mov_b32 s6, 40\n s_mov_b32 s7, 0x27000\n"
SATURATE = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1\n"
LANE_CASES = {
    dpp("quad_perm:[3,0,1,1]"): LANE & ~3 | np.tile([3, 0, 1, 1], 16),
    dpp("row_shl:3"): unless(LANE % 16 > 12, LANE + 3),
    dpp("row_shr:3 bound_ctrl:1"): np.where(LANE % 16 < 3, 0, LANE - 3),
    dpp("row_ror:5"): LANE & ~15 | (LANE - 5) % 16,
    dpp("row_mirror row_mask:0x5"): unless(LANE & 16, LANE ^ 15),
    dpp("row_half_mirror bank_mask:0x3"): unless(LANE & 8, LANE ^ 7),
    dpp("row_newbcast:9"): LANE & ~15 | 9,
    dpp("row_bcast:15 row_mask:0xa"): unless(~LANE & 16, (LANE & ~15) - 1),
    dpp("row_bcast:31 row_mask:0xc"): unless(LANE < 32, 31),
    dpp("wave_shr:1"): unless(LANE == 0, LANE - 1),
    dpp("wave_rol:1"): (LANE + 1) % 64,
    "s_mov_b32 exec_lo, -2\n" + dpp("quad_perm:[1,0,3,2]"): unless(LANE < 2, LANE ^ 1),
    "ds_swizzle_b32 v2, v0 offset:swizzle(SWAP,16)": LANE ^ 16,
    "ds_swizzle_b32 v2, v0 offset:swizzle(BROADCAST,8,5)": LANE & ~7 | 5,
    "ds_swizzle_b32 v2, v0 offset:swizzle(QUAD_PERM,1,0,3,2)": LANE ^ 1,
    "ds_bpermute_b32 v2, v1, v0 offset:8": (LANE + 2) % 64,
    "ds_permute_b32 v2, v1, v0 offset:8": (LANE - 2) % 64,
    "s_mov_b32 exec_hi, 0\n ds_bpermute_b32 v2, v1, v0 offset:4": unless(
        LANE > 31, (LANE + 1) % 32
    ),
    "v_permlane32_swap_b32 v2, v0": unless(LANE < 32, LANE - 32),
    "v_permlane16_swap_b32 v0, v2": unless(LANE & 16, LANE + 16),
    "v_writelane_b32 v2, 7, 33": unless(LANE != 33, 7),
    "s_mov_b32 exec_lo, 0\n v_readfirstlane_b32 s8, v0\n v_mov_b32 v2, s8": unless(LANE < 32, 32),
    "v_mbcnt_lo_u32_b32 v2, -1, 0\n v_mbcnt_hi_u32_b32 v2, 1, v2": np.minimum(LANE, 33),
    BUFFER + "buffer_load_dword v2, v1, s[4:7], 0 offen": np.where(LANE < 10, 1000 + LANE, 0),
}


@pytest.mark.parametrize("body", LANE_CASES)
def test_lanes(body):
    np.testing.assert_array_equal(result_of(body), LANE_CASES[body])


@pytest.mark.parametrize(
    ("chip", "a", "body", "expected"),
    [
        ("gfx942", 0x80017F02, "v_perm_b32 v2, v3, 0, v4", 0x00FF0001),
        (
            "gfx942",
            0x000000F0,
            "v_mov_b32_sdwa v2, v3 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT",
            0xFFFFF000,
        ),
        ("gfx942", 0x3F800000, "v_cvt_pk_fp8_f32 v2, v3, -2.0 op_sel:[0,0,1]", 0xC8400064),
        ("gfx950", 0x3F800000, "v_cvt_pk_fp8_f32 v2, v3, -2.0", 0x0000C038),
        ("gfx942", 0x43800000, "v_cvt_pk_fp8_f32 v2, v3, 0", 0x00000080),
        ("gfx950", 0x44000000, "v_cvt_pk_fp8_f32 v2, v3, 0", 0x0000007F),
        ("gfx950", 0x44000000, SATURATE + "v_cvt_pk_fp8_f32 v2, v3, 0", 0x0000007E),
        ("gfx950", 0x009F0000, "v_cvt_scalef32_pk_f16_fp4 v2, v3, v5 op_sel:[0,1,0]", 0xBC00CA00),
        ("gfx950", 0x40A00000, "v_cvt_scalef32_pk_fp4_f32 v2, v3, v3, v5 op_sel:[0,0,1,0]", 0x4464),
        ("gfx950", 0x42000000, "v_cvt_scalef32_pk_fp4_f32 v2, v3, -v3, 1.0", 0x000000F7),
        ("gfx950", 0x3F808000, "v_cvt_pk_bf16_f32 v2, v3, -1.0", 0xBF803F80),
        ("gfx942", 0x477FF000, "v_cvt_pkrtz_f16_f32 v2, v3, 1.0", 0x3C007BFF),
        ("gfx942", 0xC3020000, "v_exp_f32 v2, v3", 0),
        ("gfx942", 0x7FC00000, "v_cvt_i32_f32 v2, v3", 0),
        ("gfx942", 0x3C004000, "v_dot2_f32_f16 v2, v3, v3, 1.0", 0x40C00000),
        ("gfx942", 0x0000000C, "v_cvt_off_f32_i4 v2, v3", 0xBE800000),
        ("gfx942", 0x00010000, "v_cvt_pk_i16_i32 v2, v3, -3", 0xFFFD7FFF),
        ("gfx942", 0xFFFF0123, "v_sat_pk_u8_i16 v2, v3", 0x000000FF),
        ("gfx950", 0x00001000, "v_ashr_pk_i8_i32 v2, v3, -16, 2", 0x0000FC7F),
        ("gfx942", 0x01020304, "v_dot4_u32_u8 v2, v3, v3, 1", 31),
    ],
)
def test_bits(chip, a, body, expected):
    constants = f"v_mov_b32 v3, {a:#x}\n v_mov_b32 v4, 0x0c0b0a06\n v_mov_b32 v5, 3.0\n"
    assert result_of(constants + body, chip=chip)[0] == expected


@pytest.mark.parametrize(("mode", "expected"), [(3, 2 * LANE), (0, 0 * LANE)])
def test_descriptor_sets_the_denormal_mode(mode, expected):
    actual = result_of("v_add_f32 v2, v0, v0", float_denorm_mode_32=mode)
    np.testing.assert_array_equal(actual, expected)


def test_division_turns_denormals_on_for_its_middle():
    source = """
        __attribute__((amdgpu_kernel)) void k(float *a, float *b) {
          int lane = __builtin_amdgcn_workitem_id_x();
          a[lane] /= b[lane];
        }
    """
    code = compile_c(source, "gfx942", "-Xclang", "-fdenormal-fp-math-f32=preserve-sign")
    a, b = np.exp2(np.random.default_rng(0).uniform(-60, 60, (2, 1024))).astype(np.float32)
    expected = a / b
    stats = launch(code, "k", [1], [1024], {"a": a, "b": b})
    assert "s_setreg_imm32_b32" in stats["instructions"]
    np.testing.assert_array_equal(a, expected)


def test_output_modifier_scales_outside_ieee_mode():
    actual = result_of("v_cvt_f32_u32_e64 v2, v0 mul:4", float_denorm_mode_32=0, ieee_mode=0)
    np.testing.assert_array_equal(actual.view(np.float32), 4 * LANE)


@pytest.mark.parametrize("flags", [(), ("-mllvm", "-amdgpu-kernarg-preload-count=4")])
def test_dispatch_gives_ids_sizes_and_arguments(flags):
    source = """
        #define ID(kind, axis) __builtin_amdgcn_##kind##_##axis()
        #define GLOBAL(a) (ID(workgroup_id, a) * ID(workgroup_size, a) + ID(workitem_id, a))
        __attribute__((amdgpu_kernel)) void k(int base, int *out) {
          int index = (GLOBAL(z) * ID(grid_size, y) + GLOBAL(y)) * ID(grid_size, x) + GLOBAL(x);
          out[index] = base + index;
        }
    """
    out = np.zeros(24 * 105, np.int32)
    code = compile_c(source, "gfx942", *flags)
    launch(code, "k", [2, 3, 4], [7, 5, 3], {"base": np.int32(9), "out": out})
    np.testing.assert_array_equal(out, 9 + np.arange(out.size))


@pytest.mark.parametrize(
    ("chip", "convert", "dtype"),
    [
        ("gfx942", "v_cvt_pk_fp8_f32 v3, v2, 0", ml_dtypes.float8_e4m3fnuz),
        ("gfx942", "v_cvt_pk_bf8_f32 v3, v2, 0", ml_dtypes.float8_e5m2fnuz),
        ("gfx950", "v_cvt_pk_fp8_f32 v3, v2, 0", ml_dtypes.float8_e4m3fn),
        ("gfx950", "v_cvt_pk_bf8_f32 v3, v2, 0", ml_dtypes.float8_e5m2),
        ("gfx950", "v_cvt_scalef32_pk_fp4_f32 v3, v2, 0, 1.0", ml_dtypes.float4_e2m1fn),
    ],
)
def test_every_finite_bf16_value_rounds_as_in_ml_dtypes(chip, convert, dtype):
    data = np.arange(1 << 16, dtype=np.uint32) << 16
    finite = np.isfinite(data.view(np.float32))
    expected = data.view(np.float32)[finite].astype(dtype).view(np.uint8)
    body = f"""
        v_lshl_add_u32 v1, s2, 8, v1
        global_load_dword v2, v1, s[4:5]
        v_mov_b32 v3, 0
        s_waitcnt vmcnt(0)
        {convert}
        global_store_dword v1, v3, s[4:5]
    """
    run(body, data, chip, grid=1024)
    np.testing.assert_array_equal(data[finite], expected)


@pytest.mark.parametrize("kind", ["i32", "u32"])
@pytest.mark.parametrize(("name", "flags"), [("min", [1, 0, 0]), ("max", [0, 1, 1])])
def test_scc_of_a_minimum_and_a_maximum(name, flags, kind):
    body = f"s_{name}_{kind} s8, {{}}, 5\n s_cselect_b32 s8, 1, 0\n v_mov_b32 v2, s8"
    assert [result_of(body.format(first))[0] for first in (4, 5, 6)] == flags


@pytest.mark.parametrize("factors", ["v[252:255], v[8:11]", "v[8:11], v[252:255]"])
def test_an_fp4_factor_in_the_last_registers(factors):
    """LLVM's disassembler refuses it. Each of 128 products is 1.5 times 2."""
    fill = "".join(
        f"v_mov_b32 v{252 + i}, 0x33333333\n v_mov_b32 v{8 + i}, 0x44444444\n" for i in range(4)
    )
    body = f"""
        {fill} v_mov_b32 v3, 127
        s_nop 7
        v_mfma_scale_f32_16x16x128_f8f6f4 v[4:7], {factors}, 0, v3, v3 cbsz:4 blgp:4
        s_nop 15
        v_cvt_u32_f32 v2, v4
    """
    assert set(result_of(body, next_free_vgpr=256, accum_offset=256)) == {384}
