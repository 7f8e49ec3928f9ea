// RUN: kvq-opt %s --kvq-distribute-to-lanes -o %t
// RUN: FileCheck %s --implicit-check-not=kvq_lane.exchange --implicit-check-not=kvq_lane.mma \
// RUN:   --implicit-check-not='tensor<' < %t
// RUN: kvq-opt %t --kvq-distribute-to-lanes | diff %t -

#pairs = #kvq_tile.layout<registers = [c0], lanes = [r0, r1, r2, r3, c1, r4]>
#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, r4]>
#lhs = #kvq_tile.layout<registers = [c0, c1, c4], lanes = [r0, r1, r2, r3, c2, c3]>
#rhs = #kvq_tile.layout<registers = [r0, r1, r4], lanes = [c0, c1, c2, c3, r2, r3]>
#result = #kvq_tile.layout<registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]>
#columns = #kvq_tile.layout<registers = [], lanes = [c0, c1, c2, c3, _, _]>
!pairs = tensor<32x4xf32, #pairs>
!lhs = tensor<16x32xf16, #lhs>
!rhs = tensor<32x16xf16, #rhs>
!result = tensor<16x16xf32, #result>
!shift = tensor<1x16xf32, #columns>

gpu.module @kernels attributes {kvq_tile.chip = "gfx942"} {
  // Stride 1 lies in a lane's registers, and stride 2 in bit 4 of the lane id.
  // CHECK-LABEL: func @butterfly(
  // CHECK: arith.addf %[[LOW:.+]], %[[HIGH:.+]] : vector<1xf32>
  // CHECK-NEXT: arith.subf %[[LOW]], %[[HIGH]]
  // CHECK: arith.mulf {{.*}} : vector<2xf32>
  // CHECK-COUNT-2: kvq_lane.exchange %{{.+}} xor 16
  // CHECK: math.fma
  // CHECK: arith.mulf {{.*}} : vector<2xf32>
  gpu.func @butterfly(%x: f32) attributes {known_block_size = array<i32: 64, 1, 1>} {
    %rows = tensor.splat %x : !pairs
    %rotated = kvq_tile.butterfly %rows by 0.5 : !pairs
    gpu.return
  }

  // CHECK-LABEL: func @reduce(
  // CHECK: math.absf %{{.+}} : vector<2xf32>
  // CHECK: arith.maxnumf {{.*}} : f32
  // CHECK: kvq_lane.exchange %{{.+}} xor 16
  // CHECK: arith.maxnumf
  gpu.func @reduce(%x: f32) attributes {known_block_size = array<i32: 64, 1, 1>} {
    %rows = tensor.splat %x : !pairs
    %sizes = math.absf %rows : !pairs
    %top = kvq_tile.reduce max %sizes : !pairs to tensor<32x1xf32, #rows>
    gpu.return
  }

  // CHECK-LABEL: func @twice_as_deep(
  // CHECK: %[[HALF:.+]] = kvq_lane.mma "mfma_16x16x16_f16"
  // CHECK: kvq_lane.mma "mfma_16x16x16_f16" {{.*}} + %[[HALF]] :
  gpu.func @twice_as_deep(%x: f16) attributes {known_block_size = array<i32: 64, 1, 1>} {
    %lhs = tensor.splat %x : !lhs
    %rhs = tensor.splat %x : !rhs
    %zero = arith.constant dense<0.0> : !result
    %product = kvq_tile.matmul "mfma_16x16x16_f16" %lhs * %rhs + %zero : !lhs, !rhs, !result
    gpu.return
  }

  // Lanes trade maxima, and sums are rescaled, only when the shift must move.
  // CHECK-LABEL: func @softmax(
  // CHECK: %[[MOVES:.+]] = kvq_lane.any
  // CHECK: scf.if %[[MOVES]]
  // CHECK: kvq_lane.exchange %{{.+}} xor 16
  // CHECK: kvq_lane.exchange %{{.+}} xor 32
  // CHECK: arith.mulf {{.*}} : vector<4xf32>
  // CHECK: } else {
  // CHECK-NEXT: scf.yield
  // CHECK: math.exp2 {{.*}} : vector<4xf32>
  gpu.func @softmax(%x: f32) attributes {known_block_size = array<i32: 64, 1, 1>} {
    %logits = tensor.splat %x : !result
    %shift = tensor.splat %x : !shift
    %step:3 = kvq_tile.softmax_step %logits shift %shift rescale(%logits) : !result, !shift, (!result)
    gpu.return
  }
}
