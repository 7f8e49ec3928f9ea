// Means, learned parts, raw tokens, groups of uniform codes, and Octave.

!rows = tensor<?x1x32xf32>
!wide = tensor<?x1x64xf32>
!wide_mean = tensor<1x64xf32>
!slots = tensor<?xi64>
!table = tensor<?x?xi32>
!ints = tensor<?xi32>
!mean = tensor<1x32xf32>
!matrix = tensor<1x32x32xf32>
!centroids = tensor<1x4xf32>
!angles = tensor<?x16xf16>
!raw_slots = tensor<?x3xi32>
!raw = !kvq.cache<#kvq.format<preset = "bf16", layout = aos>, block_size = 4, kv_heads = 1, head_dim = 32>
!calibrated = !kvq.cache<#kvq.format<
    key = #kvq.codebook<bits = 2, norm = plain, learned = true>,
    value = #kvq.uniform<bits = 8, group = 16>, key_mean = true, value_mean = true, key_matrix = true,
    rope = halves, rope_channels = 16, raw_first = 1, raw_last = 2, layout = soa>,
    block_size = 4, kv_heads = 1, head_dim = 32>
!octave = !kvq.cache<#kvq.format<
    key = #kvq.octave<bits = 4>, value = #kvq.octave<bits = 3>,
    key_rotation = #kvq.hadamard<
        signs = "+--+-+++--+-+--++-+-++--+---++-+--++-+-+++-+---+-++-+--+-+++--+-", interleaved = true>,
    key_mean = true, rope = neighbours, rope_channels = 16,
    fields_last = true, slot_alignment = 8, layout = aos>, block_size = 4, kv_heads = 1, head_dim = 64>

func.func @calibrated(
    %rows: !rows {kvq.name = "rows"}, %query: !rows {kvq.name = "query"},
    %cache: !calibrated {kvq.name = "calibrated"}, %raw: !raw {kvq.name = "raw_cache"},
    %slots: !slots {kvq.name = "slots"}, %table: !table, %lens: !ints, %starts: !ints,
    %mean: !mean {kvq.name = "mean"}, %matrix: !matrix {kvq.name = "matrix"},
    %centroids: !centroids {kvq.name = "centroids"}, %angles: !angles, %positions: !ints,
    %raw_slots: !raw_slots) -> (!rows, !calibrated, !raw) {
  %stored = kvq.store %rows, %rows into %cache[%slots]
      parameters(%mean, %mean, %matrix, %centroids, %angles, %positions)
      : (!rows, !rows, !calibrated, !slots, !mean, !mean, !matrix, !centroids, !angles, !ints)
      -> !calibrated
  %kept = kvq.store %rows, %rows into %raw[%slots] : (!rows, !rows, !raw, !slots) -> !raw
  %output = kvq.paged_attention %query, %stored[%table, %lens]
      query_start_loc(%starts) max_query_len(2)
      parameters(%mean, %mean, %matrix, %centroids, %angles, %kept, %raw_slots)
      : (!rows, !calibrated, !table, !ints, !ints, !mean, !mean, !matrix, !centroids, !angles, !raw,
         !raw_slots) -> !rows
  return %output, %stored, %kept : !rows, !calibrated, !raw
}

func.func @octave(
    %rows: !wide {kvq.name = "wide_rows"}, %query: !wide {kvq.name = "wide_query"},
    %cache: !octave {kvq.name = "octave"}, %slots: !slots {kvq.name = "slots"}, %table: !table,
    %lens: !ints, %starts: !ints, %mean: !wide_mean {kvq.name = "wide_mean"}, %angles: !angles,
    %positions: !ints) -> (!wide, !octave) {
  %stored = kvq.store %rows, %rows into %cache[%slots] parameters(%mean, %angles, %positions) rotate_key
      : (!wide, !wide, !octave, !slots, !wide_mean, !angles, !ints) -> !octave
  %output = kvq.paged_attention %query, %stored[%table, %lens]
      query_start_loc(%starts) max_query_len(2) parameters(%mean, %angles) rotate_query
      : (!wide, !octave, !table, !ints, !ints, !wide_mean, !angles) -> !wide
  return %output, %stored : !wide, !octave
}

func.func private @presets(
    !kvq.cache<#kvq.format<preset = "fp8", value_matrix = true, layout = aos>,
               block_size = 4, kv_heads = 1, head_dim = 64>,
    !kvq.cache<#kvq.format<preset = "kvq_4bit", layout = aos>,
               block_size = 4, kv_heads = 1, head_dim = 64>,
    !kvq.cache<#kvq.format<preset = "kvq_3bit", layout = aos>,
               block_size = 4, kv_heads = 1, head_dim = 64>,
    !kvq.cache<#kvq.format<preset = "ultraquant_4bit_wide", layout = aos>,
               block_size = 4, kv_heads = 1, head_dim = 64>,
    !kvq.cache<#kvq.format<preset = "octave_k3v4", head_dim = 128, rope_channels = 64, layout = aos>,
               block_size = 4, kv_heads = 1, head_dim = 128>,
    !kvq.cache<#kvq.format<preset = "octave_k3v3", head_dim = 128, rope_channels = 64, layout = aos>,
               block_size = 4, kv_heads = 1, head_dim = 128>,
    !kvq.cache<#kvq.format<preset = "octave_k3v3_compact", head_dim = 128, rope_channels = 64, layout = aos>,
               block_size = 4, kv_heads = 1, head_dim = 128>)
