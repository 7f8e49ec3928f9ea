// RUN: kvq-opt %s --convert-kvq-to-iree-dispatch=chip=cpu \
// RUN:   | FileCheck %s --implicit-check-not=memref.alloc --implicit-check-not='memref.copy {{.*}}x16x2x68'

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                    block_size = 16, kv_heads = 2, head_dim = 64>
!kv = tensor<?x2x64xf16>

// CHECK:      "stream.executable"() <{sym_name = "kvq_kernels"
// CHECK:        "stream.executable.export"() <{function_ref = @kvq_store_0
// CHECK:        "stream.executable.export"() <{function_ref = @kvq_rotate_1
// CHECK:        func.func @kvq_store_0({{.*}}, %[[SCRATCH:arg[0-9]+]]: !stream.binding, %{{[^:]*}}: i32,
// CHECK-SAME:     #iree_codegen.no_pipeline
// CHECK:          "stream.binding.subspan"(%[[SCRATCH]], {{.*}} -> memref<2x64xf32, strided<[64, 1], offset: ?>>
// CHECK:          scf.for
// CHECK:            linalg.generic
// CHECK:            memref.store {{.*}} : memref<?x16x2x68xi8, strided<[2176, 136, 68, 1], offset: ?>>
// CHECK:        func.func @kvq_rotate_1(

// CHECK-LABEL: func.func @step(
// CHECK-SAME:    tensor<?x16x2x68xi8> {iree.abi.consume}
// CHECK:         %[[STORED:.*]]:2 = "flow.dispatch"({{.*}}@kvq_store_0]{{.*}} tied_operands = [2 : index, 4 : index]
// CHECK:         %[[ROTATED:.*]]:2 = "flow.dispatch"({{.*}}@kvq_rotate_1]{{.*}} tied_operands = [1 : index, 2 : index]
// CHECK:         return %[[STORED]]#0, %[[ROTATED]]#0
func.func @step(%bytes: tensor<?x16x2x68xi8>, %rows: !kv, %slots: tensor<?xi64>)
    -> (tensor<?x16x2x68xi8>, !kv) {
  %cache = kvq.view_as_cache %bytes : tensor<?x16x2x68xi8> -> !cache
  %new = kvq.store %rows, %rows into %cache[%slots] rotate_key
      : (!kv, !kv, !cache, tensor<?xi64>) -> !cache
  %new_bytes = kvq.view_as_bytes %new : !cache -> tensor<?x16x2x68xi8>
  %rotated = kvq.rotate %rows by(#kvq.hadamard) : !kv -> !kv
  return %new_bytes, %rotated : tensor<?x16x2x68xi8>, !kv
}
