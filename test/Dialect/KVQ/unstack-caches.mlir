// RUN: kvq-opt %s --kvq-unroll-layers --kvq-unstack-caches | FileCheck %s

!cache = !kvq.cache<#kvq.format<preset = "fp8", layout = aos>,
                    block_size = 16, kv_heads = 1, head_dim = 32>
!rows = tensor<?x1x32xbf16>
!slots = tensor<?xi64>
!pool = tensor<6x16x1x64xi8>
!bytes = tensor<3x16x1x64xi8>

// CHECK-LABEL: @layers(
// CHECK-SAME:    kvq.view = {base = 0 : i64, dimensions = array<i64: 0, 1, 2, 3>, offsets = array<i64: 0, 0, 0, 0>
// CHECK-SAME:    offsets = array<i64: 3, 0, 0, 0>
// CHECK-SAME:    -> (tensor<3x16x1x64xi8>, tensor<3x16x1x64xi8>)
// CHECK-NOT:     {{scf.for|_slice}}
// CHECK:         return
func.func @layers(%pool: !pool {kvq.name = "pool"}, %rows: !rows, %slots: !slots)
    -> (!pool {kvq.name = "pool"}) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c3 = arith.constant 3 : index
  %last = scf.for %layer = %c0 to %c2 step %c1 iter_args(%all = %pool) -> !pool {
    %first = arith.muli %layer, %c3 : index
    %bytes = tensor.extract_slice %all[%first, 0, 0, 0] [3, 16, 1, 64] [1, 1, 1, 1] : !pool to !bytes
    %cache = kvq.view_as_cache %bytes : !bytes -> !cache
    %new = kvq.store %rows, %rows into %cache[%slots] : (!rows, !rows, !cache, !slots) -> !cache
    %written = kvq.view_as_bytes %new : !cache -> !bytes
    %next = tensor.insert_slice %written into %all[%first, 0, 0, 0] [3, 16, 1, 64] [1, 1, 1, 1]
        : !bytes into !pool
    scf.yield %next : !pool
  }
  return %last : !pool
}

// A write that is not put back must leave the argument alone.
// CHECK-LABEL: @copied(
// CHECK-NOT:     kvq.view =
// CHECK:         tensor.extract_slice
func.func @copied(%pool: !pool, %rows: !rows, %slots: !slots) -> !cache {
  %bytes = tensor.extract_slice %pool[0, 0, 0, 0] [3, 16, 1, 64] [1, 1, 1, 1] : !pool to !bytes
  %cache = kvq.view_as_cache %bytes : !bytes -> !cache
  %new = kvq.store %rows, %rows into %cache[%slots] : (!rows, !rows, !cache, !slots) -> !cache
  return %new : !cache
}

// CHECK-LABEL: @overlapping(
// CHECK-NOT:     kvq.view =
// CHECK:         tensor.extract_slice
func.func @overlapping(%pool: !pool) -> (!cache, !cache) {
  %one = tensor.extract_slice %pool[0, 0, 0, 0] [3, 16, 1, 64] [1, 1, 1, 1] : !pool to !bytes
  %other = tensor.extract_slice %pool[2, 0, 0, 0] [3, 16, 1, 64] [1, 1, 1, 1] : !pool to !bytes
  %a = kvq.view_as_cache %one : !bytes -> !cache
  %b = kvq.view_as_cache %other : !bytes -> !cache
  return %a, %b : !cache, !cache
}
