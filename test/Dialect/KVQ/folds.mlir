// RUN: kvq-opt %s --canonicalize --cse | FileCheck %s

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                    block_size = 16, kv_heads = 2, head_dim = 64>
!soa = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = soa>,
                  block_size = 16, kv_heads = 2, head_dim = 64>
!bf16 = tensor<?x2x64xbf16>
!f32 = tensor<?x2x64xf32>
!bytes = tensor<?x16x2x68xi8>

// CHECK-LABEL: func @rotations_cancel(
// CHECK-NEXT: return %arg0, %arg0
func.func @rotations_cancel(%x: !bf16) -> (!bf16, !bf16) {
  %0 = kvq.rotate %x by(#kvq.hadamard) : !bf16 -> !f32
  %1 = kvq.rotate %0 by(#kvq.hadamard) inverse : !f32 -> !bf16
  %2 = kvq.rotate %x by(#kvq.hadamard) inverse : !bf16 -> !f32
  %3 = kvq.rotate %2 by(#kvq.hadamard) : !f32 -> !bf16
  return %1, %3 : !bf16, !bf16
}

// CHECK-LABEL: func @rounding_in_between_stays(
// CHECK-COUNT-2: kvq.rotate
func.func @rounding_in_between_stays(%x: !f32) -> !f32 {
  %0 = kvq.rotate %x by(#kvq.hadamard) : !f32 -> !bf16
  %1 = kvq.rotate %0 by(#kvq.hadamard) inverse : !bf16 -> !f32
  return %1 : !f32
}

// CHECK-LABEL: func @final_rounding_stays(
// CHECK-COUNT-2: kvq.rotate
func.func @final_rounding_stays(%x: !f32) -> !bf16 {
  %0 = kvq.rotate %x by(#kvq.hadamard) : !f32 -> !f32
  %1 = kvq.rotate %0 by(#kvq.hadamard) inverse : !f32 -> !bf16
  return %1 : !bf16
}

// CHECK-LABEL: func @views_cancel(
// CHECK-NEXT: return %arg0, %arg1
func.func @views_cancel(%bytes: !bytes, %cache: !cache) -> (!bytes, !cache) {
  %0 = kvq.view_as_cache %bytes : !bytes -> !cache
  %1 = kvq.view_as_bytes %0 : !cache -> !bytes
  %2 = kvq.view_as_bytes %cache : !cache -> !bytes
  %3 = kvq.view_as_cache %2 : !bytes -> !cache
  return %1, %3 : !bytes, !cache
}

// CHECK-LABEL: func @view_in_another_format_stays(
// CHECK-NEXT: kvq.view_as_bytes
// CHECK-NEXT: kvq.view_as_cache
func.func @view_in_another_format_stays(%cache: !cache) -> !soa {
  %0 = kvq.view_as_bytes %cache : !cache -> !bytes
  %1 = kvq.view_as_cache %0 : !bytes -> !soa
  return %1 : !soa
}

// Ops have no effects: an unused write goes, and equal writes become one.
// CHECK-LABEL: func @value_semantics(
// CHECK-NEXT: %0 = kvq.store
// CHECK-NEXT: return %0, %0
func.func @value_semantics(%x: !bf16, %cache: !cache, %s: tensor<?xi64>) -> (!cache, !cache) {
  %0 = kvq.store %x, %x into %cache[%s] : (!bf16, !bf16, !cache, tensor<?xi64>) -> !cache
  %1 = kvq.store %x, %x into %cache[%s] : (!bf16, !bf16, !cache, tensor<?xi64>) -> !cache
  %2 = kvq.store %x, %x into %1[%s] : (!bf16, !bf16, !cache, tensor<?xi64>) -> !cache
  return %0, %1 : !cache, !cache
}
