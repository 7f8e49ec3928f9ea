// RUN: kvq-opt %s --convert-kvq-to-amdgpu --split-input-file --verify-diagnostics

gpu.module @kernels attributes {kvq_tile.chip = "gfx942"} {
  gpu.func @wide_mfma(%a: vector<4xi32>, %c: vector<4xf32>) {
    // expected-error @+1 {{needs an instruction that gfx942 lacks}}
    %0 = kvq_lane.mma "mfma_16x16x32_f16" %a * %a + %c : vector<4xi32>, vector<4xi32>, vector<4xf32>
    gpu.return
  }
}

// -----

gpu.module @kernels attributes {kvq_tile.chip = "gfx942"} {
  gpu.func @scaled_mfma(%a: vector<4xi32>, %b: vector<8xi32>, %c: vector<4xf32>, %scale: i32) {
    // expected-error @+1 {{needs an instruction that gfx942 lacks}}
    %0 = kvq_lane.mma "mfma_scale_16x16x128_fp4_fp8" %a * %b + %c scales %scale, %scale
        : vector<4xi32>, vector<8xi32>, vector<4xf32>
    gpu.return
  }
}

// -----

gpu.module @kernels attributes {kvq_tile.chip = "gfx942"} {
  gpu.func @from_fp4(%word: i32, %scale: f32) {
    // expected-error @+1 {{needs an instruction that gfx942 lacks}}
    %0 = kvq_lane.from_fp4 %word[0], %scale
    gpu.return
  }
}

// -----

// The chip has FP8 conversions, but to FNUZ and not to OCP's E4M3.
gpu.module @kernels attributes {kvq_tile.chip = "gfx942"} {
  gpu.func @to_fp8(%four: vector<4xf32>) {
    // expected-error @+1 {{needs an instruction that gfx942 lacks}}
    %0 = kvq_lane.to_fp8 %four : vector<4xf32>
    gpu.return
  }
}

// -----

gpu.module @kernels attributes {kvq_tile.chip = "gfx942"} {
  gpu.func @from_fp8(%word: i32) {
    // expected-error @+1 {{needs an instruction that gfx942 lacks}}
    %0 = kvq_lane.from_fp8 %word[0]
    gpu.return
  }
}

// -----

gpu.module @kernels attributes {kvq_tile.chip = "gfx942"} {
  gpu.func @transpose(%word: i32) {
    // expected-error @+1 {{needs an instruction that gfx942 lacks}}
    %0 = kvq_lane.transpose %word
    gpu.return
  }
}

// -----

gpu.module @kernels attributes {kvq_tile.chip = "gfx942"} {
  gpu.func @vote(%condition: i1) {
    // expected-error @+1 {{needs an instruction that gfx942 lacks}}
    %0 = kvq_lane.vote %condition
    gpu.return
  }
}
