// RUN: kvq-opt %s --convert-kvq-to-iree-dispatch=chip=gfx942 2>/dev/null \
// RUN:   | FileCheck %s --check-prefixes=CHECK,HIP --implicit-check-not='= kvq.'
// RUN: kvq-opt %s --convert-kvq-to-iree-dispatch='chip=sm_90 pipeline-options={workgroups=77}' \
// RUN:   2>/dev/null | FileCheck %s --check-prefixes=CHECK,CUDA --implicit-check-not='= kvq.'

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                    block_size = 16, kv_heads = 2, head_dim = 64>
!kv = tensor<?x2x64xf16>
!q = tensor<4x8x64xf16>

// The two stores share a kernel, and the name that is taken is avoided.

// HIP:       "hal.executable.source"() {{.*}}"rocm-hsaco-fb"{{.*}} data = dense<"0x7F454C46{{.*}} sym_name = "kvq_kernels_2"
// CUDA:      "hal.executable.source"() {{.*}}"cuda-nvptx-fb"{{.*}}path = "kernels.ptx"
// CHECK:       "hal.executable.export"() {{.*}} bindings = [{{(#hal.pipeline.binding<storage_buffer, ReadOnly>, )+}}#hal.pipeline.binding<storage_buffer>,
// CHECK-SAME:    ordinal = 0 : index, sym_name = "kvq_store_0_write", workgroup_size =
// CHECK-NEXT:  ^bb0(%{{.*}}: !hal.device, %[[X:.*]]: index, %[[Y:.*]]: index, %[[Z:.*]]: index):
// CHECK-NEXT:    "hal.return"(%[[X]], %[[Y]], %[[Z]])
// CHECK:       ordinal = 1 : index, sym_name = "kvq_paged_attention_1_decode"
// CHECK:       ordinal = 2 : index, sym_name = "kvq_paged_attention_1_merge"
// CHECK:       ordinal = 3 : index, sym_name = "kvq_merge_attention_2_merge_attention"
// CHECK-NOT:   "hal.executable.export"
// CHECK:       "hal.executable.source_end"
func.func private @kvq_kernels()

// CHECK-LABEL: func.func @stores(
// CHECK-SAME:    %[[CACHE:[^:]*]]: tensor<?x16x2x68xi8> {iree.abi.consume},
// CHECK:         "util.status.check_ok"(%{{.*}}) <{message = "kvq.store: expected dimension 0 of 'slot_mapping' to be the tokens of the other operands"}>
// CHECK:         "util.status.check_ok"(%{{.*}}) <{message = "kvq.store: expected 'cache' to have at least one block"}>
// CHECK:         %[[ONCE:.*]] = "flow.dispatch"({{.*}}, %[[CACHE]],
// CHECK-SAME:      entry_points = [@kvq_kernels_2::@kvq_store_0_write], {{.*}} tied_operands = [2 : index]
// CHECK:         %[[TWICE:.*]] = "flow.dispatch"({{.*}}, %[[ONCE]], {{.*}}@kvq_store_0_write]
// CHECK:         return %[[TWICE]]
func.func @stores(%cache: !cache, %rows: !kv, %slots: tensor<?xi64>) -> !cache {
  %rotated = kvq.rotate %rows by(#kvq.hadamard) : !kv -> tensor<?x2x64xf32>
  %once = kvq.store %rotated, %rows into %cache[%slots]
      : (tensor<?x2x64xf32>, !kv, !cache, tensor<?xi64>) -> !cache
  %twice = kvq.store %rows, %rows into %once[%slots] rotate_key
      : (!kv, !kv, !cache, tensor<?xi64>) -> !cache
  return %twice : !cache
}

// The scratch leads from one launch to the next. Ops on plain rows have kernels too.

// CHECK-LABEL: func.func @attend(
// CHECK-NOT:     iree.abi.consume
// CUDA:          %[[GRID:.*]] = arith.constant 77 : index
// HIP:           %[[SCRATCH:.*]] = "flow.dispatch"({{.*}}_decode]{{.*}} -> tensor<?xi8>
// CUDA:          %[[SCRATCH:.*]] = "flow.dispatch"(%[[GRID]], {{.*}}_decode]{{.*}} -> tensor<?xi8>
// CHECK:         %[[MERGED:.*]]:3 = "flow.dispatch"({{.*}}%[[SCRATCH]], {{.*}}_merge]
// CHECK:         "flow.dispatch"({{.*}}%[[MERGED]]#{{.*}}kvq_merge_attention
func.func @attend(%query: !q, %cache: !cache, %table: tensor<4x?xi32>, %lens: tensor<4xi32>,
                  %other: !q, %other_lse: tensor<4x8xf32>) -> !q {
  %part, %lse = kvq.paged_attention %query, %cache[%table, %lens] rotate_query
      : (!q, !cache, tensor<4x?xi32>, tensor<4xi32>) -> (!q, tensor<4x8xf32>)
  %output, %unused = kvq.merge_attention (%part, %lse), (%other, %other_lse) : !q, tensor<4x8xf32>
  return %output : !q
}
