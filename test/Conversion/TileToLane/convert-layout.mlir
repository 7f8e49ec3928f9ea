// RUN: kvq-opt %s --kvq-allocate-lds --kvq-insert-barriers --kvq-distribute-to-lanes | FileCheck %s

#from = #kvq_tile.layout<registers = [c0, c1], lanes = [r0, r1, r2, r3, c2, c3]>
#same_lanes = #kvq_tile.layout<registers = [c1, c0], lanes = [r0, r1, r2, r3, c2, c3]>
#other_lanes = #kvq_tile.layout<registers = [c0, c1], lanes = [c2, c3, r0, r1, r2, r3]>
#large_from = #kvq_tile.layout<registers = [c0, c1, r4, r5], lanes = [r0, r1, r2, r3, c2, c3]>
#large_to = #kvq_tile.layout<registers = [c0, c1, r4, r5], lanes = [c2, c3, r0, r1, r2, r3]>
#copied = #kvq_tile.layout<registers = [r0, r3], lanes = [c0, c1, c2, _, r1, r2]>
#halved = #kvq_tile.layout<registers = [r0], lanes = [c0, c1, c2, r3, r1, r2]>

gpu.module @kernels attributes {kvq_tile.chip = "gfx942"} {
  // CHECK-NOT: llvm.mlir.global
  // CHECK-LABEL: func @in_registers(
  // CHECK-NOT: llvm.
  // CHECK: vector.shuffle %{{.+}} [0, 2, 1, 3] : vector<4xi32>
  // CHECK-NOT: llvm.
  // CHECK: kvq_lane.permute_bytes
  // CHECK-NOT: llvm.
  // CHECK: gpu.return
  gpu.func @in_registers() attributes {known_block_size = array<i32: 64, 1, 1>} {
    %x = kvq_tile.iota 1 : tensor<16x16xi32, #from>
    %words = kvq_tile.convert_layout %x from tensor<16x16xi32, #from> to tensor<16x16xi32, #same_lanes>
    %y = arith.trunci %x : tensor<16x16xi32, #from> to tensor<16x16xi8, #from>
    %bytes = kvq_tile.convert_layout %y from tensor<16x16xi8, #from> to tensor<16x16xi8, #same_lanes>
    gpu.return
  }

  // Each copy keeps half of the words, and later fetches both halves.
  // CHECK-NOT: llvm.mlir.global
  // CHECK-LABEL: func @between_copies(
  // CHECK: arith.select {{.*}} : vector<2xi32>
  // CHECK-COUNT-4: kvq_lane.fetch
  // CHECK-NOT: llvm.
  // CHECK: gpu.return
  gpu.func @between_copies() attributes {known_block_size = array<i32: 64, 1, 1>} {
    %x = kvq_tile.iota 0 : tensor<16x8xi32, #copied>
    %y = kvq_tile.convert_layout %x from tensor<16x8xi32, #copied> to tensor<16x8xi32, #halved>
    %z = kvq_tile.convert_layout %y from tensor<16x8xi32, #halved> to tensor<16x8xi32, #copied>
    gpu.return
  }

  // Each of the two waves has its own 1,024 bytes, so no barrier is needed.
  // CHECK: llvm.mlir.global internal @through_lds_lds0() {{.*}} !llvm.array<2048 x i8>
  // CHECK-LABEL: func @through_lds(
  // CHECK: kvq_lane.sync
  // CHECK: llvm.store {{.*}} : vector<4xi32>, !llvm.ptr<3>
  // CHECK-NEXT: kvq_lane.sync
  // CHECK: llvm.load {{.*}} : !llvm.ptr<3> -> vector<4xi32>
  // CHECK-NOT: {{llvm.load|llvm.store|gpu.barrier}}
  // CHECK: gpu.return
  gpu.func @through_lds() attributes {known_block_size = array<i32: 128, 1, 1>} {
    %x = kvq_tile.iota 1 : tensor<16x16xi32, #from>
    %y = kvq_tile.convert_layout %x from tensor<16x16xi32, #from> to tensor<16x16xi32, #other_lanes>
    gpu.return
  }

  // 4,096 bytes pass through half that room.
  // CHECK: llvm.mlir.global internal @in_rounds_lds0() {{.*}} !llvm.array<2048 x i8>
  // CHECK-LABEL: func @in_rounds(
  // CHECK-COUNT-2: llvm.store
  // CHECK-NEXT: kvq_lane.sync
  // CHECK-COUNT-2: llvm.load
  // CHECK-NEXT: kvq_lane.sync
  // CHECK-COUNT-2: llvm.store
  // CHECK-NEXT: kvq_lane.sync
  // CHECK-COUNT-2: llvm.load
  gpu.func @in_rounds() attributes {known_block_size = array<i32: 64, 1, 1>} {
    %x = kvq_tile.iota 1 : tensor<64x16xi32, #large_from>
    %y = kvq_tile.convert_layout %x from tensor<64x16xi32, #large_from> to tensor<64x16xi32, #large_to>
    gpu.return
  }
}
