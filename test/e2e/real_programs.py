"""Programs with what real layers hold around their kvq ops."""

import re

import numpy as np

import kvq

_PARALLEL = '"parallel", "parallel", "parallel"'
_MAPS = """
#all = affine_map<(t, h, d) -> (t, h, d)>
#by_row = affine_map<(t, h, d) -> (t, h)>
#by_token = affine_map<(t, h, d) -> (t, d)>
#by_channel = affine_map<(t, h, d) -> (d)>
"""


def _norm_and_rope(name, heads, size, dtype):
    """As torch-mlir spells them, with a slice for each half and a concatenation."""
    rows, wide = (f"tensor<?x{heads}x{size}x{each}>" for each in (dtype, "f32"))
    half, table = f"tensor<?x{heads}x{size // 2}xf32>", f"tensor<?x{size}xf32>"
    return f"""
func.func private @{name}(%x: {rows}, %gain: tensor<{size}xf32>, %cos: {table}, %sin: {table})
    -> {rows} {{
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %count = arith.constant {size}.0 : f32
  %n = tensor.dim %x, %c0 : {rows}
  %wide = arith.extf %x : {rows} to {wide}
  %no_sums = tensor.empty(%n) : tensor<?x{heads}xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%no_sums : tensor<?x{heads}xf32>)
      -> tensor<?x{heads}xf32>
  %sums = linalg.generic {{indexing_maps = [#all, #by_row],
      iterator_types = ["parallel", "parallel", "reduction"]}}
      ins(%wide : {wide}) outs(%zeros : tensor<?x{heads}xf32>) {{
  ^bb0(%a: f32, %sum: f32):
    %square = arith.mulf %a, %a : f32
    %more = arith.addf %square, %sum : f32
    linalg.yield %more : f32
  }} -> tensor<?x{heads}xf32>
  %empty = tensor.empty(%n) : {wide}
  %normed = linalg.generic {{indexing_maps = [#all, #by_row, #by_channel, #all],
      iterator_types = [{_PARALLEL}]}}
      ins(%wide, %sums, %gain : {wide}, tensor<?x{heads}xf32>, tensor<{size}xf32>)
      outs(%empty : {wide}) {{
  ^bb0(%a: f32, %sum: f32, %g: f32, %_: f32):
    %mean = arith.divf %sum, %count : f32
    %factor = math.rsqrt %mean : f32
    %unit = arith.mulf %a, %factor : f32
    %y = arith.mulf %unit, %g : f32
    linalg.yield %y : f32
  }} -> {wide}
  %low = tensor.extract_slice %normed[0, 0, 0] [%n, {heads}, {size // 2}] [1, 1, 1]
      : {wide} to {half}
  %high = tensor.extract_slice %normed[0, 0, {size // 2}] [%n, {heads}, {size // 2}] [1, 1, 1]
      : {wide} to {half}
  %minus = arith.negf %high : {half}
  %turned = tensor.concat dim(2) %minus, %low : ({half}, {half}) -> {wide}
  %no_rows = tensor.empty(%n) : {rows}
  %result = linalg.generic {{indexing_maps = [#all, #all, #by_token, #by_token, #all],
      iterator_types = [{_PARALLEL}]}}
      ins(%normed, %turned, %cos, %sin : {wide}, {wide}, {table}, {table})
      outs(%no_rows : {rows}) {{
  ^bb0(%a: f32, %b: f32, %c: f32, %s: f32, %_: {dtype}):
    %along = arith.mulf %a, %c : f32
    %y = math.fma %b, %s, %along : f32
    %rounded = arith.truncf %y : f32 to {dtype}
    linalg.yield %rounded : {dtype}
  }} -> {rows}
  return %result : {rows}
}}"""


def with_norm_and_rope(config):
    """The entries `store` and `attention`, which first norm and turn their keys and queries."""
    text = kvq.emit(config, "cpu", "graph")
    helpers = ""
    for entry, name in (("store", "key"), ("attention", "query")):
        header = re.search(rf"func\.func @{entry}\((%arg0: (tensor<\?x(\d+)x(\d+)x\w+>)).*\n", text)
        rows, heads, size = header[2], int(header[3]), int(header[4])
        types = f"tensor<{size}xf32>", *[f"tensor<?x{size}xf32>"] * 2
        added = "".join(
            f'%{each}: {type_} {{kvq.name = "{name}_{each}"}}, '
            for each, type_ in zip(("gain", "cos", "sin"), types, strict=True)
        )
        call = f"%arg0 = func.call @turn_{name}(%given, %gain, %cos, %sin)"
        call += f" : ({rows}, {', '.join(types)}) -> {rows}\n"
        text = text.replace(header[0], header[0].replace("%arg0", added + "%given") + call)
        helpers += _norm_and_rope(f"turn_{name}", heads, size, config.dtype)
    return _MAPS + text.replace("module {", "module {" + helpers)


def add_tables(batch):
    """Adds the inputs of `with_norm_and_rope`, and gives the batch that its ops then see."""
    rng, seen = np.random.default_rng(0), dict(batch)
    for name in ("key", "query"):
        x = batch[name].astype(np.float64)
        tokens, _, size = x.shape
        angles = np.tile(rng.uniform(0, 7, (tokens, size // 2)), 2)
        tables = {"gain": rng.uniform(0.5, 2, size), "cos": np.cos(angles), "sin": np.sin(angles)}
        batch |= {f"{name}_{each}": table.astype(np.float32) for each, table in tables.items()}
        x = x / np.sqrt((x * x).mean(2, keepdims=True)) * tables["gain"]
        low, high = np.split(x, 2, 2)
        x = x * tables["cos"][:, None] + np.concatenate([-high, low], 2) * tables["sin"][:, None]
        seen[name] = x.astype(batch[name].dtype)
    return seen


CONFIG = kvq.Config("turboquant_4bit_nc", "soa", 64, 8, 2, 16)
_TYPES = f"""
!cache = !kvq.cache<{CONFIG.format}, block_size = 16, kv_heads = 2, head_dim = 64>
!kv = tensor<?x2x64xbf16>
!q = tensor<?x8x64xbf16>
!lse = tensor<?x8xf32>
!slots = tensor<?xi64>
!table = tensor<?x?xi32>
!lens = tensor<?xi32>
"""
_STORE = "rotate_key : (!kv, !kv, !cache, !slots) -> !cache"
_ATTEND = "rotate_query : (!q, !cache, !table, !lens) -> !q"
_INDICES = "%slots: !slots, %table: !table, %lens: !lens"

# One token for each sequence, as a projection leaves it.
FUSED_QKV = f"""{_TYPES}
func.func @step(%cache: !cache, %qkv: tensor<?x768xbf16> {{kvq.name = "qkv"}}, {_INDICES})
    -> (!cache, !q) {{
  %c0 = arith.constant 0 : index
  %n = tensor.dim %qkv, %c0 : tensor<?x768xbf16>
  %flat = tensor.extract_slice %qkv[0, 0] [%n, 512] [1, 1]
      : tensor<?x768xbf16> to tensor<?x512xbf16>
  %q = tensor.expand_shape %flat [[0], [1, 2]] output_shape [%n, 8, 64]
      : tensor<?x512xbf16> into !q
  %heads = tensor.expand_shape %qkv [[0], [1, 2]] output_shape [%n, 12, 64]
      : tensor<?x768xbf16> into tensor<?x12x64xbf16>
  %k = tensor.extract_slice %heads[0, 8, 0] [%n, 2, 64] [1, 2, 1] : tensor<?x12x64xbf16> to !kv
  %v = tensor.extract_slice %heads[0, 9, 0] [%n, 2, 64] [1, 2, 1] : tensor<?x12x64xbf16> to !kv
  %new = kvq.store %k, %v into %cache[%slots] {_STORE}
  %output = kvq.paged_attention %q, %new[%table, %lens] {_ATTEND}
  return %new, %output : !cache, !q
}}"""

SINKS = np.linspace(-1, 6, 8, dtype=np.float32)
CONSTANT_SINKS = f"""{_TYPES}
func.func @step(%cache: !cache, %q: !q, %table: !table, %lens: !lens) -> !q {{
  %sinks = arith.constant dense<{SINKS.tolist()}> : tensor<8xf32>
  %output = kvq.paged_attention %q, %cache[%table, %lens] sinks(%sinks) rotate_query
      : (!q, !cache, !table, !lens, tensor<8xf32>) -> !q
  return %output : !q
}}"""

LAYERS = 4
# Each layer's output is the next one's query, and odd layers swap keys and values.
STACK_IN_A_LOOP = f"""{_TYPES}
!stack = tensor<{LAYERS}x?x16x2x70xi8>
!bytes = tensor<?x16x2x70xi8>
func.func @step(%stack: !stack {{kvq.name = "stack"}}, %key: !kv {{kvq.name = "key"}},
                %value: !kv {{kvq.name = "value"}}, %query: !q {{kvq.name = "query"}}, {_INDICES})
    -> (!stack {{kvq.name = "stack"}}, !q) {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %layers = arith.constant {LAYERS} : index
  %blocks = tensor.dim %stack, %c1 : !stack
  %last:4 = scf.for %i = %c0 to %layers step %c1
      iter_args(%all = %stack, %q = %query, %k = %key, %v = %value) -> (!stack, !q, !kv, !kv) {{
    %bytes = tensor.extract_slice %all[%i, 0, 0, 0, 0] [1, %blocks, 16, 2, 70] [1, 1, 1, 1, 1]
        : !stack to !bytes
    %cache = kvq.view_as_cache %bytes : !bytes -> !cache
    %new = kvq.store %k, %v into %cache[%slots] {_STORE}
    %output = kvq.paged_attention %q, %new[%table, %lens] {_ATTEND}
    %written = kvq.view_as_bytes %new : !cache -> !bytes
    %next = tensor.insert_slice %written
        into %all[%i, 0, 0, 0, 0] [1, %blocks, 16, 2, 70] [1, 1, 1, 1, 1] : !bytes into !stack
    scf.yield %next, %output, %v, %k : !stack, !q, !kv, !kv
  }}
  return %last#0, %last#1 : !stack, !q
}}"""

TWO_PARTS_MERGED = f"""{_TYPES}
func.func @step(%cache: !cache, %q: !q, %table: !table, %lens: !lens, %rest: !table, %more: !lens)
    -> !q {{
  %a, %a_lse = kvq.paged_attention %q, %cache[%table, %lens] rotate_query
      : (!q, !cache, !table, !lens) -> (!q, !lse)
  %b, %b_lse = kvq.paged_attention %q, %cache[%rest, %more] rotate_query
      : (!q, !cache, !table, !lens) -> (!q, !lse)
  %output, %lse = kvq.merge_attention (%a, %a_lse), (%b, %b_lse) : !q, !lse
  return %output : !q
}}"""

READ_AND_WRITE = f"""{_TYPES}
!keys = !kvq.quantized<?x2x64, #kvq.codebook<bits = 4, norm = folded>>
!values = !kvq.quantized<?x2x64, #kvq.uniform<bits = 4>>
func.func @read(%cache: !cache, %slots: !slots) -> (!keys, !values) {{
  %k, %v = kvq.cache_read %cache[%slots] : (!cache, !slots) -> (!keys, !values)
  return %k, %v : !keys, !values
}}
func.func @write(%k: !keys, %v: !values, %cache: !cache, %slots: !slots) -> !cache {{
  %new = kvq.cache_write %k, %v into %cache[%slots] : (!keys, !values, !cache, !slots) -> !cache
  return %new : !cache
}}"""
