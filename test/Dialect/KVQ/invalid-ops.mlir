// RUN: kvq-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<4x2x?xf32>) {
  // expected-error @below {{expected an input with static, positive heads and head size, but got 4x2x?}}
  %0 = kvq.rotate %x by(#kvq.hadamard) : tensor<4x2x?xf32> -> tensor<4x2x?xf32>
  return
}

// -----

func.func @f(%x: tensor<4x2x64xf32>) {
  // expected-error @below {{expected a result of shape 4x2x64, but got ?x2x64}}
  %0 = kvq.rotate %x by(#kvq.hadamard) : tensor<4x2x64xf32> -> tensor<?x2x64xf32>
  return
}

// -----

func.func @f(%x: tensor<4x2x72xf32>) {
  // expected-error @below {{power of two or a multiple of 16, for Hadamard blocks, but got 72}}
  %0 = kvq.rotate %x by(#kvq.hadamard) : tensor<4x2x72xf32> -> tensor<4x2x72xf32>
  return
}

// -----

func.func @f(%x: tensor<4x2x64xf64>) {
  // expected-error @below {{but got 'tensor<4x2x64xf64>'}}
  %0 = kvq.rotate %x by(#kvq.hadamard) : tensor<4x2x64xf64> -> tensor<4x2x64xf32>
  return
}

// -----

func.func @f(%x: tensor<4x2x32xf32>) {
  // expected-error @below {{expected an input of shape 4x2x64, but got 4x2x32}}
  %0 = kvq.quantize %x : tensor<4x2x32xf32> -> !kvq.quantized<4x2x64, #kvq.mxfp4>
  return
}

// -----

func.func @f(%x: !kvq.quantized<4x2x64, #kvq.mxfp4>) {
  // expected-error @below {{expected a result of shape 4x2x64, but got 4x1x64}}
  %0 = kvq.dequantize %x : !kvq.quantized<4x2x64, #kvq.mxfp4> -> tensor<4x1x64xf32>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%k: !kvq.quantized<4x2x64, #kvq.uniform<bits = 4>>, %v: !kvq.quantized<4x2x64, #kvq.mxfp4>, %c: !cache, %s: tensor<4xi64>) {
  // expected-error @below {{expected the cache's key encoding #kvq.mxfp4, but got #kvq.uniform<bits = 4>}}
  %0 = kvq.cache_write %k, %v into %c[%s] : (!kvq.quantized<4x2x64, #kvq.uniform<bits = 4>>, !kvq.quantized<4x2x64, #kvq.mxfp4>, !cache, tensor<4xi64>) -> !cache
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%k: !kvq.quantized<4x2x64, #kvq.mxfp4>, %v: !kvq.quantized<4x1x64, #kvq.mxfp4>, %c: !cache, %s: tensor<4xi64>) {
  // expected-error @below {{expected value of shape 4x2x64, but got 4x1x64}}
  %0 = kvq.cache_write %k, %v into %c[%s] : (!kvq.quantized<4x2x64, #kvq.mxfp4>, !kvq.quantized<4x1x64, #kvq.mxfp4>, !cache, tensor<4xi64>) -> !cache
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%k: tensor<4x2x64xf16>, %v: tensor<4x2x64xf16>, %c: !cache, %s: tensor<5xi64>) {
  // expected-error @below {{expected key of shape 5x2x64, but got 4x2x64}}
  %0 = kvq.store %k, %v into %c[%s] : (tensor<4x2x64xf16>, tensor<4x2x64xf16>, !cache, tensor<5xi64>) -> !cache
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%k: tensor<4x2x64xf16>, %v: tensor<4x2x64xf16>, %c: !cache, %s: tensor<4xi32>) {
  // expected-error @below {{but got 'tensor<4xi32>'}}
  %0 = kvq.store %k, %v into %c[%s] : (tensor<4x2x64xf16>, tensor<4x2x64xf16>, !cache, tensor<4xi32>) -> !cache
  return
}

// -----

!cache = !kvq.cache<#kvq.format<key = #kvq.mxfp4, value = #kvq.mxfp4, layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%k: tensor<4x2x64xf16>, %v: tensor<4x2x64xf16>, %c: !cache, %s: tensor<4xi64>) {
  // expected-error @below {{expected a format with a key_rotation for 'rotate_key'}}
  %0 = kvq.store %k, %v into %c[%s] rotate_key : (tensor<4x2x64xf16>, tensor<4x2x64xf16>, !cache, tensor<4xi64>) -> !cache
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%k: tensor<4x2x64xf16>, %v: tensor<4x2x64xf16>, %c: !cache, %s: tensor<4xi64>) {
  // expected-error @below {{all of {cache, result} have same type}}
  %0 = kvq.store %k, %v into %c[%s] : (tensor<4x2x64xf16>, tensor<4x2x64xf16>, !cache, tensor<4xi64>) -> !kvq.cache<#kvq.format<key = #kvq.mxfp4, value = #kvq.mxfp4, layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%c: !cache, %s: tensor<4xi64>) {
  // expected-error @below {{expected the cache's value encoding #kvq.mxfp4, but got #kvq.uniform<bits = 4>}}
  %0:2 = kvq.cache_read %c[%s] : (!cache, tensor<4xi64>) -> (!kvq.quantized<4x2x64, #kvq.mxfp4>, !kvq.quantized<4x2x64, #kvq.uniform<bits = 4>>)
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x?x64xf16>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected a query with static, positive heads and head size, but got 3x?x64}}
  %0 = kvq.paged_attention %q, %c[%t, %l] : (tensor<3x?x64xf16>, !cache, tensor<3x?xi32>, tensor<3xi32>) -> tensor<3x4x64xf16>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x5x64xf16>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected query heads that are a multiple of the 2 KV heads, but got 5}}
  %0 = kvq.paged_attention %q, %c[%t, %l] : (tensor<3x5x64xf16>, !cache, tensor<3x?xi32>, tensor<3xi32>) -> tensor<3x4x64xf16>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x128xf16>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected a query of shape 3x4x64, but got 3x4x128}}
  %0 = kvq.paged_attention %q, %c[%t, %l] : (tensor<3x4x128xf16>, !cache, tensor<3x?xi32>, tensor<3xi32>) -> tensor<3x4x64xf16>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf16>, %c: !cache, %t: tensor<2x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected a block table of shape 3x?, but got 2x?}}
  %0 = kvq.paged_attention %q, %c[%t, %l] : (tensor<3x4x64xf16>, !cache, tensor<2x?xi32>, tensor<3xi32>) -> tensor<3x4x64xf16>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf16>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<?xi32>) {
  // expected-error @below {{expected sequence lengths of shape 3, but got ?}}
  %0 = kvq.paged_attention %q, %c[%t, %l] : (tensor<3x4x64xf16>, !cache, tensor<3x?xi32>, tensor<?xi32>) -> tensor<3x4x64xf16>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf16>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected an output of shape 3x4x64, but got 3x2x64}}
  %0 = kvq.paged_attention %q, %c[%t, %l] : (tensor<3x4x64xf16>, !cache, tensor<3x?xi32>, tensor<3xi32>) -> tensor<3x2x64xf16>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf16>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected an lse of shape 3x4, but got 3x2}}
  %0:2 = kvq.paged_attention %q, %c[%t, %l] : (tensor<3x4x64xf16>, !cache, tensor<3x?xi32>, tensor<3xi32>) -> (tensor<3x4x64xf16>, tensor<3x2xf32>)
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf16>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected a scale that is finite in f32, but got 9.9999999999999994E+38}}
  %0 = kvq.paged_attention %q, %c[%t, %l] scale(1.0e39) : (tensor<3x4x64xf16>, !cache, tensor<3x?xi32>, tensor<3xi32>) -> tensor<3x4x64xf16>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<key = #kvq.mxfp4, value = #kvq.mxfp4, layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf16>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected a format with a key_rotation for 'rotate_query'}}
  %0 = kvq.paged_attention %q, %c[%t, %l] rotate_query : (tensor<3x4x64xf16>, !cache, tensor<3x?xi32>, tensor<3xi32>) -> tensor<3x4x64xf16>
  return
}

// -----

func.func @f(%x: tensor<3x4x64xf32>, %l: tensor<3x2xf32>) {
  // expected-error @below {{expected an lse of shape 3x4, but got 3x2}}
  %0:2 = kvq.merge_attention (%x, %l), (%x, %l) : tensor<3x4x64xf32>, tensor<3x2xf32>
  return
}

// -----

func.func @f(%x: tensor<3x?x64xf32>, %l: tensor<3x?xf32>) {
  // expected-error @below {{expected parts with static, positive heads and head size, but got 3x?x64}}
  %0:2 = kvq.merge_attention (%x, %l), (%x, %l) : tensor<3x?x64xf32>, tensor<3x?xf32>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%x: tensor<?x16x2x70xi8>) {
  // expected-error @below {{expected storage of shape ?x16x2x68, but got ?x16x2x70}}
  %0 = kvq.view_as_cache %x : tensor<?x16x2x70xi8> -> !cache
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%x: !cache) {
  // expected-error @below {{expected storage of shape 4x16x2x68, but got 4x32x2x68}}
  %0 = kvq.view_as_bytes %x : !cache -> tensor<4x32x2x68xi8>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf32>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>, %x: tensor<4xi32>) {
  // expected-error @below {{expected query_start_loc and max_query_len together, but got only query_start_loc}}
  %0 = kvq.paged_attention %q, %c[%t, %l] query_start_loc(%x)
      : (tensor<3x4x64xf32>, !cache, tensor<3x?xi32>, tensor<3xi32>, tensor<4xi32>) -> tensor<3x4x64xf32>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf32>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected query_start_loc and max_query_len together, but got only max_query_len}}
  %0 = kvq.paged_attention %q, %c[%t, %l] max_query_len(2)
      : (tensor<3x4x64xf32>, !cache, tensor<3x?xi32>, tensor<3xi32>) -> tensor<3x4x64xf32>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf32>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>, %x: tensor<3xi32>) {
  // expected-error @below {{expected a query_start_loc of shape 4, but got 3}}
  %0 = kvq.paged_attention %q, %c[%t, %l] query_start_loc(%x) max_query_len(2)
      : (tensor<3x4x64xf32>, !cache, tensor<3x?xi32>, tensor<3xi32>, tensor<3xi32>) -> tensor<3x4x64xf32>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf32>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>, %x: tensor<4xi32>) {
  // expected-error @below {{expected a max_query_len from 1 to 1048576, but got 0}}
  %0 = kvq.paged_attention %q, %c[%t, %l] query_start_loc(%x) max_query_len(0)
      : (tensor<3x4x64xf32>, !cache, tensor<3x?xi32>, tensor<3xi32>, tensor<4xi32>) -> tensor<3x4x64xf32>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf32>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>, %x: tensor<4xi32>) {
  // expected-error @below {{expected a max_query_len from 1 to 1048576, but got 1048577}}
  %0 = kvq.paged_attention %q, %c[%t, %l] query_start_loc(%x) max_query_len(1048577)
      : (tensor<3x4x64xf32>, !cache, tensor<3x?xi32>, tensor<3xi32>, tensor<4xi32>) -> tensor<3x4x64xf32>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf32>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>, %x: tensor<2xf32>) {
  // expected-error @below {{expected sinks of shape 4, but got 2}}
  %0 = kvq.paged_attention %q, %c[%t, %l] sinks(%x)
      : (tensor<3x4x64xf32>, !cache, tensor<3x?xi32>, tensor<3xi32>, tensor<2xf32>) -> tensor<3x4x64xf32>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf32>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected a window from 1 to 1073741823, but got -1}}
  %0 = kvq.paged_attention %q, %c[%t, %l] window(-1)
      : (tensor<3x4x64xf32>, !cache, tensor<3x?xi32>, tensor<3xi32>) -> tensor<3x4x64xf32>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf32>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected a window from 1 to 1073741823, but got 1073741824}}
  %0 = kvq.paged_attention %q, %c[%t, %l] window(1073741824)
      : (tensor<3x4x64xf32>, !cache, tensor<3x?xi32>, tensor<3xi32>) -> tensor<3x4x64xf32>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf32>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected a positive, finite soft_cap, but got 0.0}}
  %0 = kvq.paged_attention %q, %c[%t, %l] soft_cap(0.0)
      : (tensor<3x4x64xf32>, !cache, tensor<3x?xi32>, tensor<3xi32>) -> tensor<3x4x64xf32>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf32>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected a positive, finite soft_cap, but got -1.0}}
  %0 = kvq.paged_attention %q, %c[%t, %l] soft_cap(-1.0)
      : (tensor<3x4x64xf32>, !cache, tensor<3x?xi32>, tensor<3xi32>) -> tensor<3x4x64xf32>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
func.func @f(%q: tensor<3x4x64xf32>, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>) {
  // expected-error @below {{expected a positive, finite soft_cap, but got 0x7F800000}}
  %0 = kvq.paged_attention %q, %c[%t, %l] soft_cap(0x7F800000)
      : (tensor<3x4x64xf32>, !cache, tensor<3x?xi32>, tensor<3xi32>) -> tensor<3x4x64xf32>
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
!q = tensor<3x4x64xf32>
!raw = tensor<3x2x64xf32>
func.func @f(%q: !q, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>, %x: tensor<4xi32>, %k: !raw) {
  // expected-error @below {{but got no query_start_loc}}
  %0 = kvq.paged_attention %q, %c[%t, %l] chunk(%k, %k)
      : (!q, !cache, tensor<3x?xi32>, tensor<3xi32>, !raw, !raw) -> !q
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
!q = tensor<3x4x64xf32>
!raw = tensor<3x2x64xf32>
func.func @f(%q: !q, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>, %x: tensor<4xi32>, %k: !raw) {
  // expected-error @below {{expected chunk values of shape 3x2x64, but got 3x4x64}}
  %0 = kvq.paged_attention %q, %c[%t, %l] query_start_loc(%x) max_query_len(2) chunk(%k, %q)
      : (!q, !cache, tensor<3x?xi32>, tensor<3xi32>, tensor<4xi32>, !raw, !q) -> !q
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 64>
!q = tensor<3x4x64xf32>
!raw = tensor<3x2x64xf32>
func.func @f(%q: !q, %c: !cache, %t: tensor<3x?xi32>, %l: tensor<3xi32>, %x: tensor<4xi32>, %k: !raw) {
  // expected-error @below {{expected a format with a value_rotation for 'unrotate_output'}}
  %0 = kvq.paged_attention %q, %c[%t, %l] unrotate_output
      : (!q, !cache, tensor<3x?xi32>, tensor<3xi32>) -> !q
  return
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "fp8", layout = aos>, block_size = 16, kv_heads = 1, head_dim = 64>
func.func @f(%query: tensor<?x2x64xf16>, %cache: !cache, %slots: tensor<?x?xi32>) {
  // expected-error @below {{expected seq_lens with window, but got only a list of slots}}
  %0 = kvq.paged_attention %query, %cache[%slots] window(8)
      : (tensor<?x2x64xf16>, !cache, tensor<?x?xi32>) -> tensor<?x2x64xf16>
  return
}
