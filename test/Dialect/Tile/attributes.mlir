// RUN: kvq-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{expected a gpu.module to hold the kernel 'gone', but none does}}
func.func private @f() attributes {kvq_tile.kernels = ["gone"]}

// -----

// expected-error @+1 {{expected an internal attribute as kvq's passes write it, but got kvq_tile.reason}}
func.func private @f() attributes {kvq_tile.reason = [1]}

// -----

// expected-error @+1 {{expected 1 to 4 query terms, but got 9}}
#lowering = #kvq_tile.lowering<chip = "gfx950", key = scaled_mfma, value = pair_lut, instruction = "mfma_16x16x32_f16", query_terms = 9>

// -----

#one = #kvq_tile.layout<registers = [], lanes = [_]>
// expected-error @+1 {{expected a tile of integers or floats, but got 'index'}}
func.func private @f(tensor<1x1xindex, #one>)
