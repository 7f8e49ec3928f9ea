// RUN: kvq-opt %s --kvq-allocate-lds --kvq-insert-barriers -o %t
// RUN: FileCheck %s < %t
// RUN: kvq-opt %t --kvq-allocate-lds --kvq-insert-barriers | diff %t -
// RUN: kvq-opt %t --kvq-distribute-to-lanes | FileCheck %s --check-prefix=LANES

// Each of two waves holds half of the rows, or all of them.
#half = #kvq_tile.layout<registers = [c0, c1, c2, c3, c4, c5], lanes = [r0, r1, r2, r3, r4, r5], waves = [r6]>
#all = #kvq_tile.layout<registers = [c0, c1, c2, c3, c4, c5, r6], lanes = [r0, r1, r2, r3, r4, r5]>
#own_rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, r4], waves = [r5]>
#all_rows = #kvq_tile.layout<registers = [r5], lanes = [r0, r1, r2, r3, r4]>
!half = tensor<128x64xi32, #half>
!all = tensor<128x64xi32, #all>
!shared = !kvq_tile.lds<128x64xi32>
!own = !kvq_tile.lds<128x64xi32, per_wave>

gpu.module @kernels attributes {kvq_tile.chip = "gfx942"} {
  // With two buffers, each one's barrier also keeps the next round from overwriting the other.
  // CHECK-LABEL: func @two_slots(
  // CHECK: lds_alloc slot 0
  // CHECK-NEXT: lds_store
  // CHECK-NEXT: gpu.barrier
  // CHECK-NEXT: lds_load
  // CHECK-NEXT: lds_alloc slot 1
  // CHECK-NEXT: lds_store
  // CHECK-NEXT: gpu.barrier
  // CHECK-NEXT: lds_load
  // LANES: llvm.mlir.global internal @two_slots_lds0() {{.*}} !llvm.array<32768 x i8>
  // LANES: llvm.mlir.global internal @two_slots_lds1() {{.*}} !llvm.array<32768 x i8>
  gpu.func @two_slots(%end: i32) attributes {known_block_size = array<i32: 128, 1, 1>} {
    %x = kvq_tile.iota 0 : !half
    scf.for %i = %end to %end step %end : i32 {
      %a = kvq_tile.lds_alloc : !shared
      kvq_tile.lds_store %x, %a : !half, !shared
      %y = kvq_tile.lds_load %a : !shared to !all
      %b = kvq_tile.lds_alloc : !shared
      kvq_tile.lds_store %x, %b : !half, !shared
      %z = kvq_tile.lds_load %b : !shared to !all
    }
    gpu.return
  }

  // Three do not fit the chip. The second is free when the third is made, and the first is not.
  // CHECK-LABEL: func @shared_slot(
  // CHECK: lds_alloc slot 0
  // CHECK: lds_alloc slot 1
  // CHECK: lds_load
  // CHECK-NEXT: lds_alloc slot 1
  // CHECK-NEXT: gpu.barrier
  // CHECK-NEXT: lds_store
  // CHECK-NEXT: lds_load
  gpu.func @shared_slot() attributes {known_block_size = array<i32: 128, 1, 1>} {
    %x = kvq_tile.iota 0 : !half
    %a = kvq_tile.lds_alloc : !shared
    kvq_tile.lds_store %x, %a : !half, !shared
    %b = kvq_tile.lds_alloc : !shared
    kvq_tile.lds_store %x, %b : !half, !shared
    %y = kvq_tile.lds_load %b : !shared to !all
    %c = kvq_tile.lds_alloc : !shared
    kvq_tile.lds_store %x, %c : !half, !shared
    %z = kvq_tile.lds_load %a : !shared to !all
    gpu.return
  }

  // CHECK-LABEL: func @own_buffers(
  // CHECK-NOT: gpu.barrier
  // LANES: llvm.mlir.global internal @own_buffers_lds0() {{.*}} !llvm.array<65536 x i8>
  gpu.func @own_buffers() attributes {known_block_size = array<i32: 128, 1, 1>} {
    %x = kvq_tile.iota 0 : !all
    %a = kvq_tile.lds_alloc : !own
    kvq_tile.lds_store %x, %a : !all, !own
    %y = kvq_tile.lds_load %a : !own to !all
    gpu.return
  }
}

gpu.module @voting attributes {kvq_tile.chip = "sm_90"} {
  // A vote is a barrier, and all waves agree on its result.
  // CHECK-LABEL: func @vote(
  // CHECK: lds_store
  // CHECK-NEXT: kvq_tile.vote
  // CHECK-NEXT: lds_load
  // CHECK: scf.if
  // CHECK-NEXT: lds_store
  // CHECK-NEXT: gpu.barrier
  // LANES: kvq_lane.vote
  gpu.func @vote() attributes {known_block_size = array<i32: 64, 1, 1>} {
    %x = kvq_tile.iota 0 : tensor<64x1xi32, #own_rows>
    %flags = arith.trunci %x : tensor<64x1xi32, #own_rows> to tensor<64x1xi1, #own_rows>
    %own = kvq_tile.any per_wave %flags : tensor<64x1xi1, #own_rows>
    %a = kvq_tile.lds_alloc : !kvq_tile.lds<64x1xi32>
    kvq_tile.lds_store %x, %a : tensor<64x1xi32, #own_rows>, !kvq_tile.lds<64x1xi32>
    %some = kvq_tile.vote %own
    %y = kvq_tile.lds_load %a : !kvq_tile.lds<64x1xi32> to tensor<64x1xi32, #all_rows>
    scf.if %some {
      kvq_tile.lds_store %x, %a : tensor<64x1xi32, #own_rows>, !kvq_tile.lds<64x1xi32>
      %z = kvq_tile.lds_load %a : !kvq_tile.lds<64x1xi32> to tensor<64x1xi32, #all_rows>
    }
    gpu.return
  }
}
