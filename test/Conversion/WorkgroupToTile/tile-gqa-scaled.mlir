// RUN: kvq-opt %s --kvq-tile-gqa=step-tokens=32 | FileCheck %s

!ultra = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                    block_size = 32, kv_heads = 2, head_dim = 128>
!q = tensor<?x8x128xbf16>
!table = tensor<?x?xi32>
!lens = tensor<?xi32>
!lse = tensor<?x8xf32>
#lowering = #kvq_tile.lowering<chip = "gfx950", key = scaled_mfma, value = hardware_conversion,
                               instruction = "mfma_16x16x32_f16", query_terms = 2>

// The keys reach the matrix unit as they were loaded, and the query is not rotated.
// CHECK-LABEL: gpu.func @kvq_attend_decode(
// CHECK-NOT: {{pair_table|butterfly}}
// CHECK: %[[TERMS:.+]]:2 = kvq_tile.split_fp8
// CHECK: scf.for
// CHECK: %[[CODES:.+]] = kvq_tile.load {{.*}} to tensor<32x64xi8,
// CHECK-NOT: kvq_tile.decode
// CHECK: kvq_tile.scaled_matmul "mfma_scale_16x8x128_fp4_fp8" %[[CODES]] scales %{{.+}} * (%[[TERMS]]#0, %[[TERMS]]#1)
// CHECK: kvq_tile.decode hardware_conversion %{{.+}} scales
// CHECK: kvq_tile.matmul "mfma_32x8x16_f16"

// CHECK-LABEL: gpu.func @kvq_attend_merge(
// CHECK-SAME: <pointer, "lse"
// CHECK: kvq_tile.store {{.*}}xbf16,
// CHECK: kvq_tile.store {{.*}}xf32,
func.func @attend(%q: !q, %c: !ultra, %table: !table, %lens: !lens) -> (!q, !lse) {
  %out, %lse = kvq.paged_attention %q, %c[%table, %lens] {kvq_tile.lowering = #lowering}
      : (!q, !ultra, !table, !lens) -> (!q, !lse)
  return %out, %lse : !q, !lse
}
