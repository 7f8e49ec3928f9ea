// RUN: kvq-opt %s --kvq-distribute-to-lanes --split-input-file --verify-diagnostics | FileCheck %s

#copied = #kvq_tile.layout<registers = [r2], lanes = [_, _, _, r0, r1]>
#read = #kvq_tile.layout<registers = [], lanes = [_, _, r0, r1, r2]>
#bytes = #kvq_tile.layout<registers = [c0, c1], lanes = [c2, c3, r0, r1, r2]>
!copy = !kvq_tile.lds<1x1408xi8, per_wave>

gpu.module @kernels attributes {kvq_tile.chip = "sm_90"} {
  // Eight lanes take a row's first 128 bytes. Only those that it reaches take more.
  // CHECK-LABEL: gpu.func @rows
  // CHECK:      kvq_lane.sync
  // CHECK:      kvq_lane.copy {{.*}}cached
  // CHECK:      scf.if
  // CHECK:        kvq_lane.copy
  // CHECK:      kvq_lane.await_copies
  // CHECK-NEXT: kvq_lane.sync
  // A word that may start anywhere is picked from two.
  // CHECK:      llvm.load {{.*}} -> vector<2xi32>
  // CHECK:      kvq_lane.permute_bytes
  // CHECK:      llvm.load {{.*}} -> vector<1xi32>
  // CHECK-NOT:  kvq_lane.permute_bytes
  gpu.func @rows(%cache: !llvm.ptr<1>, %base: i64) attributes {known_block_size = array<i32: 32, 1, 1>} {
    %copy = kvq_tile.lds_alloc slot 0 : !copy
    %offsets = tensor.splat %base : tensor<8x1xi64, #copied>
    %shifts = kvq_tile.iota 0 : tensor<8x1xi32, #copied>
    kvq_tile.copy_rows %cache[%base] + %offsets shifted %shifts bytes 134 to %copy pitch 176
        : tensor<8x1xi64, #copied>, tensor<8x1xi32, #copied>, !copy
    kvq_tile.await_copies
    %starts = kvq_tile.iota 0 : tensor<8x1xi32, #read>
    %0 = kvq_tile.read_rows %copy pitch 176 shifted %starts align 1
        : !copy, tensor<8x1xi32, #read> to tensor<8x16xi8, #bytes>
    %1 = kvq_tile.read_rows %copy pitch 176 shifted %starts align 4
        : !copy, tensor<8x1xi32, #read> to tensor<8x16xi8, #bytes>
    gpu.return
  }
}

// -----

#read = #kvq_tile.layout<registers = [], lanes = [_, _, r0, r1, r2]>
#bytes = #kvq_tile.layout<registers = [c0, c1], lanes = [c2, c3, r0, r1, r2]>
!short = !kvq_tile.lds<1x704xi8, per_wave>

func.func @too_few_rows(%copy: !short, %starts: tensor<8x1xi32, #read>) {
  // expected-error @+1 {{room for a power of two of at least 8 rows, but got a pitch of 176}}
  %0 = kvq_tile.read_rows %copy pitch 176 shifted %starts align 1
      : !short, tensor<8x1xi32, #read> to tensor<8x16xi8, #bytes>
  return
}
