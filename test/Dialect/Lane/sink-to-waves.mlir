// RUN: kvq-opt %s --kvq-sink-to-waves | FileCheck %s

gpu.module @kernels {
  // CHECK-LABEL: func @one_branch
  // CHECK:      scf.for
  // CHECK-NEXT:   scf.if
  // CHECK-NEXT:     llvm.load
  // CHECK-NEXT:     llvm.store
  // CHECK-NEXT:     kvq_lane.exchange
  // CHECK-NEXT:     llvm.store
  gpu.func @one_branch(%id: i32, %table: !llvm.ptr<3>, %buffer: !llvm.ptr<3>) {
    %wave = kvq_lane.uniform %id
    %two = arith.constant 2 : i32
    %decodes = arith.cmpi ult, %wave, %two : i32
    scf.for %step = %two to %id step %two : i32 {
      %level = llvm.load %table : !llvm.ptr<3> -> i32
      scf.if %decodes {
        llvm.store %level, %buffer : i32, !llvm.ptr<3>
      }
      %other = kvq_lane.exchange %level xor 1
      scf.if %decodes {
        llvm.store %other, %buffer : i32, !llvm.ptr<3>
      }
    }
    gpu.return
  }

  // An exchange needs all lanes, and a load stays before a barrier.
  // CHECK-LABEL: func @stays
  // CHECK:      scf.for
  // CHECK-NEXT:   llvm.load
  // CHECK-NEXT:   gpu.barrier
  // CHECK-NEXT:   scf.if
  // CHECK:        }
  // CHECK-NEXT:   kvq_lane.exchange
  // CHECK-NEXT:   scf.if
  gpu.func @stays(%id: i32, %table: !llvm.ptr<3>, %buffer: !llvm.ptr<3>) {
    %wave = kvq_lane.uniform %id
    %two = arith.constant 2 : i32
    %decodes = arith.cmpi ult, %wave, %two : i32
    %isLow = arith.cmpi ult, %id, %two : i32
    scf.for %step = %two to %id step %two : i32 {
      %level = llvm.load %table : !llvm.ptr<3> -> i32
      gpu.barrier
      scf.if %decodes {
        llvm.store %level, %buffer : i32, !llvm.ptr<3>
      }
      %other = kvq_lane.exchange %step xor 1
      scf.if %isLow {
        llvm.store %other, %buffer : i32, !llvm.ptr<3>
      }
    }
    gpu.return
  }
}
