// RUN: kvq-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{expected bits = 4, the only width supported, but got 3}}
#a = #kvq.codebook<bits = 3, norm = plain>

// -----

// expected-error @below {{expected bits = 4, the only width supported, but got 8}}
#a = #kvq.uniform<bits = 8>

// -----

// expected-error @below {{expected a positive, finite f32 scale_factor, but got -1.0}}
#a = #kvq.mxfp4<scale_factor = -1.0 : f32>

// -----

// expected-error @below {{expected a positive, finite f32 scale_factor, but got 2.500000e-01 : f64}}
#a = #kvq.mxfp4<scale_factor = 0.25>

// -----

// expected-error @below {{expected one of the presets turboquant_4bit_nc, ultraquant_4bit, but got 'turbo'}}
#a = #kvq.format<preset = "turbo", layout = aos>

// -----

// expected-error @below {{either a preset alone or key and value encodings}}
#a = #kvq.format<preset = "ultraquant_4bit", key = #kvq.mxfp4, layout = aos>

// -----

// expected-error @below {{either a preset alone or key and value encodings}}
#a = #kvq.format<key = #kvq.mxfp4, layout = aos>

// -----

// expected-error @below {{expected a layout}}
#a = #kvq.format<key = #kvq.mxfp4, value = #kvq.mxfp4>

// -----

// expected-error @below {{expected one of [aos, soa]}}
#a = #kvq.format<key = #kvq.mxfp4, value = #kvq.mxfp4, layout = rows>

// -----

// expected-error @below {{'layout' is given twice}}
#a = #kvq.format<layout = aos, layout = soa>

// -----

// expected-error @below {{expected preset, key, value, key_rotation or layout, but got 'keys'}}
#a = #kvq.format<keys = #kvq.mxfp4>

// -----

// expected-error @below {{expected an encoding, but got #kvq.hadamard}}
#a = #kvq.format<key = #kvq.hadamard>

// -----

// expected-error @below {{expected a rotation, but got #kvq.mxfp4}}
#a = #kvq.format<key_rotation = #kvq.mxfp4>

// -----

// expected-error @below {{expected block_size from 1 to 65536, but got 0}}
!t = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 0, kv_heads = 2, head_dim = 64>

// -----

// expected-error @below {{expected kv_heads from 1 to 65536, but got -1}}
!t = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = -1, head_dim = 64>

// -----

// expected-error @below {{expected head_dim from 1 to 65536, but got 131072}}
!t = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 131072>

// -----

// expected-error @below {{expected a head size that is a multiple of 32, the channels of one MXFP4 scale, but got 80}}
!t = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 80>

// -----

// expected-error @below {{expected a head size that is a power of two, for the Hadamard rotation, but got 96}}
!t = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 96>

// -----

// expected-error @below {{expected 3 dimensions (tokens, heads, head size), but got 2}}
!t = !kvq.quantized<4x64, #kvq.mxfp4>

// -----

// expected-error @below {{expected static heads and head size, but got '?'}}
!t = !kvq.quantized<4x?x64, #kvq.mxfp4>

// -----

// expected-error @below {{expected heads from 1 to 65536, but got 0}}
!t = !kvq.quantized<4x0x64, #kvq.mxfp4>

// -----

// expected-error @below {{expected a head size whose 4-bit codes fill whole bytes, but got 7}}
!t = !kvq.quantized<4x1x7, #kvq.uniform<bits = 4>>

// -----

// expected-error @below {{expected kvq.name with a non-empty ASCII string, but got kvq.name = 3}}
func.func private @f(tensor<4xf32> {kvq.name = 3})

// -----

// expected-error @below {{but got kvq.label = "x"}}
func.func private @f() -> (tensor<4xf32> {kvq.label = "x"})
