// Programs that verify, but that no front end would write.

// -----

module {}

// -----

func.func @nothing() {
  return
}
func.func @kvq_nothing() {
  return
}
func.func @kvq_kernels() {
  return
}

// -----

// Unused results, and values that are used twice.
!cache = !kvq.cache<#kvq.format<preset = "bf16", layout = aos>, block_size = 16, kv_heads = 1, head_dim = 16>
!rows = tensor<?x1x16xbf16>
!table = tensor<?x?xi32>
!lens = tensor<?xi32>
!lse = tensor<?x1xf32>
func.func @only_lse(%q: !rows, %c: !cache, %t: !table, %l: !lens) -> !lse {
  %o, %lse = kvq.paged_attention %q, %c[%t, %l] query_start_loc(%l) max_query_len(2) chunk(%q, %q)
      : (!rows, !cache, !table, !lens, !lens, !rows, !rows) -> (!rows, !lse)
  return %lse : !lse
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "bf16", layout = aos>, block_size = 16, kv_heads = 1, head_dim = 16>
!rows = tensor<?x1x16xbf16>
func.func @unused(%q: !rows, %c: !cache, %t: tensor<?x?xi32>, %l: tensor<?xi32>) {
  %o = kvq.paged_attention %q, %c[%t, %l] : (!rows, !cache, tensor<?x?xi32>, tensor<?xi32>) -> !rows
  return
}

// -----

// An output that is stored, into a cache that is returned twice.
!cache = !kvq.cache<#kvq.format<preset = "bf16", layout = soa>, block_size = 16, kv_heads = 1, head_dim = 16>
!rows = tensor<2x1x16xbf16>
!bytes = tensor<3x16x1x64xi8>
func.func @"fed back"(%q: !rows, %b: !bytes, %t: tensor<2x1xi32>, %l: tensor<2xi32>, %s: tensor<2xi64>)
    -> (!rows, !cache, !bytes) {
  %c = kvq.view_as_cache %b : !bytes -> !cache
  %o = kvq.paged_attention %q, %c[%t, %l] : (!rows, !cache, tensor<2x1xi32>, tensor<2xi32>) -> !rows
  %new = kvq.store %o, %o into %c[%s] : (!rows, !rows, !cache, tensor<2xi64>) -> !cache
  %stored = kvq.view_as_bytes %new : !cache -> !bytes
  return %o, %new, %stored : !rows, !cache, !bytes
}

// -----

// A cache that is used after a store to it.
!cache = !kvq.cache<#kvq.format<preset = "bf16", layout = aos>, block_size = 16, kv_heads = 1, head_dim = 16>
!rows = tensor<?x1x16xbf16>
func.func @stale(%q: !rows, %c: !cache, %t: tensor<?x?xi32>, %l: tensor<?xi32>, %s: tensor<?xi64>)
    -> (!rows, !cache) {
  %new = kvq.store %q, %q into %c[%s] : (!rows, !rows, !cache, tensor<?xi64>) -> !cache
  %o = kvq.paged_attention %q, %c[%t, %l] : (!rows, !cache, tensor<?x?xi32>, tensor<?xi32>) -> !rows
  return %o, %new : !rows, !cache
}

// -----

// Constants as operands, and as the cache.
!cache = !kvq.cache<#kvq.format<preset = "bf16", layout = aos>, block_size = 16, kv_heads = 1, head_dim = 16>
!rows = tensor<2x1x16xbf16>
func.func @constants() -> (!cache, !rows) {
  %x = arith.constant dense<1.0> : !rows
  %s = arith.constant dense<[0, 5]> : tensor<2xi64>
  %t = arith.constant dense<0> : tensor<2x1xi32>
  %l = arith.constant dense<[1, 6]> : tensor<2xi32>
  %b = arith.constant dense<0> : tensor<1x16x1x64xi8>
  %c = kvq.view_as_cache %b : tensor<1x16x1x64xi8> -> !cache
  %new = kvq.store %x, %x into %c[%s] : (!rows, !rows, !cache, tensor<2xi64>) -> !cache
  %o = kvq.paged_attention %x, %new[%t, %l] : (!rows, !cache, tensor<2x1xi32>, tensor<2xi32>) -> !rows
  %stored = kvq.view_as_bytes %new : !cache -> tensor<1x16x1x64xi8>
  return %new, %o : !cache, !rows
}

// -----

// Structured control flow around the ops.
!cache = !kvq.cache<#kvq.format<preset = "bf16", layout = aos>, block_size = 16, kv_heads = 1, head_dim = 16>
!rows = tensor<?x1x16xbf16>
func.func @loops(%x: !rows, %c: !cache, %s: tensor<?xi64>, %n: index, %flag: i1) -> !cache {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %last = scf.for %i = %zero to %n step %one iter_args(%carried = %c) -> !cache {
    %next = scf.if %flag -> !cache {
      %new = kvq.store %x, %x into %carried[%s] : (!rows, !rows, !cache, tensor<?xi64>) -> !cache
      scf.yield %new : !cache
    } else {
      scf.yield %carried : !cache
    }
    scf.yield %next : !cache
  }
  %either = arith.select %flag, %last, %c : !cache
  return %either : !cache
}

// -----

!rows = tensor<2x1x32xf32>
!codes = !kvq.quantized<2x1x32, #kvq.mxfp4>
func.func @carried_rows(%x: !rows) -> !rows {
  %first = kvq.quantize %x : !rows -> !codes
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %three = arith.constant 3 : index
  %last = scf.for %i = %zero to %three step %one iter_args(%codes = %first) -> !codes {
    %rows = kvq.dequantize %codes : !codes -> !rows
    %rotated = kvq.rotate %rows by(#kvq.hadamard) : !rows -> !rows
    %next = kvq.quantize %rotated : !rows -> !codes
    scf.yield %next : !codes
  }
  %result = kvq.dequantize %last : !codes -> !rows
  return %result : !rows
}

// -----

// Several blocks, in a callee and in an entry.
!rows = tensor<2x1x16xf32>
func.func private @choose(%x: !rows, %flag: i1) -> !rows {
  cf.cond_br %flag, ^rotate, ^done(%x : !rows)
^rotate:
  %rotated = kvq.rotate %x by(#kvq.hadamard) : !rows -> !rows
  cf.br ^done(%rotated : !rows)
^done(%result: !rows):
  return %result : !rows
}
func.func @caller(%x: !rows) -> !rows {
  %flag = arith.constant true
  %result = call @choose(%x, %flag) : (!rows, i1) -> !rows
  return %result : !rows
}

// -----

!cache = !kvq.cache<#kvq.format<preset = "bf16", layout = aos>, block_size = 16, kv_heads = 1, head_dim = 16>
!rows = tensor<?x1x16xbf16>
func.func @blocks(%x: !rows, %c: !cache, %s: tensor<?xi64>) -> !cache {
  cf.br ^write(%c : !cache)
^write(%same: !cache):
  %new = kvq.store %x, %x into %same[%s] : (!rows, !rows, !cache, tensor<?xi64>) -> !cache
  return %new : !cache
^unreachable:
  %own = kvq.store %x, %x into %own[%s] : (!rows, !rows, !cache, tensor<?xi64>) -> !cache
  return %own : !cache
}

// -----

// Declarations, calls of an entry, recursion and a function as a value.
!cache = !kvq.cache<#kvq.format<preset = "bf16", layout = aos>, block_size = 16, kv_heads = 1, head_dim = 16>
!rows = tensor<?x1x16xbf16>
func.func private @elsewhere(!cache) -> !cache
func.func @write(%x: !rows, %c: !cache, %s: tensor<?xi64>) -> !cache {
  %new = kvq.store %x, %x into %c[%s] : (!rows, !rows, !cache, tensor<?xi64>) -> !cache
  return %new : !cache
}
func.func @twice(%x: !rows, %c: !cache, %s: tensor<?xi64>) -> !cache {
  %once = call @write(%x, %c, %s) : (!rows, !cache, tensor<?xi64>) -> !cache
  %again = call @write(%x, %once, %s) : (!rows, !cache, tensor<?xi64>) -> !cache
  return %again : !cache
}

// -----

!rows = tensor<2x1x16xf32>
func.func @forever(%x: !rows) -> !rows {
  %self = func.constant @forever : (!rows) -> !rows
  %rotated = kvq.rotate %x by(#kvq.hadamard) : !rows -> !rows
  %result = func.call_indirect %self(%rotated) : (!rows) -> !rows
  return %result : !rows
}

// -----

// Nested modules.
!cache = !kvq.cache<#kvq.format<preset = "bf16", layout = aos>, block_size = 16, kv_heads = 1, head_dim = 16>
!rows = tensor<?x1x16xbf16>
module @outer {
  module @inner {
    func.func @write(%x: !rows, %c: !cache, %s: tensor<?xi64>) -> !cache {
      %new = kvq.store %x, %x into %c[%s] : (!rows, !rows, !cache, tensor<?xi64>) -> !cache
      return %new : !cache
    }
  }
  gpu.module @device attributes {kvq_tile.chip = "gfx950"} {
    func.func @write(%x: !rows, %c: !cache, %s: tensor<?xi64>) -> !cache {
      %new = kvq.store %x, %x into %c[%s] : (!rows, !rows, !cache, tensor<?xi64>) -> !cache
      return %new : !cache
    }
  }
}

// -----

// Outside a function, an op may use its own result.
!cache = !kvq.cache<#kvq.format<preset = "turboquant_4bit_nc", layout = aos>, block_size = 16, kv_heads = 1, head_dim = 16>
!rows = tensor<2x1x16xf32>
!bytes = tensor<?x16x1x22xi8>
%x = kvq.rotate %y by(#kvq.hadamard) : !rows -> !rows
%y = kvq.rotate %x by(#kvq.hadamard) inverse : !rows -> !rows
%s = arith.constant dense<0> : tensor<2xi64>
%b = kvq.view_as_bytes %c : !cache -> !bytes
%c = kvq.view_as_cache %b : !bytes -> !cache
%new = kvq.store %x, %x into %c[%s] : (!rows, !rows, !cache, tensor<2xi64>) -> !cache
"builtin.unrealized_conversion_cast"(%new) : (!cache) -> i1

// -----

// Ops of other targets.
func.func @foreign(%x: tensor<4xi32>) -> tensor<4xi32> {
  %id = rocdl.workitem.id.x : i32
  %splat = tensor.splat %id : tensor<4xi32>
  %sum = arith.addi %x, %splat : tensor<4xi32>
  return %sum : tensor<4xi32>
}

// -----

func.func @foreign(%x: tensor<4xi32>) -> tensor<4xi32> {
  %id = llvm.call_intrinsic "llvm.nvvm.read.ptx.sreg.tid.x"() : () -> i32
  %splat = tensor.splat %id : tensor<4xi32>
  %sum = arith.addi %x, %splat : tensor<4xi32>
  return %sum : tensor<4xi32>
}

// -----

// Upstream ops around kvq's.
!rows = tensor<2x1x16xf32>
func.func @upstream(%x: !rows) -> !rows {
  %wide = arith.extf %x : !rows to tensor<2x1x16xf64>
  %bent = math.erf %wide : tensor<2x1x16xf64>
  %half = arith.truncf %bent : tensor<2x1x16xf64> to tensor<2x1x16xf16>
  %rotated = kvq.rotate %half by(#kvq.hadamard) : tensor<2x1x16xf16> -> !rows
  %part = tensor.extract_slice %rotated[0, 0, 0] [1, 1, 16] [1, 1, 1] : !rows to tensor<1x1x16xf32>
  %both = tensor.concat dim(0) %part, %part : (tensor<1x1x16xf32>, tensor<1x1x16xf32>) -> !rows
  return %both : !rows
}
