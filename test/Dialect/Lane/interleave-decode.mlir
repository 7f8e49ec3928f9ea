// RUN: kvq-opt %s --kvq-interleave-decode | FileCheck %s

!words = vector<2xi32>
!sums = vector<4xf32>

gpu.module @kernels {
  // CHECK-LABEL: func @left_operands(
  // CHECK-NEXT: kvq_lane.from_fp4 %{{.+}}[0]
  // CHECK-NEXT: vector.broadcast
  // CHECK-NEXT: kvq_lane.mma
  // CHECK-NEXT: kvq_lane.from_fp4 %{{.+}}[1]
  // CHECK-NEXT: vector.broadcast
  // CHECK-NEXT: kvq_lane.mma
  gpu.func @left_operands(%codes: i32, %scale: f32, %b: !words, %zero: !sums) -> !sums {
    %pair0 = kvq_lane.from_fp4 %codes[0], %scale
    %pair1 = kvq_lane.from_fp4 %codes[1], %scale
    %a0 = vector.broadcast %pair0 : i32 to !words
    %a1 = vector.broadcast %pair1 : i32 to !words
    %0 = kvq_lane.mma "mfma_16x16x16_f16" %a0 * %b + %zero : !words, !words, !sums
    %1 = kvq_lane.mma "mfma_16x16x16_f16" %a1 * %b + %0 : !words, !words, !sums
    gpu.return %1 : !sums
  }

  // CHECK-LABEL: func @loads_and_right_operands_stay(
  // CHECK-NEXT: llvm.load
  // CHECK-NEXT: arith.addi
  // CHECK-NEXT: kvq_lane.mma
  // CHECK-NEXT: kvq_lane.mma
  gpu.func @loads_and_right_operands_stay(%p: !llvm.ptr<1>, %x: !words, %zero: !sums) -> !sums {
    %a = llvm.load %p : !llvm.ptr<1> -> !words
    %b = arith.addi %x, %x : !words
    %0 = kvq_lane.mma "mfma_16x16x16_f16" %x * %x + %zero : !words, !words, !sums
    %1 = kvq_lane.mma "mfma_16x16x16_f16" %a * %b + %0 : !words, !words, !sums
    gpu.return %1 : !sums
  }

  // CHECK-LABEL: func @stops_at_an_earlier_use(
  // CHECK-NEXT: kvq_lane.sync
  // CHECK-NEXT: arith.addi
  // CHECK-NEXT: scf.if
  gpu.func @stops_at_an_earlier_use(%p: !llvm.ptr<1>, %x: !words, %zero: !sums, %flag: i1) -> !sums {
    %a = arith.addi %x, %x : !words
    kvq_lane.sync
    scf.if %flag {
      llvm.store %a, %p : !words, !llvm.ptr<1>
    }
    %0 = kvq_lane.mma "mfma_16x16x16_f16" %a * %x + %zero : !words, !words, !sums
    gpu.return %0 : !sums
  }
}
