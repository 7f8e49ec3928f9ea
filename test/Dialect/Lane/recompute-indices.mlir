// RUN: kvq-opt %s --kvq-recompute-indices | FileCheck %s

gpu.module @kernels {
  // CHECK-LABEL: gpu.func @around_steps
  // CHECK: scf.for
  // CHECK: %[[EARLY:.+]] = kvq_lane.pin
  // CHECK: %[[FIRST:.+]] = arith.muli %[[EARLY]], %arg0
  // CHECK: llvm.store %[[FIRST]]
  // CHECK: scf.for
  // CHECK: llvm.store %[[FIRST]]
  // CHECK: }
  // CHECK: %[[LATE:.+]] = kvq_lane.pin
  // CHECK: %[[SECOND:.+]] = arith.muli %[[LATE]], %arg0
  // CHECK: llvm.store %[[SECOND]]
  gpu.func @around_steps(%n: i32, %p: !llvm.ptr, %a: vector<4xi32>, %b: vector<2xi32>, %c: vector<4xf32>) {
    %id = gpu.thread_id x
    %thread = arith.index_castui %id : index to i32
    %offset = arith.muli %thread, %n : i32
    scf.for %split = %n to %n step %n : i32 {
      llvm.store %offset, %p : i32, !llvm.ptr
      scf.for %step = %n to %n step %n : i32 {
        %0 = kvq_lane.mma "mma_16x8x16_f16" %a * %b + %c : vector<4xi32>, vector<2xi32>, vector<4xf32>
        llvm.store %offset, %p : i32, !llvm.ptr
      }
      llvm.store %offset, %p : i32, !llvm.ptr
    }
    gpu.return
  }

  // A branch that few steps take keeps no index in a register through the others.
  // CHECK-LABEL: gpu.func @rare_branch
  // CHECK: scf.if
  // CHECK: %[[THREAD:.+]] = kvq_lane.pin
  // CHECK: %[[OFFSET:.+]] = arith.muli %[[THREAD]], %arg0
  // CHECK: arith.subi %[[OFFSET]]
  gpu.func @rare_branch(%n: i32, %masks: i1, %a: vector<4xi32>, %b: vector<2xi32>, %c: vector<4xf32>) {
    %id = gpu.thread_id x
    %thread = arith.index_castui %id : index to i32
    %offset = arith.muli %thread, %n : i32
    scf.for %step = %n to %n step %n : i32 {
      %0 = kvq_lane.mma "mma_16x8x16_f16" %a * %b + %c : vector<4xi32>, vector<2xi32>, vector<4xf32>
      %1 = scf.if %masks -> i32 {
        %margin = arith.subi %offset, %step : i32
        scf.yield %margin : i32
      } else {
        scf.yield %step : i32
      }
    }
    gpu.return
  }

  // CHECK-LABEL: gpu.func @no_products
  // CHECK-NOT: kvq_lane.pin
  gpu.func @no_products(%n: i32, %p: !llvm.ptr) {
    %id = gpu.thread_id x
    %thread = arith.index_castui %id : index to i32
    scf.for %step = %n to %n step %n : i32 {
      llvm.store %thread, %p : i32, !llvm.ptr
    }
    gpu.return
  }
}
