// One attention layer of Qwen3.8, with its cache in UltraQuant.
//
//   kvq-compile examples/qwen3_8.mlir --chip gfx950 -o DIR

!cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                    block_size = 32, kv_heads = 1, head_dim = 256>

!kv = tensor<?x1x256xbf16>
!rotated_keys = tensor<?x1x256xf32>
!key_codes = !kvq.quantized<?x1x256, #kvq.mxfp4>
!value_codes = !kvq.quantized<?x1x256, #kvq.mxfp4>

// Puts each token's key and value into its slot. The compiler fuses the four
// steps into one kernel, which updates the cache in place.
func.func @store(%key: !kv, %value: !kv, %slot_mapping: tensor<?xi64>,
                 %cache: !cache) -> !cache {
  %rotated = kvq.rotate %key by(#kvq.hadamard) : !kv -> !rotated_keys
  %key_codes = kvq.quantize %rotated : !rotated_keys -> !key_codes
  %value_codes = kvq.quantize %value : !kv -> !value_codes
  %written = kvq.cache_write %key_codes, %value_codes into %cache[%slot_mapping]
      : (!key_codes, !value_codes, !cache, tensor<?xi64>) -> !cache
  return %written : !cache
}

!queries = tensor<?x8x256xbf16>
!rotated_queries = tensor<?x8x256xf32>

// Decodes one token for each sequence. A rotation keeps inner products, so
// rotating the query spares unrotating every key.
func.func @attention(%query: !queries, %cache: !cache, %block_table: tensor<?x?xi32>,
                     %seq_lens: tensor<?xi32>) -> !queries {
  %rotated = kvq.rotate %query by(#kvq.hadamard) : !queries -> !rotated_queries
  %output = kvq.paged_attention %rotated, %cache[%block_table, %seq_lens]
      : (!rotated_queries, !cache, tensor<?x?xi32>, tensor<?xi32>) -> !queries
  return %output : !queries
}
