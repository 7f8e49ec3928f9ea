// RUN: kvq-opt %s --convert-kvq-to-linalg | FileCheck %s --implicit-check-not=kvq. \
// RUN:   --implicit-check-not=unrealized
// RUN: kvq-opt %s --convert-kvq-to-linalg --convert-elementwise-to-linalg \
// RUN:   --one-shot-bufferize=bufferize-function-boundaries --canonicalize \
// RUN:   | FileCheck %s --check-prefix=BUFFERS --implicit-check-not='memref.{{alloc|copy}}{{.*}}x16x2x68xi8'

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                    block_size = 16, kv_heads = 2, head_dim = 64>
!rows = tensor<?x2x64xbf16>
!codes = !kvq.quantized<?x2x64, #kvq.mxfp4>
!bytes = tensor<?x16x2x68xi8>
!slots = tensor<?xi64>

// CHECK-LABEL: func @write(%arg0: tensor<?x2x34xi8>, %arg1: tensor<?x16x2x68xi8>,
// BUFFERS-LABEL: func @write(
// BUFFERS: memref.store {{.*}}, %arg1[
// BUFFERS: return %arg1
func.func @write(%codes: !codes, %cache: !cache, %slots: !slots) -> !cache {
  %new = kvq.cache_write %codes, %codes into %cache[%slots] : (!codes, !codes, !cache, !slots) -> !cache
  return %new : !cache
}

// CHECK-LABEL: func @read_store_attend(
// BUFFERS-LABEL: func @read_store_attend(
// BUFFERS: memref.store {{.*}}, %arg1[
// BUFFERS: return %arg1,
func.func @read_store_attend(%x: !rows, %bytes: !bytes, %slots: !slots, %table: tensor<?x?xi32>,
                             %lens: tensor<?xi32>) -> (!bytes, !codes, !rows) {
  %cache = kvq.view_as_cache %bytes : !bytes -> !cache
  %old:2 = kvq.cache_read %cache[%slots] : (!cache, !slots) -> (!codes, !codes)
  %new = kvq.store %x, %x into %cache[%slots] rotate_key : (!rows, !rows, !cache, !slots) -> !cache
  %out = kvq.paged_attention %x, %new[%table, %lens] : (!rows, !cache, tensor<?x?xi32>, tensor<?xi32>) -> !rows
  %result = kvq.view_as_bytes %new : !cache -> !bytes
  return %result, %old#0, %out : !bytes, !codes, !rows
}

// CHECK-LABEL: func @through_a_loop_and_a_call(
// CHECK: scf.for {{.*}} -> (tensor<?x16x2x68xi8>)
// BUFFERS-LABEL: func @through_a_loop_and_a_call(
// BUFFERS: call @write(
func.func @through_a_loop_and_a_call(%codes: !codes, %cache: !cache, %slots: !slots, %n: index) -> !cache {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %last = scf.for %i = %c0 to %n step %c1 iter_args(%current = %cache) -> !cache {
    %next = func.call @write(%codes, %current, %slots) : (!codes, !cache, !slots) -> !cache
    scf.yield %next : !cache
  }
  return %last : !cache
}
