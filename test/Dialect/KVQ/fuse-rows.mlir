// RUN: kvq-opt %s --kvq-fuse-rows | FileCheck %s

!cache = !kvq.cache<#kvq.format<preset = "bf16", layout = aos>,
                    block_size = 16, kv_heads = 2, head_dim = 64>
!rows = tensor<?x2x64xbf16>
!slots = tensor<?xi64>
#all = affine_map<(t, h, d) -> (t, h, d)>
#by_token = affine_map<(t, h, d) -> (t, d)>

// CHECK-LABEL: @scaled(
// CHECK-SAME:    %[[KEY:[^:]*]]: {{[^%]*}} %[[GAINS:[^:]*]]:
// CHECK-NOT:     linalg
// CHECK:         %[[ROWS:.*]] = kvq.map_rows %[[KEY]] captures(%[[GAINS]]) fused
// CHECK-NEXT:    ^bb0(%{{.*}}: f32, %[[T:.*]]: i32, %{{.*}}: i32, %[[D:.*]]: i32, %[[G:.*]]: tensor
// CHECK:           kvq.lookup %[[G]][%[[T]], %[[D]]]
// CHECK:           arith.mulf {{.*}} : bf16
// CHECK:         kvq.store %[[ROWS]], %[[KEY]]
func.func @scaled(%key: !rows, %gains: tensor<?x64xbf16>, %cache: !cache, %slots: !slots) -> !cache {
  %scaled = linalg.generic {indexing_maps = [#by_token, #all],
                            iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%gains : tensor<?x64xbf16>) outs(%key : !rows) {
  ^bb0(%gain: bf16, %x: bf16):
    %y = arith.mulf %x, %gain : bf16
    linalg.yield %y : bf16
  } -> !rows
  %new = kvq.store %scaled, %key into %cache[%slots] : (!rows, !rows, !cache, !slots) -> !cache
  return %new : !cache
}

// Rows that are returned need memory.
// CHECK-LABEL: @returned(
// CHECK:         kvq.map_rows %{{[a-z0-9]+}} :
func.func @returned(%key: !rows, %cache: !cache, %slots: !slots) -> (!cache, !rows) {
  %minus = arith.negf %key : !rows
  %new = kvq.store %minus, %key into %cache[%slots] : (!rows, !rows, !cache, !slots) -> !cache
  return %new, %minus : !cache, !rows
}

// CHECK-LABEL: @twice(
// CHECK-COUNT-2: kvq.map_rows %{{[a-z0-9]+}} fused
func.func @twice(%key: !rows, %cache: !cache, %slots: !slots) -> !cache {
  %minus = arith.negf %key : !rows
  %new = kvq.store %minus, %minus into %cache[%slots] : (!rows, !rows, !cache, !slots) -> !cache
  return %new : !cache
}

// No region has a cosine, so the map starts after it.
// CHECK-LABEL: @after_cosine(
// CHECK:         %[[COS:.*]] = math.cos
// CHECK:         kvq.map_rows %[[COS]] fused
func.func @after_cosine(%key: !rows, %cache: !cache, %slots: !slots) -> !cache {
  %cos = math.cos %key : !rows
  %minus = arith.negf %cos : !rows
  %new = kvq.store %minus, %key into %cache[%slots] : (!rows, !rows, !cache, !slots) -> !cache
  return %new : !cache
}
