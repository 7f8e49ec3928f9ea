// RUN: kvq-opt %s --kvq-distribute-to-lanes --split-input-file --verify-diagnostics | FileCheck %s

// 128 tokens of 64 channels, which are two groups.
!codes = !kvq_tile.lds<128x32xi8, order = [c0, c1, c2, c3, r0, r1, r4, r5, r3, r6, r2, c4], per_wave>
!weights = tensor<128x16xi8, #kvq_tile.layout<registers = [r0, r1, r4, r5, r6], lanes = [c0, c1, c2, c3, r2, r3]>>
!units = tensor<1x16xf32, #kvq_tile.layout<registers = [], lanes = [c0, c1, c2, c3, _, _]>>
!sums = tensor<64x16xf32, #kvq_tile.layout<registers = [r0, r1, r4, r5], lanes = [c0, c1, c2, c3, r2, r3]>>

gpu.module @kernels attributes {kvq_tile.chip = "gfx950"} {
  // CHECK-LABEL: gpu.func @sums
  // CHECK-COUNT-8: kvq_lane.load_transposed {{.*}}nibbles
  // CHECK-COUNT-4: kvq_lane.mma
  // CHECK-NOT: kvq_lane.mma
  gpu.func @sums() attributes {known_block_size = array<i32: 64, 1, 1>} {
    %codes = kvq_tile.lds_alloc slot 0 : !codes
    %weights = arith.constant dense<56> : !weights
    %units = arith.constant dense<1.0> : !units
    %zeros = arith.constant dense<0.0> : !sums
    %0 = kvq_tile.scaled_sums "mfma_scale_16x16x128_fp4_fp8" %codes * (%weights, %weights) units %units + %zeros : !codes, (!weights, !weights), !units, !sums
    gpu.return
  }
}

// -----

func.func @a_group_without_weights(%codes: tensor<128x32xi8>, %weights: tensor<128x16xi8>, %units: tensor<1x16xf32>, %sums: tensor<64x16xf32>) {
  // expected-error @+1 {{expected operands that mfma_scale_16x16x128_fp4_fp8 can multiply}}
  %0 = kvq_tile.scaled_sums "mfma_scale_16x16x128_fp4_fp8" %codes * (%weights) units %units + %sums : tensor<128x32xi8>, (tensor<128x16xi8>), tensor<1x16xf32>, tensor<64x16xf32>
  return
}

// -----

func.func @no_scales(%codes: tensor<128x16xi8>, %weights: tensor<128x16xi8>, %units: tensor<1x16xf32>, %sums: tensor<32x16xf32>) {
  // expected-error @+1 {{expected a scaled matrix instruction of 16 rows, but got 'mfma_16x16x16_f16'}}
  %0 = kvq_tile.scaled_sums "mfma_16x16x16_f16" %codes * (%weights) units %units + %sums : tensor<128x16xi8>, (tensor<128x16xi8>), tensor<1x16xf32>, tensor<32x16xf32>
  return
}
