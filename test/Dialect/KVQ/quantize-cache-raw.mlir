// RUN: kvq-opt %s --kvq-quantize-cache="preset=kvq_4bit layout=soa hybrid=true" | FileCheck %s

!plain = !kvq.cache<#kvq.format<preset = "f16", layout = aos>,
                    block_size = 16, kv_heads = 2, head_dim = 64>
!rows = tensor<3x2x64xf16>
!slots = tensor<3xi64>
!table = tensor<3x?xi32>
!lens = tensor<3xi32>

// Each layer has a raw cache of its own floats. Both share the indices.
// CHECK: ![[RAW:.+]] = !kvq.cache<#f16, block_size = 1,
// CHECK: func.func @step(
// CHECK-SAME: %[[FIRST:arg[0-9]+]]: ![[RAW]] {kvq.name = "raw_cache"}
// CHECK-SAME: %[[POSITIONS:arg[0-9]+]]: tensor<3xi32> {kvq.name = "positions"}
// CHECK-SAME: %[[MAPPING:arg[0-9]+]]: tensor<3xi64> {kvq.name = "raw_slot_mapping"}
// CHECK-SAME: %[[SLOTS:arg[0-9]+]]: tensor<3x36xi32> {kvq.name = "raw_slots"}
// CHECK-SAME: %[[SECOND:arg[0-9]+]]: ![[RAW]] {kvq.name = "raw_cache_2"}) ->
// CHECK-SAME: ![[RAW]] {kvq.name = "raw_cache"}, ![[RAW]] {kvq.name = "raw_cache_2"})
func.func @step(%a: !plain, %b: !plain, %x: !rows, %slots: !slots, %table: !table, %lens: !lens)
    -> (!plain, !plain, !rows) {
  // CHECK: %[[ONE:.+]] = kvq.store {{.*}} into %[[FIRST]][%[[MAPPING]]] :
  // CHECK: kvq.store {{.*}}, %[[POSITIONS]]) rotate_key
  // CHECK: kvq.paged_attention {{.*}}, %[[ONE]], %[[SLOTS]])
  %a1 = kvq.store %x, %x into %a[%slots] : (!rows, !rows, !plain, !slots) -> !plain
  %y = kvq.paged_attention %x, %a1[%table, %lens] : (!rows, !plain, !table, !lens) -> !rows
  // CHECK: %[[TWO:.+]] = kvq.store {{.*}} into %[[SECOND]][%[[MAPPING]]] :
  // CHECK: kvq.store {{.*}}, %[[POSITIONS]]) rotate_key
  // CHECK: kvq.paged_attention {{.*}}, %[[TWO]], %[[SLOTS]])
  %b1 = kvq.store %y, %y into %b[%slots] : (!rows, !rows, !plain, !slots) -> !plain
  %z = kvq.paged_attention %y, %b1[%table, %lens] : (!rows, !plain, !table, !lens) -> !rows
  // CHECK: return {{.*}}, %[[ONE]], %[[TWO]] :
  return %a1, %b1, %z : !plain, !plain, !rows
}
