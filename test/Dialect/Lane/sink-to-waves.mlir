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

  // The codes and their table entry are loaded a step early, by the same waves.
  // CHECK-LABEL: func @loads_ahead
  // CHECK:      scf.for
  // CHECK-NEXT:   gpu.barrier
  // CHECK-NEXT:   %[[NEXT:.*]]:2 = scf.if
  // CHECK-NEXT:     llvm.store
  // CHECK-NEXT:     llvm.getelementptr
  // CHECK-NEXT:     llvm.load
  // CHECK-NEXT:     llvm.getelementptr
  // CHECK-NEXT:     llvm.load
  // CHECK:        scf.yield %[[NEXT]]#1, %[[NEXT]]#0
  gpu.func @loads_ahead(%id: i32, %cache: !llvm.ptr<1>, %buffer: !llvm.ptr<3>) {
    %two = arith.constant 2 : i32
    scf.for %step = %two to %id step %two iter_args(%codes = %id, %block = %id) -> (i32, i32) : i32 {
      %entry = llvm.getelementptr %cache[%step] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, i32
      %nextBlock = llvm.load %entry : !llvm.ptr<1> -> i32
      gpu.barrier
      %wave = kvq_lane.uniform %id
      %decodes = arith.cmpi ult, %wave, %two : i32
      scf.if %decodes {
        llvm.store %codes, %buffer : i32, !llvm.ptr<3>
      }
      %page = llvm.getelementptr %cache[%block] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, i32
      %nextCodes = llvm.load %page : !llvm.ptr<1> -> i32
      scf.yield %nextCodes, %nextBlock : i32, i32
    }
    gpu.return
  }

  // Other waves may want the codes in the next step.
  // CHECK-LABEL: func @waves_take_turns
  // CHECK:      scf.if
  // CHECK-NEXT:   llvm.store
  // CHECK-NEXT: }
  // CHECK-NEXT: llvm.load
  gpu.func @waves_take_turns(%id: i32, %cache: !llvm.ptr<1>, %buffer: !llvm.ptr<3>) {
    %two = arith.constant 2 : i32
    scf.for %step = %two to %id step %two iter_args(%codes = %id) -> i32 : i32 {
      %turn = kvq_lane.uniform %step
      %decodes = arith.cmpi ult, %turn, %two : i32
      scf.if %decodes {
        llvm.store %codes, %buffer : i32, !llvm.ptr<3>
      }
      %next = llvm.load %cache : !llvm.ptr<1> -> i32
      scf.yield %next : i32
    }
    gpu.return
  }
}
