// One decode step of a layer with a BF16 cache. docs/tutorial.md follows it through every pass.

!cache = !kvq.cache<#kvq.format<preset = "bf16", layout = soa>,
                    block_size = 16, kv_heads = 2, head_dim = 128>
!kv = tensor<?x2x128xbf16>
!q = tensor<?x8x128xbf16>
!codes = !kvq.quantized<?x2x128, #kvq.float<bf16>>

func.func @step(%key: !kv, %value: !kv, %slots: tensor<?xi64>, %cache: !cache,
                %query: !q, %table: tensor<?x?xi32>, %lens: tensor<?xi32>) -> (!cache, !q) {
  %k = kvq.quantize %key : !kv -> !codes
  %v = kvq.quantize %value : !kv -> !codes
  %new = kvq.cache_write %k, %v into %cache[%slots]
      : (!codes, !codes, !cache, tensor<?xi64>) -> !cache
  %output = kvq.paged_attention %query, %new[%table, %lens]
      : (!q, !cache, tensor<?x?xi32>, tensor<?xi32>) -> !q
  return %new, %output : !cache, !q
}
