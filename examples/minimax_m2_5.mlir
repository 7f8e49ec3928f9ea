// One attention layer of MiniMax-M2.5, with its cache in TurboQuant.
//
//   kvq-compile examples/minimax_m2_5.mlir --chip gfx950 -o DIR

!cache = !kvq.cache<#kvq.format<preset = "turboquant_4bit_nc", layout = soa>,
                    block_size = 32, kv_heads = 4, head_dim = 128>

!kv = tensor<?x4x128xbf16>
!rotated_keys = tensor<?x4x128xf32>
!key_codes = !kvq.quantized<?x4x128, #kvq.codebook<bits = 4, norm = folded>>
!value_codes = !kvq.quantized<?x4x128, #kvq.uniform<bits = 4>>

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

!queries = tensor<?x24x128xbf16>
!rotated_queries = tensor<?x24x128xf32>

// Decodes one token for each sequence. A rotation keeps inner products, so
// rotating the query spares unrotating every key.
func.func @attention(%query: !queries, %cache: !cache, %block_table: tensor<?x?xi32>,
                     %seq_lens: tensor<?xi32>) -> !queries {
  %rotated = kvq.rotate %query by(#kvq.hadamard) : !queries -> !rotated_queries
  %output = kvq.paged_attention %rotated, %cache[%block_table, %seq_lens]
      : (!rotated_queries, !cache, tensor<?x?xi32>, tensor<?xi32>) -> !queries
  return %output : !queries
}
