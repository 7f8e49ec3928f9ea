// RUN: kvq-opt %s --kvq-distribute-to-lanes | FileCheck %s

#row = #kvq_tile.layout<registers = [c0, c1, c4], lanes = [c2, c3, r0, r1, r2]>
#per_row = #kvq_tile.layout<registers = [], lanes = [_, _, r0, r1, r2]>
#lhs = #kvq_tile.layout<registers = [c0, r3, c3], lanes = [c1, c2, r0, r1, r2]>
#rhs = #kvq_tile.layout<registers = [r0, r3, c3, c4], lanes = [r1, r2, c0, c1, c2]>
#sums = #kvq_tile.layout<registers = [c0, r3, c3, c4], lanes = [c1, c2, r0, r1, r2]>
!offsets = tensor<8x1xi64, #per_row>
!floats = tensor<8x32xf32, #row>

gpu.module @kernels attributes {kvq_tile.chip = "sm_90"} {
  // No lane has a second run, and the last lane reads the row's start in place of its first.
  // CHECK-LABEL: func @short_rows(
  // CHECK: arith.select
  // CHECK: llvm.load {{.*}} vector<4xf32>
  // CHECK-NOT: llvm.load
  gpu.func @short_rows(%p: !llvm.ptr<1>, %at: i64) attributes {known_block_size = array<i32: 32, 1, 1>} {
    %offsets = tensor.splat %at : !offsets
    %x = kvq_tile.load %p[%at] + %offsets align 16 {columns = 12} : !offsets to !floats
    gpu.return
  }

  // Runs of four packets are 12 bytes apart, so they are not as aligned as their row.
  // CHECK-LABEL: func @three_byte_packets(
  // CHECK-COUNT-2: llvm.load {{.*}} {alignment = 4 : i64} {{.*}} vector<3xi32>
  gpu.func @three_byte_packets(%p: !llvm.ptr<1>, %at: i64) attributes {known_block_size = array<i32: 32, 1, 1>} {
    %offsets = tensor.splat %at : !offsets
    %x = kvq_tile.load %p[%at] + %offsets align 16 : !offsets to tensor<8x32xi24, #row>
    gpu.return
  }

  // LLVM's scalarizer would take each word for one packet.
  // CHECK-LABEL: func @select_packets(
  // CHECK-NOT: bitcast {{.*}}i24
  // CHECK: arith.select {{.*}} vector<8xi24>
  // CHECK-NOT: bitcast {{.*}}i24
  gpu.func @select_packets(%p: !llvm.ptr<1>, %at: i64, %kept: i1) attributes {known_block_size = array<i32: 32, 1, 1>} {
    %offsets = tensor.splat %at : !offsets
    %x = kvq_tile.load %p[%at] + %offsets align 16 : !offsets to tensor<8x32xi24, #row>
    %zeros = arith.constant dense<0> : tensor<8x32xi24, #row>
    %y = arith.select %kept, %x, %zeros : tensor<8x32xi24, #row>
    gpu.return
  }

  // CHECK-LABEL: func @idle_columns(
  // CHECK-COUNT-3: kvq_lane.mma {{.*}} {bfloat}
  // CHECK-NOT: kvq_lane.mma
  // CHECK: gpu.return
  gpu.func @idle_columns(%x: bf16, %y: f32) attributes {known_block_size = array<i32: 32, 1, 1>} {
    %lhs = tensor.splat %x : tensor<16x16xbf16, #lhs>
    %zeros = tensor.splat %y : tensor<16x32xf32, #sums>
    %rhs = tensor.splat %x : tensor<16x32xbf16, #rhs>
    %sums = kvq_tile.matmul "mma_16x8x16_f16" %lhs * %rhs + %zeros {columns = 24}
        : tensor<16x16xbf16, #lhs>, tensor<16x32xbf16, #rhs>, tensor<16x32xf32, #sums>
    gpu.return
  }

  // CHECK-LABEL: func @warm(
  // CHECK: scf.if
  // CHECK: kvq_lane.warm
  gpu.func @warm(%p: !llvm.ptr<1>, %at: i64, %wanted: i1) attributes {known_block_size = array<i32: 32, 1, 1>} {
    kvq_tile.warm %p[%at] if %wanted {bytes = 4096 : i32}
    gpu.return
  }
}
