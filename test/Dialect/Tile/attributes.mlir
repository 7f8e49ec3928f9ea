// RUN: kvq-opt %s --split-input-file --verify-diagnostics

!cache = !kvq.cache<#kvq.format<preset = "f16", layout = aos>, block_size = 16, kv_heads = 1, head_dim = 16>
!rows = tensor<?x1x16xf16>
func.func @gone(%x: !rows, %cache: !cache, %slots: tensor<?xi64>) {
  // expected-error @+1 {{expected the program to hold the kernel 'gone', but it does not}}
  %new = kvq.store %x, %x into %cache[%slots] {kvq_tile.kernels = ["gone"]}
      : (!rows, !rows, !cache, tensor<?xi64>) -> !cache
  return
}
func.func @none(%x: !rows, %cache: !cache, %slots: tensor<?xi64>) {
  // expected-error @+1 {{as kvq's passes write it, but got kvq_tile.kernels = []}}
  %new = kvq.store %x, %x into %cache[%slots] {kvq_tile.kernels = []}
      : (!rows, !rows, !cache, tensor<?xi64>) -> !cache
  return
}
func.func @other_op(%x: !rows) {
  // expected-error @+1 {{expected kvq_tile.kernels only on a kvq op}}
  %sum = arith.addf %x, %x {kvq_tile.kernels = ["gone"]} : !rows
  return
}

// -----

// expected-error @+1 {{expected an internal attribute as kvq's passes write it, but got kvq_tile.reason}}
func.func private @f() attributes {kvq_tile.reason = [1]}

// -----

// expected-error @+1 {{expected 1 to 4 query terms, but got 9}}
#lowering = #kvq_tile.lowering<chip = "gfx950", key = scaled_mfma, value = pair_lut, instruction = "mfma_16x16x32_f16", query_terms = 9>

// -----

#one = #kvq_tile.layout<registers = [], lanes = [_]>
// expected-error @+1 {{expected a tile of i1, i8, i16, i24, i32, i64, bf16, f16 or f32, but got 'i0'}}
func.func private @f(tensor<1x1xi0, #one>)
