// RUN: kvq-opt %s --kvq-distribute-to-lanes --split-input-file --verify-diagnostics | FileCheck %s

// Each wave has 16 tokens. The buffer has 24 of the 32 queries, in the keys' order of channels.
#keys = #kvq_tile.layout<registers = [c0, r3, c1], lanes = [c2, c3, r0, r1, r2], waves = [r4, r5]>
#scores = #kvq_tile.layout<registers = [c0, r3, c3, c4], lanes = [c1, c2, r0, r1, r2], waves = [r4, r5]>
!keys = tensor<64x16xf16, #keys>
!scores = tensor<64x32xf32, #scores>
!queries = !kvq_tile.lds<16x24xf16, order = [r0, r2, r3, c0, c1, c2, r1, c3, c4]>

gpu.module @kernels attributes {kvq_tile.chip = "sm_90"} {
  // CHECK-LABEL: gpu.func @scores
  // CHECK: kvq_lane.await_launch beside
  // CHECK: kvq_lane.lds_mma {{.*}} {blocks, lhs_offsets = array<i32: 0>, rhs_offsets = array<i32>, stride = 256 : i32} : (i32, vector<4xi32>) -> vector<12xf32>
  gpu.func @scores() attributes {known_block_size = array<i32: 128, 1, 1>} {
    kvq_tile.await_launch beside
    %queries = kvq_tile.lds_alloc slot 0 : !queries
    %keys = arith.constant dense<1.0> : !keys
    %zeros = arith.constant dense<0.0> : !scores
    %0 = kvq_tile.group_matmul "mma_16x8x16_f16" %keys * %queries + %zeros : !keys, !queries, !scores
    gpu.return
  }
}

// -----

#keys = #kvq_tile.layout<registers = [c0, r3, c1], lanes = [c2, c3, r0, r1, r2], waves = [r4, r5]>
#scores = #kvq_tile.layout<registers = [c0, r3], lanes = [c1, c2, r0, r1, r2], waves = [r4, r5]>
!keys = tensor<64x16xf16, #keys>
!scores = tensor<64x8xf32, #scores>
!queries = !kvq_tile.lds<16x8xf16, order = [r0, r1, r2, c0, c1, c2, r3]>

func.func @another_order(%keys: !keys, %queries: !queries, %sums: !scores) {
  // expected-error @+1 {{expected operands that a group can multiply with mma_16x8x16_f16}}
  %0 = kvq_tile.group_matmul "mma_16x8x16_f16" %keys * %queries + %sums : !keys, !queries, !scores
  return
}
