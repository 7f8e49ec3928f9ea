// DEFINE: %{quantize} = kvq-opt %s --kvq-quantize-cache="preset=turboquant_k3v4_nc layout=aos
// RUN: %{quantize}" | FileCheck %s --check-prefixes=CHECK,BOUNDARY
// RUN: %{quantize} hybrid=true" | FileCheck %s --check-prefixes=CHECK,HYBRID
// RUN: %{quantize} skip-layers=0,2" | FileCheck %s --check-prefix=LISTED
// RUN: not %{quantize} skip-layers=6" 2>&1 | FileCheck %s --check-prefix=RANGE
// RUN: not kvq-opt %s --kvq-quantize-cache="preset=tq layout=aos" 2>&1 | FileCheck %s --check-prefix=PRESET
// RUN: not kvq-opt %s --kvq-quantize-cache="preset=fp8" 2>&1 | FileCheck %s --check-prefix=LAYOUT

// RANGE: error: expected skip-layers from 0 to 5, but got 6
// PRESET: error: expected preset to be one of turboquant_4bit_nc, {{.*}}, but got 'tq'
// LAYOUT: error: expected layout to be aos or soa, but got ''

!plain = !kvq.cache<#kvq.format<preset = "bf16", layout = aos>,
                    block_size = 16, kv_heads = 2, head_dim = 64>
!fp8 = !kvq.cache<#kvq.format<preset = "fp8", layout = aos>,
                  block_size = 16, kv_heads = 2, head_dim = 64>
!bytes = tensor<?x16x2x256xi8>
!rows = tensor<?x2x64xbf16>
!codes = !kvq.quantized<?x2x64, #kvq.float<bf16>>
!slots = tensor<?xi64>
!table = tensor<?x?xi32>
!lens = tensor<?xi32>

// CHECK-DAG: ![[NEW:.+]] = !kvq.cache<#turboquant_k3v4_nc,
// CHECK-DAG: ![[FP8:.+]] = !kvq.cache<#fp8,
// BOUNDARY-DAG: ![[OLD:.+]] = !kvq.cache<#bf16,
// LISTED-DAG: ![[NEW:.+]] = !kvq.cache<#turboquant_k3v4_nc,
// LISTED-DAG: ![[OLD:.+]] = !kvq.cache<#bf16,

// BOUNDARY: @layers(%arg0: ![[OLD]], %arg1: ![[OLD]], %arg2: ![[NEW]], %arg3: tensor<?x16x2x62xi8>, %arg4: ![[OLD]], %arg5: ![[FP8]],
// HYBRID: @layers(%arg0: ![[NEW]], %arg1: ![[NEW]], %arg2: ![[NEW]], %arg3: tensor<?x16x2x62xi8>, %arg4: ![[NEW]], %arg5: ![[FP8]],
// LISTED: @layers(%arg0: ![[OLD]], %arg1: ![[NEW]], %arg2: ![[OLD]], %arg3: tensor<?x16x2x62xi8>, %arg4: ![[NEW]],
// CHECK-SAME: -> (![[NEW]], tensor<?x16x2x62xi8>, tensor<?x2x64xbf16>, tensor<?x2x64xbf16>)
func.func @layers(%c0: !plain, %c1: !plain, %c2: !plain, %c3: !bytes, %c4: !plain, %c5: !fp8,
                  %x: !rows, %slots: !slots, %table: !table, %lens: !lens)
    -> (!plain, !bytes, !rows, !rows) {
  // CHECK-NOT: kvq.quantize
  // CHECK: %[[WRITTEN:.+]] = kvq.store %arg6, %arg6 into %arg2[%arg7] rotate_key :
  %codes = kvq.quantize %x : !rows -> !codes
  %n2 = kvq.cache_write %codes, %codes into %c2[%slots] : (!codes, !codes, !plain, !slots) -> !plain
  // CHECK: kvq.paged_attention %arg6, %[[WRITTEN]][%arg8, %arg9] rotate_query :
  %y = kvq.paged_attention %x, %n2[%table, %lens] : (!rows, !plain, !table, !lens) -> !rows

  // CHECK: kvq.view_as_cache %arg3 : tensor<?x16x2x62xi8> -> ![[NEW]]
  // CHECK: kvq.store {{.*}} rotate_key :
  %view = kvq.view_as_cache %c3 : !bytes -> !plain
  %n3 = kvq.store %y, %y into %view[%slots] : (!rows, !rows, !plain, !slots) -> !plain
  %b3 = kvq.view_as_bytes %n3 : !plain -> !bytes

  // Keys that are read come back in their own basis.
  // CHECK: %[[ROTATED:.+]] = kvq.dequantize {{.*}}bits = 3{{.*}} -> tensor<?x2x64xf32>
  // CHECK: %[[KEYS:.+]] = kvq.rotate %[[ROTATED]] by(#kvq.hadamard) inverse
  // CHECK: return {{.*}}, %[[KEYS]] :
  %k, %v = kvq.cache_read %n3[%slots] : (!plain, !slots) -> (!codes, !codes)
  %keys = kvq.dequantize %k : !codes -> !rows
  return %n2, %b3, %y, %keys : !plain, !bytes, !rows, !rows
}
