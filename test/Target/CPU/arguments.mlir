// RUN: kvq-opt %s --kvq-bind-cpu-arguments | FileCheck %s
// RUN: kvq-compile %s --chip cpu --pipeline-options vectors=none --emit buffers \
// RUN:   | FileCheck %s --check-prefix=BUFFERS --implicit-check-not='memref.{{alloc|copy}}{{.*}}x16x2x68xi8'

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                    block_size = 16, kv_heads = 2, head_dim = 64>
!soa = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = soa>,
                  block_size = 16, kv_heads = 2, head_dim = 64>
!rows = tensor<?x2x64xbf16>

// CHECK-LABEL: func @kvq_store(%arg0: !llvm.ptr) {
// CHECK: memref.reinterpret_cast {{.*}} to memref<?x2x64xbf16, strided<[?, ?, 1]>>
// CHECK-NEXT: bufferization.to_tensor %{{[^ ]*}} restrict :
// CHECK: %[[CACHE:.*]] = memref.reinterpret_cast {{.*}} to memref<?x16x2x68xi8, strided<[?, ?, ?, 1]>>
// CHECK-NEXT: bufferization.to_tensor %[[CACHE]] restrict writable
// CHECK: bufferization.materialize_in_destination {{.*}} in writable %[[CACHE]]
// BUFFERS-LABEL: func @kvq_store(
// BUFFERS: memref.store {{.*}} : memref<?x16x2x68xi8, strided<[?, ?, ?, 1]>>
func.func @store(%x: !rows, %cache: !cache, %slots: tensor<?xi64>) -> !cache {
  %new = kvq.store %x, %x into %cache[%slots] rotate_key : (!rows, !rows, !cache, tensor<?xi64>) -> !cache
  return %new : !cache
}

// A block is dense under soa, and a cache that is only read is not written back.
// CHECK-LABEL: func @kvq_untouched(
// CHECK: memref.reinterpret_cast {{.*}} to memref<?x16x2x68xi8, strided<[?, 136, 68, 1]>>
// CHECK-NOT: materialize_in_destination
func.func @untouched(%cache: !soa) -> !soa {
  return %cache : !soa
}

// CHECK-LABEL: func private @not_an_entry(%arg0: f32) -> f32
func.func private @not_an_entry(%x: f32) -> f32 {
  return %x : f32
}
