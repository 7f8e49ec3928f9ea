// RUN: kvq-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{expected 2, 3 or 4 bits, but got 5}}
#a = #kvq.codebook<bits = 5, norm = plain>

// -----

// expected-error @below {{expected 2, 3, 4 or 8 bits, but got 6}}
#a = #kvq.uniform<bits = 6>

// -----

// expected-error @below {{expected a positive, finite f32 scale_factor, but got -1.0}}
#a = #kvq.mxfp4<scale_factor = -1.0 : f32>

// -----

// expected-error @below {{expected a positive, finite f32 scale_factor, but got 2.500000e-01 : f64}}
#a = #kvq.mxfp4<scale_factor = 0.25>

// -----

// expected-error @below {{expected one of the presets turboquant_4bit_nc, turboquant_k3v4_nc, turboquant_3bit_nc, turboquant_k8v4, ultraquant_4bit, bf16, f16, fp8, fp8_fnuz, kvq_4bit, kvq_3bit, ultraquant_4bit_wide, octave_k3v4, octave_k3v3, octave_k3v3_compact, fp8_ds_mla, nvfp4_ds_mla, mxfp4_mla, but got 'turbo'}}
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

// expected-error @below {{expected preset, head_dim, key, value, key_rotation, value_rotation, key_scale, value_scale, key_mean, value_mean, key_matrix, value_matrix, rope, rope_channels, raw_first, raw_last, latent, fields_last, slot_alignment or layout, but got 'keys'}}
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

// expected-error @below {{expected a head size that is a power of two or a multiple of 16, for Hadamard blocks, but got 72}}
!t = !kvq.cache<#kvq.format<preset = "turboquant_4bit_nc", layout = aos>, block_size = 16, kv_heads = 2, head_dim = 72>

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

// -----

// expected-error @below {{expected 4 centroids for 2 bits, but got 3}}
#a = #kvq.codebook<bits = 2, norm = plain, centroids = [-0.1, 0.0, 0.1]>

// -----

// expected-error @below {{expected ascending centroids}}
#a = #kvq.codebook<bits = 2, norm = plain, centroids = [-0.1, 0.0, 0.0, 0.1]>

// -----

// expected-error @below {{expected centroids from -1 to 1}}
#a = #kvq.codebook<bits = 2, norm = plain, centroids = [-1.5, -0.5, 0.5, 1.5]>

// -----

// expected-error @below {{expected 2, 3 or 4 bits, but got 1}}
#a = #kvq.qjl<bits = 1, projection = gaussian>

// -----

// expected-error @below {{expected bf16, f16, f8E4M3FN or f8E4M3FNUZ, but got 'f32'}}
#a = #kvq.float<f32>

// -----

// expected-error @below {{expected a scale only with FP8}}
#a = #kvq.float<bf16, scale = 2.0>

// -----

// expected-error @below {{expected an f32 scale from 2^-64 to 2^64, but got 0.0}}
#a = #kvq.float<f8E4M3FN, scale = 0.0>

// -----

// expected-error @below {{expected either a seed or a matrix, but got both}}
#a = #kvq.orthogonal<seed = 1, matrix = dense<1.0> : tensor<1x1xf32>>

// -----

// expected-error @below {{expected a square matrix of f32}}
#a = #kvq.orthogonal<matrix = dense<1.0> : tensor<1x2xf32>>

// -----

// expected-error @below {{expected rows 0 and 1 of an orthogonal matrix to have the product 0, but got 1.0}}
#a = #kvq.orthogonal<matrix = dense<[[1.0, 0.0], [1.0, 0.0]]> : tensor<2x2xf32>>

// -----

// expected-error @below {{expected values with no sketch}}
#a = #kvq.format<key = #kvq.mxfp4, value = #kvq.qjl<bits = 4, projection = hadamard>, layout = aos>

// -----

// expected-error @below {{expected a head size whose 3-bit codes fill whole bytes, but got 12}}
!a = !kvq.quantized<?x1x12, #kvq.uniform<bits = 3>>

// -----

// expected-error @below {{expected the head size 1 of the orthogonal matrix, but got 64}}
!a = !kvq.cache<#kvq.format<key = #kvq.mxfp4, value = #kvq.mxfp4, value_rotation = #kvq.orthogonal<matrix = dense<1.0> : tensor<1x1xf32>>, layout = aos>, block_size = 1, kv_heads = 1, head_dim = 64>

// -----

// expected-error @below {{expected a head size of at most 1024 for a dense matrix, but got 2048}}
!a = !kvq.quantized<?x1x2048, #kvq.qjl<bits = 4, projection = gaussian>>

// -----

// expected-error @below {{expected a key_mean for rope to turn, but got none}}
#a = #kvq.format<preset = "fp8", rope = halves, layout = aos>

// -----

// expected-error @below {{expected raw_last from 0 to}}
#a = #kvq.format<preset = "kvq_4bit", raw_last = -1, layout = aos>

// -----

// expected-error @below {{expected fields_last and slot_alignment only with the layout aos, but got soa}}
#a = #kvq.format<preset = "turboquant_4bit_nc", slot_alignment = 8, layout = soa>

// -----

// expected-error @below {{expected a latent's value_dim within its head_dim, 128, but got 256}}
!a = !kvq.cache<#kvq.format<preset = "fp8_ds_mla", layout = aos>, block_size = 1, kv_heads = 1, head_dim = 128, value_dim = 256>
