// RUN: kvq-opt %s | kvq-opt | FileCheck %s
// RUN: kvq-opt %s --mlir-print-op-generic | kvq-opt | FileCheck %s
// RUN: kvq-opt %s --emit-bytecode | kvq-opt | FileCheck %s

// CHECK-DAG: #[[ULTRA:ultraquant_4bit]] = #kvq.format<key = #kvq.mxfp4, value = #kvq.mxfp4, key_rotation = #kvq.hadamard, layout = aos>
// CHECK-DAG: #turboquant_4bit_nc{{1?}} = #kvq.format<key = #kvq.codebook<bits = 4, norm = corrected>, value = #kvq.uniform<bits = 4>, key_rotation = #kvq.hadamard, layout = aos>
// CHECK-DAG: #turboquant_4bit_nc{{1?}} = #kvq.format<key = #kvq.codebook<bits = 4, norm = folded>, value = #kvq.uniform<bits = 4>, key_rotation = #kvq.hadamard, layout = soa>
// CHECK-DAG: #format = #kvq.format<key = #kvq.codebook<bits = 4, norm = plain>, value = #kvq.mxfp4<scale_factor = 2.500000e-01 : f32>, layout = soa>
// CHECK: !cache = !kvq.cache<#[[ULTRA]], block_size = 16, kv_heads = 2, head_dim = 64>
func.func private @formats() attributes {
  a = #kvq.format<preset = "turboquant_4bit_nc", layout = aos>,
  b = #kvq.format<preset = "turboquant_4bit_nc", layout = soa>,
  c = #kvq.format<layout = soa, value = #kvq.mxfp4<scale_factor = 0.25 : f32>,
                  key = #kvq.codebook<norm = plain, bits = 4>>}

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                    block_size = 16, kv_heads = 2, head_dim = 64>
!rows = tensor<?x2x64xbf16>
!f32 = tensor<?x2x64xf32>
!lse = tensor<?x2xf32>
!codes = !kvq.quantized<?x2x64, #kvq.mxfp4<scale_factor = 0.156 : f32>>

// CHECK-LABEL: func @ops(%arg0: tensor<4x16x2x68xi8> {kvq.name = "bytes"},
func.func @ops(%bytes: tensor<4x16x2x68xi8> {kvq.name = "bytes"}, %x: !rows, %slots: tensor<?xi64>,
               %table: tensor<?x?xi32>, %lens: tensor<?xi32>) {
  // CHECK-NEXT: %0 = kvq.view_as_cache %arg0 : tensor<4x16x2x68xi8> -> !cache
  %cache = kvq.view_as_cache %bytes : tensor<4x16x2x68xi8> -> !cache
  // CHECK-NEXT: %1 = kvq.rotate %arg1 by(#kvq.hadamard) : tensor<?x2x64xbf16> -> tensor<?x2x64xf32>
  %rotated = kvq.rotate %x by(#kvq.hadamard) : !rows -> !f32
  // CHECK-NEXT: %2 = kvq.rotate %1 by(#kvq.hadamard) inverse :
  %back = kvq.rotate %rotated by(#kvq.hadamard) inverse : !f32 -> !f32
  // CHECK-NEXT: %3 = kvq.quantize %1 : tensor<?x2x64xf32> -> !kvq.quantized<?x2x64, #kvq.mxfp4>
  %codes = kvq.quantize %rotated : !f32 -> !codes
  // CHECK-NEXT: %4 = kvq.dequantize %3 : !kvq.quantized<?x2x64, #kvq.mxfp4> -> tensor<?x2x64xbf16>
  %decoded = kvq.dequantize %codes : !codes -> !rows
  // CHECK-NEXT: %5 = kvq.cache_write %3, %3 into %0[%arg2] : ({{.*}}) -> !cache
  %written = kvq.cache_write %codes, %codes into %cache[%slots] : (!codes, !codes, !cache, tensor<?xi64>) -> !cache
  // CHECK-NEXT: %6 = kvq.store %arg1, %2 into %5[%arg2] rotate_key : ({{.*}}) -> !cache
  %stored = kvq.store %x, %back into %written[%slots] rotate_key : (!rows, !f32, !cache, tensor<?xi64>) -> !cache
  // CHECK-NEXT: %key, %value = kvq.cache_read %6[%arg2] : (!cache, tensor<?xi64>) ->
  %k, %v = kvq.cache_read %stored[%slots] : (!cache, tensor<?xi64>) -> (!codes, !codes)
  // CHECK-NEXT: %output = kvq.paged_attention %1, %6[%arg3, %arg4] : ({{.*}}) -> tensor<?x2x64xbf16>
  %a = kvq.paged_attention %rotated, %stored[%table, %lens] : (!f32, !cache, tensor<?x?xi32>, tensor<?xi32>) -> !rows
  // CHECK-NEXT: %[[B:.*]], %lse = kvq.paged_attention %arg1, %6[%arg3, %arg4] rotate_query scale(2.500000e-01) :
  %b, %lse = kvq.paged_attention %x, %stored[%table, %lens] scale(0.25) rotate_query
      : (!rows, !cache, tensor<?x?xi32>, tensor<?xi32>) -> (!rows, !lse)
  // CHECK-NEXT: kvq.merge_attention (%output, %lse), (%[[B]], %lse) : tensor<?x2x64xbf16>, tensor<?x2xf32>
  %merged:2 = kvq.merge_attention (%a, %lse), (%b, %lse) : !rows, !lse
  // CHECK-NEXT: kvq.view_as_bytes %6 : !cache -> tensor<?x16x2x68xi8>
  %new = kvq.view_as_bytes %stored : !cache -> tensor<?x16x2x68xi8>
  return
}

// CHECK-LABEL: func @variants(
func.func @variants(%x: !rows, %cache: !cache, %table: tensor<3x?xi32>, %lens: tensor<3xi32>,
                    %starts: tensor<4xi32>, %sinks: tensor<2xf32>, %three: tensor<3x2x64xf32>) {
  // CHECK-NEXT: kvq.paged_attention %arg0, %arg1[%arg2, %arg3] query_start_loc(%arg4) max_query_len(8) sinks(%arg5) window(128) soft_cap(3.000000e+01) :
  %a:2 = kvq.paged_attention %x, %cache[%table, %lens]
      soft_cap(30.0) sinks(%sinks) window(128) query_start_loc(%starts) max_query_len(8)
      : (!rows, !cache, tensor<3x?xi32>, tensor<3xi32>, tensor<4xi32>, tensor<2xf32>) -> (!rows, !lse)
  // CHECK-NEXT: kvq.paged_attention %arg6, %arg1[%arg2, %arg3] sinks(%arg5) :
  %b = kvq.paged_attention %three, %cache[%table, %lens] sinks(%sinks)
      : (tensor<3x2x64xf32>, !cache, tensor<3x?xi32>, tensor<3xi32>, tensor<2xf32>) -> tensor<3x2x64xf32>
  return
}
