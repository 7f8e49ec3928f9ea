// DEFINE: %{select} = kvq-opt %s --kvq-select-lowering="chip=gfx950 remarks=false" \
// DEFINE:   --split-input-file --verify-diagnostics --mlir-print-local-scope
// RUN: %{select} --kvq-select-schedule | FileCheck %s
// RUN: %{select} --kvq-select-schedule="waves=4 splits=5" | FileCheck %s --check-prefix=OPTIONS

!cache = !kvq.cache<#kvq.format<preset = "turboquant_4bit_nc", layout = soa>,
                    block_size = 32, kv_heads = 2, head_dim = 128>
!q = tensor<?x8x128xbf16>
!i = tensor<?xi32>

// CHECK-LABEL: func @chosen
// CHECK: decode = #kvq_tile.schedule<wave_queries = 16, step_tokens = {{[0-9]+}}, waves = 8, workgroups = 256>,
// CHECK-SAME: prefill = #kvq_tile.schedule<{{.*}}, segment_tokens = {{[0-9]+}}, cooperative = true>
func.func @chosen(%q: !q, %c: !cache, %table: tensor<?x?xi32>, %lens: !i, %starts: !i) -> !q {
  %out = kvq.paged_attention %q, %c[%table, %lens] query_start_loc(%starts) max_query_len(512)
      rotate_query : (!q, !cache, tensor<?x?xi32>, !i, !i) -> !q
  return %out : !q
}

// CHECK-LABEL: func @given
// CHECK: <wave_queries = 2, step_tokens = 128, waves = 1, workgroups = 7>
// OPTIONS-LABEL: func @given
// OPTIONS: <wave_queries = 2, step_tokens = 128, waves = 4, splits = 5>
func.func @given(%q: !q, %c: !cache, %table: tensor<?x?xi32>, %lens: !i) -> !q {
  %out = kvq.paged_attention %q, %c[%table, %lens] rotate_query {kvq_tile.schedules = {
      decode = #kvq_tile.schedule<wave_queries = 2, step_tokens = 128, waves = 1, workgroups = 7>}}
      : (!q, !cache, tensor<?x?xi32>, !i) -> !q
  return %out : !q
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "bf16", layout = aos>,
                    block_size = 32, kv_heads = 2, head_dim = 128>
!q = tensor<?x8x128xbf16>
func.func @no_such_feature(%q: !q, %c: !cache, %table: tensor<?x?xi32>, %lens: tensor<?xi32>) -> !q {
  // expected-error @+1 {{in its schedule for decode, expected at most 0 warm_steps, but got 2}}
  %out = kvq.paged_attention %q, %c[%table, %lens] {kvq_tile.schedules = {
      decode = #kvq_tile.schedule<wave_queries = 4, step_tokens = 32, waves = 1, splits = 7, warm_steps = 2>}}
      : (!q, !cache, tensor<?x?xi32>, tensor<?xi32>) -> !q
  return %out : !q
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "bf16", layout = aos>,
                    block_size = 32, kv_heads = 2, head_dim = 128>
!q = tensor<?x8x128xbf16>
func.func @no_such_kernel(%q: !q, %c: !cache, %table: tensor<?x?xi32>, %lens: tensor<?xi32>) -> !q {
  // expected-error @+1 {{expected schedules only for decode, but got one for prefill}}
  %out = kvq.paged_attention %q, %c[%table, %lens] {kvq_tile.schedules = {
      prefill = #kvq_tile.schedule<wave_queries = 4, step_tokens = 32, waves = 1, splits = 7>}}
      : (!q, !cache, tensor<?x?xi32>, tensor<?xi32>) -> !q
  return %out : !q
}
