// RUN: split-file --leading-lines %s %t
// RUN: kvq-opt %t/valid.mlir --kvq-share-steps | FileCheck %s --implicit-check-not=shared_steps
// RUN: kvq-opt %t/valid.mlir --kvq-share-steps --kvq-distribute-to-lanes --kvq-interleave-decode \
// RUN:   | FileCheck %s --check-prefix=LANE
// RUN: not kvq-opt %t/valid.mlir --kvq-distribute-to-lanes 2>&1 | FileCheck %s --check-prefix=EARLY
// RUN: kvq-opt %t/invalid.mlir --split-input-file --kvq-share-steps --verify-diagnostics

// EARLY: error: 'kvq_tile.shared_steps' op expected --kvq-share-steps to have run

//--- valid.mlir
#rows = #kvq_tile.layout<registers = [c0, c1, c2, r2, r3], lanes = [c3, c4, c5, r0, r1], waves = [r4, r5]>
!ring = !kvq_tile.lds<2x2xi64>
!values = !kvq_tile.lds<64x64xf16, order = [c0, c1, c2, c3, c4, c5, r0, r1, r2, r3, r4, r5], swizzled>

gpu.module @kernels attributes {kvq_tile.chip = "sm_90"} {
  // CHECK-LABEL: gpu.func @prefix
  // CHECK-SAME: %[[SCRATCH:[^:]+]]: !llvm.ptr<1>, %{{.+}}: i32, %[[BEGIN:[^:]+]]: i32, %[[END:[^:]+]]: i32, %{{.+}}: i64, %[[BYTES:[^:]+]]: i64, %
  // CHECK: arith.divui %[[BYTES]], %c8192_i64
  // CHECK: %[[MIDDLE:.+]] = arith.minui %{{.+}}, %[[END]]
  // CHECK: scf.while
  // CHECK-NEXT: kvq_tile.claim %[[SCRATCH]]
  // CHECK-NOT: enter_stage
  // CHECK: arith.sitofp
  // CHECK: kvq_tile.save_image
  // CHECK: kvq_tile.signal %[[SCRATCH]]
  // CHECK: kvq_tile.await_signals
  // CHECK: scf.for %{{.+}} = %[[BEGIN]] to %[[MIDDLE]]
  // CHECK-NOT: arith.sitofp
  // CHECK: kvq_tile.enter_stage
  // CHECK: kvq_tile.restore_image %[[SCRATCH]]
  // CHECK-NEXT: kvq_tile.leave_stage
  // CHECK: scf.for %{{.+}} = %[[MIDDLE]] to %[[END]]
  // CHECK: arith.sitofp
  // CHECK: kvq_tile.lds_store

  // An image is published once for a piece, before its signal, and after the wait for all.
  // LANE: llvm.atomicrmw add
  // LANE-COUNT-4: llvm.store {{.*}} !llvm.ptr<1>
  // LANE-NEXT: }
  // LANE-NEXT: kvq_lane.publish global
  // LANE: llvm.fence syncscope("device") acq_rel
  // LANE: llvm.atomicrmw add
  // LANE: llvm.load {{.*}} acquire
  // LANE: kvq_lane.publish global
  // LANE: kvq_lane.await_phase
  // LANE: kvq_lane.bulk_copy
  // LANE: kvq_lane.arrive
  gpu.func @prefix(%scratch: !llvm.ptr<1>, %tokens: i32, %begin: i32, %end: i32, %images: i64,
                   %bytes: i64, %counters: i64) kernel
      attributes {known_block_size = array<i32: 256, 1, 1>} {
    %step = arith.constant 64 : i32
    %barriers = kvq_tile.lds_alloc slot 0 : !ring
    %ring = kvq_tile.ring %barriers : !ring
    %buffers = kvq_tile.lds_alloc slot 1 stages 2 : !values
    kvq_tile.specialize registers(40) producers {
      kvq_tile.shared_steps below %tokens in %scratch[%images] bytes %bytes counters %counters
      scf.for %token = %begin to %end step %step : i32 {
        %level = arith.sitofp %token : i32 to f16
        %decoded = tensor.splat %level : tensor<64x64xf16, #rows>
        %index = kvq_tile.enter_stage %ring : !ring
        %buffer = kvq_tile.stage %buffers[%index] : !values
        kvq_tile.lds_store %decoded, %buffer : tensor<64x64xf16, #rows>, !values
        kvq_tile.leave_stage %ring : !ring
      }
    } consumers {^bb0:}
    gpu.return
  }
}

//--- invalid.mlir
gpu.module @kernels {
  gpu.func @no_producers(%scratch: !llvm.ptr<1>, %tokens: i32, %at: i64) {
    // expected-error @+1 {{expected the producers' loop over steps to follow}}
    kvq_tile.shared_steps below %tokens in %scratch[%at] bytes %at counters %at
    gpu.return
  }
}

// -----

func.func @no_ring(%scratch: !llvm.ptr<1>, %at: i64, %buffer: !kvq_tile.lds<2x2xi64>) {
  // expected-error @+1 {{expected a ring from kvq_tile.ring}}
  kvq_tile.restore_image %scratch[%at] to %buffer of %buffer : !kvq_tile.lds<2x2xi64>, !kvq_tile.lds<2x2xi64>
  return
}
