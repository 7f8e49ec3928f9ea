// Fused and unfused programs agree bit for bit, and two merged halves give the whole.
// DEFINE: %{run} = %{run-main} | FileCheck %s
// RUN: sed 's/PRESET/turboquant_4bit_nc/; s/LAYOUT/soa/; s/KEYS/codebook<bits = 4, norm = folded>/; s/VALUES/uniform<bits = 4>/; s/SLOT/70/' %s | %{run}
// RUN: sed 's/PRESET/ultraquant_4bit/; s/LAYOUT/aos/; s/KEYS/mxfp4/; s/VALUES/mxfp4/; s/SLOT/68/' %s | %{run}

!cache = !kvq.cache<#kvq.format<preset = "PRESET", layout = LAYOUT>,
                    block_size = 4, kv_heads = 2, head_dim = 64>
!key_codes = !kvq.quantized<16x2x64, #kvq.KEYS>
!value_codes = !kvq.quantized<16x2x64, #kvq.VALUES>
!bytes = tensor<4x4x2xSLOTxi8>
!rows = tensor<16x2x64xf32>
!slots = tensor<16xi64>
!table = tensor<16x4xi32>
!lens = tensor<16xi32>
!lse = tensor<16x2xf32>

func.func private @printF32(f32)
func.func private @printNewline()

func.func private @noise(%seed: index) -> !rows {
  %rows = tensor.generate {
  ^bb0(%token: index, %head: index, %channel: index):
    %n = affine.apply affine_map<(t, h, c, s) -> (t * 128 + h * 64 + c + s)>(%token, %head, %channel, %seed)
    %square = arith.muli %n, %n : index
    %integer = arith.index_cast %square : index to i32
    %angle = arith.sitofp %integer : i32 to f32
    %x = math.sin %angle : f32
    tensor.yield %x : f32
  } : !rows
  return %rows : !rows
}

// Prints how many elements differ by more than the tolerance, or are NaN.
func.func private @count_differences(%a: !rows, %b: !rows, %tolerance: f32) {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %difference = arith.subf %a, %b : !rows
  %total = linalg.reduce ins(%difference : !rows) outs(%zero : tensor<f32>) dimensions = [0, 1, 2]
    (%x: f32, %sum: f32) {
      %distance = math.absf %x : f32
      %differs = arith.cmpf ugt, %distance, %tolerance : f32
      %one = arith.uitofp %differs : i1 to f32
      %next = arith.addf %sum, %one : f32
      linalg.yield %next : f32
    }
  %count = tensor.extract %total[] : tensor<f32>
  call @printF32(%count) : (f32) -> ()
  call @printNewline() : () -> ()
  return
}

func.func @main() {
  %key_seed = arith.constant 0 : index
  %value_seed = arith.constant 3000 : index
  %query_seed = arith.constant 6000 : index
  %key = call @noise(%key_seed) : (index) -> !rows
  %value = call @noise(%value_seed) : (index) -> !rows
  %query = call @noise(%query_seed) : (index) -> !rows
  %exact = arith.constant 0.0 : f32
  %close = arith.constant 1.0e-6 : f32
  %zeros = arith.constant dense<0> : !bytes
  %empty = kvq.view_as_cache %zeros : !bytes -> !cache
  %slots = arith.constant dense<[5, 0, 9, 14, 3, 7, 12, 1, 10, 15, 2, 6, 11, 4, 13, 8]> : !slots
  %in_order = arith.constant dense<[0, 1, 2, 3]> : tensor<4xi32>
  %second_half_first = arith.constant dense<[2, 3, 0, 1]> : tensor<4xi32>
  %blank = tensor.empty() : !table
  %table = linalg.broadcast ins(%in_order : tensor<4xi32>) outs(%blank : !table) dimensions = [0]
  %rest = linalg.broadcast ins(%second_half_first : tensor<4xi32>) outs(%blank : !table) dimensions = [0]
  %lens = arith.constant dense<[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]> : !lens

  %rotated_key = kvq.rotate %key by(#kvq.hadamard) : !rows -> !rows
  %key_codes = kvq.quantize %rotated_key : !rows -> !key_codes
  %value_codes = kvq.quantize %value : !rows -> !value_codes
  %written = kvq.cache_write %key_codes, %value_codes into %empty[%slots]
      : (!key_codes, !value_codes, !cache, !slots) -> !cache
  %rotated_query = kvq.rotate %query by(#kvq.hadamard) : !rows -> !rows
  %unfused = kvq.paged_attention %rotated_query, %written[%table, %lens]
      : (!rows, !cache, !table, !lens) -> !rows

  // CHECK: {{^}}0{{$}}
  %cache = kvq.store %key, %value into %empty[%slots] rotate_key : (!rows, !rows, !cache, !slots) -> !cache
  %whole = kvq.paged_attention %query, %cache[%table, %lens] rotate_query
      : (!rows, !cache, !table, !lens) -> !rows
  call @count_differences(%unfused, %whole, %exact) : (!rows, !rows, f32) -> ()

  // CHECK-NEXT: {{^}}0{{$}}
  %half = arith.constant dense<8> : !lens
  %first_lens = arith.minsi %lens, %half : !lens
  %rest_lens = arith.subi %lens, %first_lens : !lens
  %first:2 = kvq.paged_attention %query, %cache[%table, %first_lens] rotate_query
      : (!rows, !cache, !table, !lens) -> (!rows, !lse)
  %second:2 = kvq.paged_attention %query, %cache[%rest, %rest_lens] rotate_query
      : (!rows, !cache, !table, !lens) -> (!rows, !lse)
  %merged:2 = kvq.merge_attention (%first#0, %first#1), (%second#0, %second#1) : !rows, !lse
  call @count_differences(%merged#0, %whole, %close) : (!rows, !rows, f32) -> ()

  // The comparison does see a difference: one half is not the whole for the 8 longer sequences.
  // CHECK-NEXT: {{^}}1024{{$}}
  call @count_differences(%first#0, %whole, %exact) : (!rows, !rows, f32) -> ()
  return
}
