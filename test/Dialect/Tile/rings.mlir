// RUN: kvq-opt %s --split-input-file --verify-diagnostics | kvq-opt --split-input-file | FileCheck %s
// RUN: split-file --leading-lines %s %t
// RUN: kvq-opt %t/valid.mlir --kvq-distribute-to-lanes | FileCheck %s --check-prefix=LANE

//--- valid.mlir
#bytes = #kvq_tile.layout<registers = [c0, c1, c2, r2, r3], lanes = [c3, c4, c5, r0, r1], waves = [r4, r5]>
#rows = #kvq_tile.layout<registers = [r2, r3], lanes = [_, _, _, r0, r1], waves = [r4, r5]>
#sums = #kvq_tile.layout<registers = [r0, c3, r3, r4, r5], lanes = [r1, r2, c0, c1, c2], waves = [c4, c5]>
!ring = !kvq_tile.lds<2x2xi64>
!values = !kvq_tile.lds<64x64xf16, order = [c0, c1, c2, c3, c4, c5, r0, r1, r2, r3, r4, r5], swizzled>

gpu.module @kernels attributes {kvq_tile.chip = "sm_90"} {
  // CHECK-LABEL: gpu.func @hand_over
  // CHECK: kvq_tile.lds_alloc slot 1 stages 2
  // CHECK: kvq_tile.specialize registers(40) producers {
  // CHECK: kvq_tile.leave_stage %{{.+}} after_copies
  // CHECK: } consumers {
  // CHECK: kvq_tile.lds_matmul "wgmma_f16" %{{.+}} transposed *

  // Each stage has a barrier for either direction. A lane copies four times 16 bytes.
  // LANE: gpu.func @hand_over{{.*}} kvq_tile.overlaps
  // LANE-COUNT-4: kvq_lane.init_barrier
  // LANE: kvq_lane.await_phase
  // LANE: kvq_lane.lds_mma {{.*}}lhs_offsets = array<i32: 0, 2048, 4096, 6144>
  // LANE: kvq_lane.arrive
  // LANE: kvq_lane.set_registers from {{[0-9]+}} to 40
  // LANE: kvq_lane.await_phase
  // LANE-COUNT-4: kvq_lane.copy
  // LANE: kvq_lane.arrive %{{.+}} {after_copies}
  gpu.func @hand_over(%rows: !llvm.ptr<1>, %base: i64) kernel
      attributes {known_block_size = array<i32: 256, 1, 1>} {
    %barriers = kvq_tile.lds_alloc slot 0 : !ring
    %ring = kvq_tile.ring %barriers : !ring
    %buffers = kvq_tile.lds_alloc slot 1 stages 2 : !values
    kvq_tile.await_launch
    gpu.barrier
    kvq_tile.specialize registers(40) producers {
      %offsets = arith.constant dense<0> : tensor<64x1xi64, #rows>
      %all = arith.constant dense<true> : tensor<64x1xi1, #rows>
      %index = kvq_tile.enter_stage %ring : !ring
      %buffer = kvq_tile.stage %buffers[%index] : !values
      kvq_tile.copy_to_lds %rows[%base] + %offsets if %all to %buffer as tensor<64x64xi16, #bytes>
          : tensor<64x1xi64, #rows>, tensor<64x1xi1, #rows>, !values
      kvq_tile.leave_stage %ring after_copies : !ring
    } consumers {
      %weights = arith.constant dense<1.0> : tensor<64x64xf16, #sums>
      %sums = arith.constant dense<1.0> : tensor<64x64xf32, #sums>
      %index = kvq_tile.enter_stage %ring : !ring
      %buffer = kvq_tile.stage %buffers[%index] : !values
      %0 = kvq_tile.lds_matmul "wgmma_f16" %buffer transposed * %weights + %sums
          : !values, tensor<64x64xf16, #sums>, tensor<64x64xf32, #sums>
      kvq_tile.leave_stage %ring : !ring
    }
    gpu.return
  }
}

//--- invalid.mlir
// -----

gpu.module @kernels {
  gpu.func @odd_registers() {
    // expected-error @+1 {{expected a multiple of 8 registers, but got 42}}
    kvq_tile.specialize registers(42) producers {^bb0:} consumers {^bb0:}
    gpu.return
  }
}

// -----

gpu.module @kernels {
  gpu.func @joined_again() {
    // expected-error @+1 {{gpu.return to follow}}
    kvq_tile.specialize registers(40) producers {^bb0:} consumers {^bb0:}
    gpu.barrier
    gpu.return
  }
}

// -----

func.func @narrow_barriers(%barriers: !kvq_tile.lds<2x2xi32>) {
  // expected-error @+1 {{expected two rows of up to 16 i64}}
  %ring = kvq_tile.ring %barriers : !kvq_tile.lds<2x2xi32>
  return
}

// -----

func.func @no_ring(%barriers: !kvq_tile.lds<2x2xi64>) {
  // expected-error @+1 {{expected a ring from kvq_tile.ring, within kvq_tile.specialize}}
  %index = kvq_tile.enter_stage %barriers : !kvq_tile.lds<2x2xi64>
  return
}

// -----

#sums = #kvq_tile.layout<registers = [r0, c3, r3, r4, r5], lanes = [r1, r2, c0, c1, c2], waves = [c4, c5]>
!plain = !kvq_tile.lds<64x64xf16>
func.func @not_swizzled(%a: !plain, %b: tensor<64x64xf16, #sums>, %c: tensor<64x64xf32, #sums>) {
  // expected-error @+1 {{expected operands that wgmma_f16 can multiply}}
  %0 = kvq_tile.lds_matmul "wgmma_f16" %a * %b + %c
      : !plain, tensor<64x64xf16, #sums>, tensor<64x64xf32, #sums>
  return
}

// -----

#sums = #kvq_tile.layout<registers = [r0, c3, r3, r4, r5], lanes = [r1, r2, c0, c1, c2], waves = [c4, c5]>
!keys = !kvq_tile.lds<64x64xf16, order = [c0, c1, c2, c5, c3, c4, r0, r1, r2, r3, r4, r5], swizzled>
!alike = !kvq_tile.lds<64x64xf16, order = [r0, r1, r2, r5, r3, r4, c0, c1, c2, c3, c4, c5], swizzled>
!sorted = !kvq_tile.lds<64x64xf16, order = [r0, r1, r2, r3, r4, r5, c0, c1, c2, c3, c4, c5], swizzled>
func.func @channels_in_another_order(%a: !keys, %alike: !alike, %sorted: !sorted, %c: tensor<64x64xf32, #sums>) {
  %0 = kvq_tile.lds_matmul "wgmma_f16" %a * %alike + %c : !keys, !alike, tensor<64x64xf32, #sums>
  // expected-error @+1 {{expected operands that wgmma_f16 can multiply}}
  %1 = kvq_tile.lds_matmul "wgmma_f16" %a * %sorted + %c : !keys, !sorted, tensor<64x64xf32, #sums>
  return
}

// -----

#words = #kvq_tile.layout<registers = [c0], lanes = [c1, c2, r0, r1, r2]>
#rows = #kvq_tile.layout<registers = [], lanes = [_, _, r0, r1, r2]>
func.func @short_runs(%p: !llvm.ptr<1>, %base: i64, %offsets: tensor<8x1xi64, #rows>,
                      %mask: tensor<8x1xi1, #rows>, %buffer: !kvq_tile.lds<8x8xf16>) {
  // expected-error @+1 {{expected runs of 8 columns}}
  kvq_tile.copy_to_lds %p[%base] + %offsets if %mask to %buffer as tensor<8x8xi16, #words>
      : tensor<8x1xi64, #rows>, tensor<8x1xi1, #rows>, !kvq_tile.lds<8x8xf16>
  return
}

// -----

!values = !kvq_tile.lds<64x64xf16>
func.func @copy_without_a_layout(%rows: !llvm.ptr<1>, %base: i64, %offsets: tensor<64x1xi64>,
                                 %all: tensor<64x1xi1>, %buffer: !values) {
  // expected-error @+1 {{expected a tile with a layout}}
  kvq_tile.copy_to_lds %rows[%base] + %offsets if %all to %buffer as tensor<64x64xi16>
      : tensor<64x1xi64>, tensor<64x1xi1>, !values
  return
}

// -----

gpu.module @kernels {
  gpu.func @load_without_a_layout() {
    %buffer = kvq_tile.lds_alloc : !kvq_tile.lds<64x1xf32>
    // expected-error @+1 {{expected a tile with a layout}}
    %scales = kvq_tile.lds_load %buffer : !kvq_tile.lds<64x1xf32> to tensor<64x1xf32>
    gpu.return
  }
}
