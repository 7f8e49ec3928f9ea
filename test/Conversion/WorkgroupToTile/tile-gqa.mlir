// DEFINE: %{sizes} = step-tokens=32 waves=4 workgroups=10
// RUN: kvq-opt %s --kvq-tile-gqa="%{sizes}" -o %t
// RUN: FileCheck %s < %t
// RUN: FileCheck %s --check-prefix=ABI < %t
// RUN: kvq-opt %t --kvq-outline-kernels=chip=gfx942 | diff %t -
// RUN: kvq-opt %s --kvq-tile-gqa="%{sizes} group-queries=false" | FileCheck %s --check-prefix=APART
// RUN: kvq-opt %s --kvq-tile-gqa="%{sizes} splits=3" | FileCheck %s --check-prefix=SPLITS
// RUN: kvq-opt %s --kvq-tile-gqa="step-tokens=64" | FileCheck %s --check-prefix=PAGES

!turbo = !kvq.cache<#kvq.format<preset = "turboquant_4bit_nc", layout = aos>,
                    block_size = 32, kv_heads = 2, head_dim = 128>
!q = tensor<?x8x128xbf16>
!table = tensor<?x?xi32>
!lens = tensor<?xi32>
#lowering = #kvq_tile.lowering<chip = "gfx942", key = pair_lut, value = bit_arithmetic,
                               instruction = "mfma_16x16x16_f16">

// CHECK-LABEL: func.func @attend(
// CHECK-NEXT: kvq.paged_attention
// CHECK-SAME: kvq_tile.kernels = ["kvq_attend_decode", "kvq_attend_merge"]
// CHECK-SAME: kvq_tile.scratch = #kvq_tile.count<
func.func @attend(%q: !q, %c: !turbo, %table: !table, %lens: !lens) -> !q {
  %out = kvq.paged_attention %q, %c[%table, %lens] rotate_query {kvq_tile.lowering = #lowering}
      : (!q, !turbo, !table, !lens) -> !q
  return %out : !q
}

// CHECK-LABEL: func.func @without_lowering(
// CHECK-NOT: kvq_tile
// CHECK: return
func.func @without_lowering(%q: !q, %c: !turbo, %table: !table, %lens: !lens) -> !q {
  %out = kvq.paged_attention %q, %c[%table, %lens] rotate_query
      : (!q, !turbo, !table, !lens) -> !q
  return %out : !q
}

// CHECK: gpu.module @kvq_kernels attributes {kvq_tile.chip = "gfx942"}

// There is a wave for each of the 2 KV heads, so 10 workgroups of 4 waves make 20 workers.
// CHECK-LABEL: gpu.func @kvq_attend_decode(
// CHECK-SAME: known_block_size = array<i32: 256, 1, 1>
// CHECK-SAME: kvq_tile.grid = #kvq_tile.count<base = 40, factor = 0, tensor = "seq_lens", divisor = 4>
// CHECK: %[[PAIRS:.+]] = kvq_tile.pair_table
// CHECK: kvq_tile.for_each_split {{.*}} {step = 32 : i64, workers = 20 : i64}
// CHECK: kvq_tile.load {{.*}} to tensor<16x128xbf16,
// CHECK: kvq_tile.butterfly
// CHECK: scf.for

// One read of the keys and one of the values serve the whole group.
// CHECK: kvq_tile.read
// CHECK-NOT: kvq_tile.read
// CHECK: kvq_tile.load {{.*}} to tensor<32x64xi8,
// CHECK-NOT: kvq_tile.load {{.*}}xi8,
// CHECK: kvq_tile.load {{.*}} to tensor<32x64xi8,
// CHECK-NOT: kvq_tile.load {{.*}}xi8,
// CHECK: %[[KEYS:.+]] = kvq_tile.decode pair_lut %{{.+}} table %[[PAIRS]]
// CHECK-DAG: kvq_tile.matmul "mfma_16x16x16_f16" %[[KEYS]] * {{.*}} tensor<32x16xf32,
// CHECK-DAG: kvq_tile.squared_norm %[[KEYS]]
// CHECK: kvq_tile.softmax_step
// CHECK: kvq_tile.decode bit_arithmetic
// CHECK: kvq_tile.matmul "mfma_16x16x16_f16" {{.*}} tensor<128x16xf32,
// The offsets join the output now and then.
// CHECK: scf.if {{.*}} -> (tensor<128x16xf32,
// CHECK: } {kvq_tile.streaming}
// CHECK: kvq_tile.store {{.*}} : tensor<16x128xf32,
// CHECK: kvq_tile.store {{.*}} : tensor<16x1xf32,

// CHECK-LABEL: gpu.func @kvq_attend_merge(
// A small batch has many splits, and gets more waves for each row.
// CHECK: kvq_tile.softmax_step
// CHECK: kvq_tile.store {{.*}} : tensor<1x16xbf16,
// Otherwise a wave takes four heads at once.
// CHECK-COUNT-4: kvq_tile.softmax_step
// CHECK-COUNT-4: kvq_tile.store {{.*}} : tensor<1x128xbf16,
// CHECK-NOT: kvq_tile.store
// CHECK-NOT: gpu.func

// Pointers come first, and then 32-bit scalars.
// ABI: gpu.func @kvq_attend_decode({{(%arg[0-9]+: !llvm.ptr<1>, )+(%arg[0-9]+: i32(, )?)+}})
// ABI-SAME: kvq_tile.arguments = [{{(#kvq_tile.argument<(pointer|scratch), [^>]*>, )+(#kvq_tile.argument<(extent|stride), [^>]*>(, )?)+}}]
// ABI: gpu.func @kvq_attend_merge({{(%arg[0-9]+: !llvm.ptr<1>, )+(%arg[0-9]+: i32(, )?)+}})
// ABI-SAME: kvq_tile.arguments = [{{(#kvq_tile.argument<(pointer|scratch), [^>]*>, )+(#kvq_tile.argument<(extent|stride), [^>]*>(, )?)+}}]

// With a wave for each of the 8 query heads, the same grid makes only 5 workers.
// APART: kvq_tile.for_each_split {{.*}} {step = 32 : i64, workers = 5 : i64}

// The grid grows with the batch: 3 splits times 2 waves for each sequence.
// SPLITS: kvq_tile.grid = #kvq_tile.count<base = 0, factor = 6, tensor = "seq_lens", divisor = 4>
// SPLITS: kvq_tile.for_each_split {{.*}} {splits = 3 : i64, step = 32 : i64}

// A step of two blocks reads two table entries.
// PAGES: scf.for
// PAGES-COUNT-2: kvq_tile.read
// PAGES-NOT: kvq_tile.read
// PAGES: kvq_tile.load {{.*}} to tensor<64x64xi8,
