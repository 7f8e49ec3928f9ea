// A latent, sparse attention, and encodings with a scale for each group.

!rows = tensor<?x1x32xf32>
!wide = tensor<?x1x64xf32>
!slots = tensor<?xi64>
!table = tensor<?x?xi32>
!latent = !kvq.cache<#kvq.format<
    key = #kvq.mxfp4<round_up = true>, value = #kvq.scaled_fp8<group = 16>, latent = true,
    layout = aos>, block_size = 4, kv_heads = 1, head_dim = 64, value_dim = 32>
!heads = !kvq.cache<#kvq.format<key = #kvq.nvfp4, value = #kvq.nvfp4<transposed = true>, layout = soa>,
                    block_size = 4, kv_heads = 1, head_dim = 64>

func.func @latent(
    %rows: !rows {kvq.name = "rows"}, %query: !wide {kvq.name = "wide_query"},
    %cache: !latent {kvq.name = "latent"}, %slots: !slots {kvq.name = "slots"}, %table: !table,
    %lens: tensor<?xi32>, %starts: tensor<?xi32>) -> (!rows, !latent) {
  %stored = kvq.store %rows, %rows into %cache[%slots] : (!rows, !rows, !latent, !slots) -> !latent
  %output = kvq.paged_attention %query, %stored[%table, %lens] query_start_loc(%starts) max_query_len(2)
      : (!wide, !latent, !table, tensor<?xi32>, tensor<?xi32>) -> !rows
  return %output, %stored : !rows, !latent
}

func.func @sparse(
    %rows: !wide {kvq.name = "wide_rows"}, %query: !wide {kvq.name = "wide_query"},
    %cache: !heads {kvq.name = "nvfp4"}, %slots: !slots {kvq.name = "slots"},
    %chosen: !table {kvq.name = "chosen"}) -> (!wide, !heads) {
  %stored = kvq.store %rows, %rows into %cache[%slots] : (!wide, !wide, !heads, !slots) -> !heads
  %output = kvq.paged_attention %query, %stored[%chosen] : (!wide, !heads, !table) -> !wide
  return %output, %stored : !wide, !heads
}

func.func private @presets(
    !kvq.cache<#kvq.format<preset = "fp8_ds_mla", layout = aos>,
               block_size = 4, kv_heads = 1, head_dim = 576, value_dim = 512>,
    !kvq.cache<#kvq.format<preset = "nvfp4_ds_mla", layout = aos>,
               block_size = 4, kv_heads = 1, head_dim = 576, value_dim = 512>,
    !kvq.cache<#kvq.format<preset = "mxfp4_mla", layout = aos>,
               block_size = 4, kv_heads = 1, head_dim = 512>,
    !kvq.cache<#kvq.format<preset = "turboquant_4bit_nc", latent = true, layout = aos>,
               block_size = 4, kv_heads = 1, head_dim = 576, value_dim = 512>)
