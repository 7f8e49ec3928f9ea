// DEFINE: %{select} = kvq-opt %s --kvq-select-lowering
// RUN: %{select}=chip=gfx950 | FileCheck %s --check-prefixes=CHECK,GFX950
// RUN: %{select}=chip=gfx942 | FileCheck %s --check-prefixes=CHECK,GFX942
// RUN: %{select}=chip=sm_90 | FileCheck %s --check-prefixes=CHECK,SM90
// RUN: %{select}="chip=gfx950 scaled-mfma=false" | FileCheck %s --check-prefixes=CHECK,UNSCALED
// RUN: %{select}="chip=gfx942 pair-lut=false" | FileCheck %s --check-prefixes=CHECK,NO-LUT
// RUN: %{select}="chip=gfx950 wide-mfma=false" | FileCheck %s --check-prefixes=CHECK,NARROW
// RUN: %{select}="chip=gfx950 query-terms=2" | FileCheck %s --check-prefixes=CHECK,TERMS

// Forcing outranks a switch.
// RUN: %{select}="chip=gfx950 key=byte_permute value=pair_lut pair-lut=false" \
// RUN:   | FileCheck %s --check-prefixes=CHECK,FORCED

// A lowering stays if it is for the same chip, and only then.
// RUN: %{select}="chip=gfx950 key=byte_permute value=pair_lut" --kvq-select-lowering=chip=gfx950 \
// RUN:   | FileCheck %s --check-prefixes=CHECK,FORCED
// RUN: %{select}=chip=gfx950 --kvq-select-lowering=chip=gfx942 \
// RUN:   | FileCheck %s --check-prefixes=CHECK,GFX942

!turbo = !kvq.cache<#kvq.format<preset = "turboquant_4bit_nc", layout = aos>,
                    block_size = 32, kv_heads = 2, head_dim = 128>
!ultra = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                    block_size = 32, kv_heads = 2, head_dim = 128>
!q = tensor<?x8x128xbf16>
!table = tensor<?x?xi32>
!lens = tensor<?xi32>

// CHECK-LABEL: func @turboquant(
// GFX950:   <chip = "gfx950", key = pair_lut, value = bit_arithmetic, instruction = "mfma_16x16x32_f16">
// GFX942:   <chip = "gfx942", key = pair_lut, value = bit_arithmetic, instruction = "mfma_16x16x16_f16">
// SM90:     key = pair_lut, value = bit_arithmetic,
// UNSCALED: key = pair_lut, value = bit_arithmetic,
// NO-LUT:   key = byte_permute, value = bit_arithmetic,
// NARROW:   instruction = "mfma_16x16x16_f16">
// TERMS:    key = pair_lut, {{.*}} instruction = "mfma_16x16x32_f16">
// FORCED:   key = byte_permute, value = pair_lut, {{.*}} an option forces it
func.func @turboquant(%q: !q, %c: !turbo, %table: !table, %lens: !lens) -> !q {
  %out = kvq.paged_attention %q, %c[%table, %lens] rotate_query
      : (!q, !turbo, !table, !lens) -> !q
  return %out : !q
}

// CHECK-LABEL: func @ultraquant(
// GFX950:   key = scaled_mfma, value = hardware_conversion, {{.*}} query_terms = 3>
// GFX942:   key = pair_lut, value = pair_lut, instruction = "mfma_16x16x16_f16">
// SM90:     key = pair_lut, value = fp4_shift,
// UNSCALED: key = hardware_conversion, value = hardware_conversion,
// NO-LUT:   key = byte_permute, value = fp4_shift, {{.*}} nothing else can decode them here
// NARROW:   key = scaled_mfma, {{.*}} instruction = "mfma_16x16x16_f16"
// TERMS:    key = scaled_mfma, {{.*}} query_terms = 2>
// FORCED:   key = byte_permute, value = pair_lut,
func.func @ultraquant(%q: !q, %c: !ultra, %table: !table, %lens: !lens) -> !q {
  %out = kvq.paged_attention %q, %c[%table, %lens] rotate_query
      : (!q, !ultra, !table, !lens) -> !q
  return %out : !q
}

// CHECK-LABEL: func @store_decodes_nothing(
// CHECK-NOT: kvq_tile
func.func @store_decodes_nothing(%kv: tensor<?x2x128xbf16>, %c: !ultra, %slots: tensor<?xi64>)
    -> !ultra {
  %new = kvq.store %kv, %kv into %c[%slots]
      : (tensor<?x2x128xbf16>, tensor<?x2x128xbf16>, !ultra, tensor<?xi64>) -> !ultra
  return %new : !ultra
}
