// RUN: kvq-opt %s --kvq-fuse-rotation | FileCheck %s

#keys = #kvq.hadamard
#values = #kvq.hadamard<seed = 1>
!cache = !kvq.cache<#kvq.format<key = #kvq.mxfp4, value = #kvq.mxfp4, key_rotation = #keys,
                                value_rotation = #values, layout = aos>,
                    block_size = 16, kv_heads = 1, head_dim = 64>
!rows = tensor<?x1x64xbf16>
!wide = tensor<?x1x64xf32>
!table = tensor<?x?xi32>
!ints = tensor<?xi32>

// CHECK-LABEL: @store(
// CHECK-NEXT: kvq.store %arg0, %arg0 into {{.*}} rotate_value :
func.func @store(%x: !rows, %cache: !cache, %slots: tensor<?xi64>) -> !cache {
  %v = kvq.rotate %x by(#values) : !rows -> !wide
  %new = kvq.store %x, %v into %cache[%slots] : (!rows, !wide, !cache, tensor<?xi64>) -> !cache
  return %new : !cache
}

// CHECK-LABEL: @chunk(
// CHECK-NEXT: kvq.paged_attention %arg0, {{.*}} chunk(%arg0, %arg0) rotate_query unrotate_output {{.*}} -> tensor<?x1x64xbf16>
// CHECK-NEXT: return
func.func @chunk(%x: !rows, %cache: !cache, %table: !table, %ints: !ints) -> !rows {
  %k = kvq.rotate %x by(#keys) : !rows -> !wide
  %v = kvq.rotate %x by(#values) : !rows -> !wide
  %rotated = kvq.paged_attention %k, %cache[%table, %ints] query_start_loc(%ints)
      max_query_len(64) chunk(%k, %v) : (!wide, !cache, !table, !ints, !ints, !wide, !wide) -> !wide
  %out = kvq.rotate %rotated by(#values) inverse : !wide -> !rows
  return %out : !rows
}

// The chunk is in the stored bases already, so the query and the output must stay there.
// CHECK-LABEL: @chunk_as_stored(
// CHECK-NOT: {{rotate_query|unrotate_output}}
// CHECK: inverse
func.func @chunk_as_stored(%x: !rows, %cache: !cache, %table: !table, %ints: !ints) -> !rows {
  %q = kvq.rotate %x by(#keys) : !rows -> !wide
  %rotated = kvq.paged_attention %q, %cache[%table, %ints] query_start_loc(%ints)
      max_query_len(64) chunk(%x, %x) : (!wide, !cache, !table, !ints, !ints, !rows, !rows) -> !wide
  %out = kvq.rotate %rotated by(#values) inverse : !wide -> !rows
  return %out : !rows
}

// CHECK-LABEL: @other_rotations(
// CHECK-NOT: unrotate_output
// CHECK: return
func.func @other_rotations(%x: !rows, %cache: !cache, %table: !table, %ints: !ints)
    -> (!rows, !rows, !rows, !wide) {
  %a = kvq.paged_attention %x, %cache[%table, %ints] : (!rows, !cache, !table, !ints) -> !wide
  %forward = kvq.rotate %a by(#values) : !wide -> !rows
  %b = kvq.paged_attention %x, %cache[%table, %ints] : (!rows, !cache, !table, !ints) -> !wide
  %wrong = kvq.rotate %b by(#keys) inverse : !wide -> !rows
  %c = kvq.paged_attention %x, %cache[%table, %ints] : (!rows, !cache, !table, !ints) -> !wide
  %shared = kvq.rotate %c by(#values) inverse : !wide -> !rows
  return %forward, %wrong, %shared, %c : !rows, !rows, !rows, !wide
}

// CHECK-LABEL: @only_the_lse(
// CHECK-NEXT: kvq.paged_attention {{.*}} chunk(%arg0, %arg0)
// CHECK-NEXT: return
func.func @only_the_lse(%x: !rows, %cache: !cache, %table: !table, %ints: !ints) -> tensor<?x1xf32> {
  %v = kvq.rotate %x by(#values) : !rows -> !wide
  %rotated, %lse = kvq.paged_attention %x, %cache[%table, %ints] query_start_loc(%ints)
      max_query_len(64) chunk(%x, %v)
      : (!rows, !cache, !table, !ints, !ints, !rows, !wide) -> (!wide, tensor<?x1xf32>)
  %out = kvq.rotate %rotated by(#values) inverse : !wide -> !rows
  return %lse : tensor<?x1xf32>
}
