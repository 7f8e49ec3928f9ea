// RUN: kvq-opt %s --kvq-distribute-to-lanes --split-input-file --verify-diagnostics | FileCheck %s

#bytes = #kvq_tile.layout<registers = [c0, c1, c2], lanes = [r0, r1, r2, r3, r4]>
#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, r4]>

gpu.module @kernels attributes {kvq_tile.chip = "sm_90"} {
  // Three selects skip a word or not, and two permutes shift by the rest.
  // CHECK-LABEL: gpu.func @realign
  // CHECK-COUNT-3: arith.select
  // CHECK-COUNT-2: kvq_lane.permute_bytes
  // CHECK-NOT: kvq_lane.permute_bytes
  gpu.func @realign(%byte: i8, %other: i8) attributes {known_block_size = array<i32: 32, 1, 1>} {
    %below = tensor.splat %byte : tensor<32x8xi8, #bytes>
    %above = tensor.splat %other : tensor<32x8xi8, #bytes>
    %shifts = kvq_tile.iota 0 : tensor<32x1xi32, #rows>
    %0 = kvq_tile.realign %below, %above by %shifts unit 8
        : tensor<32x8xi8, #bytes>, tensor<32x1xi32, #rows>
    gpu.return
  }
}

// -----

#bytes = #kvq_tile.layout<registers = [c0, c1, c2], lanes = [r0, r1, r2, r3, r4]>
#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, r4]>

func.func @wide(%tile: tensor<32x8xi8, #bytes>, %shifts: tensor<32x1xi32, #rows>) {
  // expected-error @+1 {{expected a unit of at least 4 bytes that divides a lane's run of 8, but got 16}}
  %0 = kvq_tile.realign %tile, %tile by %shifts unit 16
      : tensor<32x8xi8, #bytes>, tensor<32x1xi32, #rows>
  return
}
