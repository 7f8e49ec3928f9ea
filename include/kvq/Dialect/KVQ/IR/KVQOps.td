#ifndef KVQ_DIALECT_KVQ_IR_KVQOPS_TD
#define KVQ_DIALECT_KVQ_IR_KVQOPS_TD

include "kvq/Dialect/KVQ/IR/KVQTypes.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

// Ops whose operands must agree in a dynamic extent are free of effects, but
// may not be speculated.
class KVQ_Op<string mnemonic, list<Trait> traits>
    : Op<KVQ_Dialect, mnemonic, traits> {
  let hasVerifier = 1;
}

// Names the dimensions for the docs and for errors; the verifiers check them.
class KVQ_Shaped<Type type, string shape>
    : Type<type.predicate, type.summary # ", " # shape, type.cppType>;

def KVQ_Rows : TensorRankOf<[BF16, F16, F32], [3]>;
def KVQ_Lse : TensorRankOf<[F32], [2]>;
def KVQ_Slots : TensorRankOf<[I64], [1]>;
def KVQ_Parameters : Variadic<AnyTypeOf<[RankedTensorOf<[F16, F32, I32]>,
                                         KVQ_CacheType]>>;
def KVQ_Capture : TensorRankOf<[I8, I32, I64, BF16, F16, F32], [1, 2, 3, 4]>;
def KVQ_Storage : TensorRankOf<[I8], [4]>;

def KVQ_RotateOp : KVQ_Op<"rotate", [Pure]> {
  let summary = "Rotates each row";
  let description = [{
    `result[t, h] = R · input[t, h]`, or `Rᵀ · input[t, h]` with `inverse`,
    computed in f32 and rounded to the result's type.

    A rotation and its inverse fold away when the value between them is f32 and
    the final type is the original one.

    ```mlir
    func.func @rotate(%key: tensor<?x4x128xbf16>) -> tensor<?x4x128xf32> {
      %rotated = kvq.rotate %key by(#kvq.hadamard)
          : tensor<?x4x128xbf16> -> tensor<?x4x128xf32>
      return %rotated : tensor<?x4x128xf32>
    }
    ```
  }];
  let arguments = (ins KVQ_Shaped<KVQ_Rows, "[tokens, heads, D]">:$input,
    KVQ_RotationAttrInterface:$rotation, UnitAttr:$inverse);
  let results = (outs KVQ_Shaped<KVQ_Rows, "[tokens, heads, D]">:$result);
  let assemblyFormat = [{
    $input `by` `(` $rotation `)` oilist(`inverse` $inverse) attr-dict
    `:` type($input) `->` type($result)
  }];
  let hasFolder = 1;
}

def KVQ_QuantizeOp : KVQ_Op<"quantize", [Pure]> {
  let summary = "Encodes each row";
  let description = [{
    `result[t, h] = encode(f32(input[t, h]))`, by the result's encoding.

    ```mlir
    !codes = !kvq.quantized<?x4x128, #kvq.mxfp4>
    func.func @quantize(%value: tensor<?x4x128xbf16>) -> !codes {
      %codes = kvq.quantize %value : tensor<?x4x128xbf16> -> !codes
      return %codes : !codes
    }
    ```
  }];
  let arguments = (ins KVQ_Shaped<KVQ_Rows, "[tokens, heads, D]">:$input);
  let results = (outs KVQ_Shaped<KVQ_QuantizedType, "[tokens, heads, D]">:$result);
  let assemblyFormat =
    "$input attr-dict `:` type($input) `->` qualified(type($result))";
}

def KVQ_DequantizeOp : KVQ_Op<"dequantize", [Pure]> {
  let summary = "Decodes each row";
  let description = [{
    `result[t, h, d] = level[code[t, h, d]] · scale + offset`, where the
    encoding gives the levels and derives scale and offset from the row's
    fields. `#kvq.qjl` adds its sketch. No rotation is undone.

    ```mlir
    !codes = !kvq.quantized<?x4x128, #kvq.mxfp4>
    func.func @dequantize(%codes: !codes) -> tensor<?x4x128xf32> {
      %value = kvq.dequantize %codes : !codes -> tensor<?x4x128xf32>
      return %value : tensor<?x4x128xf32>
    }
    ```
  }];
  let arguments = (ins KVQ_Shaped<KVQ_QuantizedType, "[tokens, heads, D]">:$input);
  let results = (outs KVQ_Shaped<KVQ_Rows, "[tokens, heads, D]">:$result);
  let assemblyFormat =
    "$input attr-dict `:` qualified(type($input)) `->` type($result)";
}

def KVQ_CacheWriteOp : KVQ_Op<"cache_write",
    [NoMemoryEffect, AllTypesMatch<["cache", "result"]>]> {
  let summary = "Puts quantized keys and values into their slots";
  let description = [{
    With `s = slot_mapping[t]`, `result[s / BS, s mod BS] = (key[t], value[t])`.
    Every other byte is that of `cache`. A slot that is negative or beyond the
    cache writes nothing. If tokens share a slot, its bytes are unspecified.

    ```mlir
    !cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                        block_size = 32, kv_heads = 4, head_dim = 128>
    !codes = !kvq.quantized<?x4x128, #kvq.mxfp4>
    func.func @write(%key: !codes, %value: !codes, %cache: !cache,
                     %slots: tensor<?xi64>) -> !cache {
      %new = kvq.cache_write %key, %value into %cache[%slots]
          : (!codes, !codes, !cache, tensor<?xi64>) -> !cache
      return %new : !cache
    }
    ```
  }];
  let arguments = (ins
    KVQ_Shaped<KVQ_QuantizedType, "[tokens, Hk, D]">:$key,
    KVQ_Shaped<KVQ_QuantizedType, "[tokens, Hk, Dv]">:$value,
    KVQ_CacheType:$cache,
    KVQ_Shaped<KVQ_Slots, "[tokens]">:$slot_mapping);
  let results = (outs KVQ_CacheType:$result);
  let assemblyFormat = [{
    $key `,` $value `into` $cache `[` $slot_mapping `]` attr-dict
    `:` functional-type(operands, results)
  }];
}

def KVQ_StoreOp : KVQ_Op<"store",
    [NoMemoryEffect, AllTypesMatch<["cache", "result"]>]> {
  let summary = "Rotates, quantizes and writes in one step";
  let description = [{
    `result = cache_write(quantize(k), quantize(v), cache, slot_mapping)`.
    With `rotate_key`, k is the f32 rotation of `key` by the format's key
    rotation; without, k is `key`. `rotate_value` does the same for v.
    `parameters` are those that the format declares.

    This op and `kvq.load` take any format. `kvq.cache_write` and
    `kvq.cache_read` take none with parts or parameters.

    ```mlir
    !cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                        block_size = 32, kv_heads = 4, head_dim = 128>
    !rows = tensor<?x4x128xbf16>
    func.func @store(%key: !rows, %value: !rows, %cache: !cache,
                     %slots: tensor<?xi64>) -> !cache {
      %new = kvq.store %key, %value into %cache[%slots] rotate_key
          : (!rows, !rows, !cache, tensor<?xi64>) -> !cache
      return %new : !cache
    }
    ```
  }];
  let arguments = (ins
    KVQ_Shaped<KVQ_Rows, "[tokens, Hk, D]">:$key,
    KVQ_Shaped<KVQ_Rows, "[tokens, Hk, Dv]">:$value,
    KVQ_CacheType:$cache,
    KVQ_Shaped<KVQ_Slots, "[tokens]">:$slot_mapping,
    KVQ_Parameters:$parameters,
    UnitAttr:$rotate_key,
    UnitAttr:$rotate_value);
  let results = (outs KVQ_CacheType:$result);
  let assemblyFormat = [{
    $key `,` $value `into` $cache `[` $slot_mapping `]`
    oilist(`parameters` `(` $parameters `)`
         | `rotate_key` $rotate_key
         | `rotate_value` $rotate_value) attr-dict
    `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    Value getRows(Side side) { return side == Side::Key ? getKey() : getValue(); }
    bool rotates(Side side) {
      return side == Side::Key ? getRotateKey() : getRotateValue();
    }
  }];
}

def KVQ_CacheReadOp : KVQ_Op<"cache_read", [Pure]> {
  let summary = "Takes quantized keys and values from their slots";
  let description = [{
    With `s = slot_mapping[t]`, `(key[t], value[t]) = cache[s / BS, s mod BS]`.
    A slot that is negative or beyond the cache reads as zero bytes, which
    decode to zeros.

    ```mlir
    !cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                        block_size = 32, kv_heads = 4, head_dim = 128>
    !codes = !kvq.quantized<?x4x128, #kvq.mxfp4>
    func.func @read(%cache: !cache, %slots: tensor<?xi64>) -> (!codes, !codes) {
      %key, %value = kvq.cache_read %cache[%slots]
          : (!cache, tensor<?xi64>) -> (!codes, !codes)
      return %key, %value : !codes, !codes
    }
    ```
  }];
  let arguments = (ins KVQ_CacheType:$cache,
    KVQ_Shaped<KVQ_Slots, "[tokens]">:$slot_mapping);
  let results = (outs
    KVQ_Shaped<KVQ_QuantizedType, "[tokens, Hk, D]">:$key,
    KVQ_Shaped<KVQ_QuantizedType, "[tokens, Hk, Dv]">:$value);
  let assemblyFormat = [{
    $cache `[` $slot_mapping `]` attr-dict `:` functional-type(operands, results)
  }];
}

def KVQ_LoadOp : KVQ_Op<"load", [Pure]> {
  let summary = "Reads, decodes and rotates back in one step";
  let description = [{
    The counterpart of `kvq.store`: each row of `cache_read(cache, slot_mapping)`
    is dequantized to f32, rotated back by the format's rotation for its side,
    if there is one, restored by the format's `parameters`, and rounded to
    the result's type. A negative slot gives zeros, and a slot beyond the cache
    gives NaN.

    ```mlir
    !cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                        block_size = 32, kv_heads = 4, head_dim = 128>
    !rows = tensor<?x4x128xbf16>
    func.func @load(%cache: !cache, %slots: tensor<?xi64>) -> (!rows, !rows) {
      %key, %value = kvq.load %cache[%slots]
          : (!cache, tensor<?xi64>) -> (!rows, !rows)
      return %key, %value : !rows, !rows
    }
    ```
  }];
  let arguments = (ins KVQ_CacheType:$cache,
    KVQ_Shaped<KVQ_Slots, "[tokens]">:$slot_mapping, KVQ_Parameters:$parameters);
  let results = (outs
    KVQ_Shaped<KVQ_Rows, "[tokens, Hk, D]">:$key,
    KVQ_Shaped<KVQ_Rows, "[tokens, Hk, Dv]">:$value);
  let assemblyFormat = [{
    $cache `[` $slot_mapping `]` (`parameters` `(` $parameters^ `)`)? attr-dict
    `:` functional-type(operands, results)
  }];
}

def KVQ_PagedAttentionOp : KVQ_Op<"paged_attention",
    [NoMemoryEffect, AttrSizedOperandSegments, IsolatedFromAbove]> {
  let summary = "Attends to each sequence's cached tokens";
  let description = [{
    Token t of sequence s is at position `t mod BS` of block
    `block_table[s, t / BS]`. With k and v its decoded rows for KV head `h / G`,
    and over the tokens that query row r sees:

    ```text
    logit[t]     = scale · q[r, h] · k[t]
    logit[t]     = soft_cap · tanh(logit[t] / soft_cap)    with soft_cap
    logit[t]     = score(logit[t], s, h, r, position, t)   with score
    lse[r, h]    = ln(exp(sinks[h]) + Σ exp(logit[t]))
    output[r, h] = Σ exp(logit[t] − lse[r, h]) · v[t]
    ```

    With `rotate_query`, q is the f32 rotation of `query` by the format's key
    rotation; without, q is `query`. With `unrotate_output`, v is rotated back by
    the format's value rotation. `scale` defaults to 1/√D, and a sink to −∞. The
    `lse` result is optional. `parameters` are those that the format declares.

    Sequence s owns row s. With `query_start_loc`, it owns the rows from
    `query_start_loc[s]` up to `query_start_loc[s + 1]`. Row i of its m has the
    position `seq_lens[s] − m + i`. It sees the tokens up to that one, and with
    `window` only the last `window` of those. With `lookahead` it also sees that
    many later tokens of its sequence, unless its position is negative.
    `max_query_len`, from 1 to 2^20, goes with `query_start_loc`. Rows that no
    sequence owns get output 0 and lse −∞.

    A `score` region changes the logit of each token that a row sees. It takes
    the f32 logit; the sequence, query head, row, position and token as i32; and
    the tensors in `captures`, which `kvq.lookup` reads. A result of −∞ hides the
    token, NaNs and all, but saves no work. The region may hold `arith` ops, and
    `math.absf`, `absi`, `exp`, `fma`, `log`, `sqrt` and `tanh`.

    With `chunk`, a sequence's last m tokens are its rows of `chunk_key` and
    `chunk_value`, unquantized, and only the tokens before them come from the
    cache. They are in the bases of `query` and of `output`.

    A `latent` format's k is v followed by the stored key, in the cache and in the
    chunk. So the query's first channels are in the basis of `output`.

    With no `seq_lens`, attention is sparse. `block_table[r]` then lists the slots
    of the tokens that row r sees, and a negative one is padding. To a score
    region, each list is a sequence. It takes no `query_start_loc`, `window` or
    `lookahead`, and no format with `rope` or raw tokens.

    A sequence has NaN as the output and lse of all its rows if its length is
    negative, if its table cannot hold its cached tokens, or if its rows
    descend, leave the query or are more than `max_query_len`. A row is NaN if it
    sees a token in a block outside the cache, or a NaN in a key or value.
    Other sequences are unchanged, unless descending starts make two share a row.
    A block that no row sees is never read, nor its table entry followed.
    A row that sees no token gives output 0 and the sink as its lse.

    ```mlir
    !cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                        block_size = 32, kv_heads = 4, head_dim = 128>
    !rows = tensor<?x24x128xbf16>
    func.func @attend(%query: !rows, %cache: !cache, %table: tensor<?x?xi32>,
                      %lens: tensor<?xi32>) -> (!rows, tensor<?x24xf32>) {
      %output, %lse = kvq.paged_attention %query, %cache[%table, %lens]
          rotate_query scale(0.125)
          : (!rows, !cache, tensor<?x?xi32>, tensor<?xi32>)
          -> (!rows, tensor<?x24xf32>)
      return %output, %lse : !rows, tensor<?x24xf32>
    }
    func.func @verify(%query: !rows, %cache: !cache, %table: tensor<?x?xi32>,
                      %lens: tensor<?xi32>, %starts: tensor<?xi32>,
                      %sinks: tensor<24xf32>) -> !rows {
      %output = kvq.paged_attention %query, %cache[%table, %lens]
          query_start_loc(%starts) max_query_len(4) sinks(%sinks)
          rotate_query window(128) soft_cap(50.0)
          : (!rows, !cache, tensor<?x?xi32>, tensor<?xi32>, tensor<?xi32>,
             tensor<24xf32>) -> !rows
      return %output : !rows
    }
    !raw = tensor<?x4x128xbf16>
    func.func @prefill(%query: !rows, %cache: !cache, %table: tensor<?x?xi32>,
                       %lens: tensor<?xi32>, %starts: tensor<?xi32>,
                       %key: !raw, %value: !raw) -> !rows {
      %output = kvq.paged_attention %query, %cache[%table, %lens]
          query_start_loc(%starts) max_query_len(8192) chunk(%key, %value)
          rotate_query
          : (!rows, !cache, tensor<?x?xi32>, tensor<?xi32>, tensor<?xi32>,
             !raw, !raw) -> !rows
      return %output : !rows
    }
    func.func @sparse(%query: !rows, %cache: !cache, %slots: tensor<?x?xi32>) -> !rows {
      %output = kvq.paged_attention %query, %cache[%slots] rotate_query
          : (!rows, !cache, tensor<?x?xi32>) -> !rows
      return %output : !rows
    }
    func.func @alibi(%query: !rows, %cache: !cache, %table: tensor<?x?xi32>,
                     %lens: tensor<?xi32>, %slopes: tensor<24xf32>) -> !rows {
      %output = kvq.paged_attention %query, %cache[%table, %lens]
          captures(%slopes) rotate_query
          : (!rows, !cache, tensor<?x?xi32>, tensor<?xi32>, tensor<24xf32>)
          -> !rows score {
      ^bb0(%logit: f32, %sequence: i32, %head: i32, %row: i32, %position: i32,
           %token: i32, %by_head: tensor<24xf32>):
        %slope = kvq.lookup %by_head[%head] : tensor<24xf32>
        %steps = arith.subi %token, %position : i32
        %distance = arith.sitofp %steps : i32 to f32
        %biased = math.fma %slope, %distance, %logit : f32
        kvq.yield %biased
      }
      return %output : !rows
    }
    ```
  }];
  let arguments = (ins
    KVQ_Shaped<KVQ_Rows, "[rows, Hq, D]">:$query,
    KVQ_CacheType:$cache,
    KVQ_Shaped<TensorRankOf<[I32], [2]>, "[batch, table width]">:$block_table,
    Optional<KVQ_Shaped<TensorRankOf<[I32], [1]>, "[batch]">>:$seq_lens,
    Optional<KVQ_Shaped<TensorRankOf<[I32], [1]>, "[batch + 1]">>:$query_start_loc,
    Optional<KVQ_Shaped<TensorRankOf<[F32], [1]>, "[Hq]">>:$sinks,
    Optional<KVQ_Shaped<KVQ_Rows, "[rows, Hk, D]">>:$chunk_key,
    Optional<KVQ_Shaped<KVQ_Rows, "[rows, Hk, Dv]">>:$chunk_value,
    KVQ_Parameters:$parameters,
    Variadic<KVQ_Capture>:$captures,
    UnitAttr:$rotate_query,
    UnitAttr:$unrotate_output,
    OptionalAttr<F64Attr>:$scale,
    OptionalAttr<I64Attr>:$max_query_len,
    OptionalAttr<I64Attr>:$window,
    OptionalAttr<F32Attr>:$soft_cap,
    OptionalAttr<I64Attr>:$lookahead);
  let results = (outs
    KVQ_Shaped<KVQ_Rows, "[rows, Hq, Dv]">:$output,
    Optional<KVQ_Shaped<KVQ_Lse, "[rows, Hq]">>:$lse);
  let regions = (region VariadicRegion<SizedRegion<1>>:$scores);
  let hasRegionVerifier = 1;
  let useCustomPropertiesEncoding = 1;
  let assemblyFormat = [{
    $query `,` $cache `[` $block_table (`,` $seq_lens^)? `]`
    oilist(`query_start_loc` `(` $query_start_loc `)`
         | `max_query_len` `(` $max_query_len `)`
         | `sinks` `(` $sinks `)`
         | `chunk` `(` $chunk_key `,` $chunk_value `)`
         | `parameters` `(` $parameters `)`
         | `captures` `(` $captures `)`
         | `rotate_query` $rotate_query
         | `unrotate_output` $unrotate_output
         | `scale` `(` $scale `)`
         | `window` `(` $window `)`
         | `lookahead` `(` $lookahead `)`
         | `soft_cap` `(` $soft_cap `)`) attr-dict
    `:` functional-type(operands, results) (`score` $scores^)?
  }];
  let extraClassDeclaration = [{
    /// `scale`, or its default.
    double getSoftmaxScale();
    bool isSparse() { return !getSeqLens(); }
    /// Null without a score region.
    Block *getScore() {
      return getScores().empty() ? nullptr : &getScores().front().front();
    }
    /// Whether the op applies the rotation of the keys, or of the values.
    bool rotates(Side side) {
      return side == Side::Key ? getRotateQuery() : getUnrotateOutput();
    }
  }];
}

def KVQ_MapRowsOp : KVQ_Op<"map_rows", [Pure, IsolatedFromAbove]> {
  let summary = "Computes each element of rows, as RoPE or a norm does";
  let description = [{
    `result[t, h, d] = body(input[t, h, d], t, h, d)`, rounded to the result's
    type. The body takes the element as f32; the token, head and channel as i32;
    and the tensors in `captures`. It holds what a score region may, and
    `kvq.row_sum`.

    With `fused`, a GPU computes the rows within the kernels of their one user, if
    that takes them as a store's keys or values or as attention's query, and they
    have the input's type. `--kvq-fuse-rows` makes these ops from linalg.

    ```mlir
    !rows = tensor<?x4x128xbf16>
    func.func @rms_norm(%key: !rows, %gains: tensor<128xf32>) -> !rows {
      %normed = kvq.map_rows %key captures(%gains)
          : (!rows, tensor<128xf32>) -> !rows {
      ^bb0(%x: f32, %token: i32, %head: i32, %channel: i32, %gain: tensor<128xf32>):
        %square = arith.mulf %x, %x : f32
        %sum = kvq.row_sum %square
        %count = arith.constant 128.0 : f32
        %mean = arith.divf %sum, %count : f32
        %root = math.sqrt %mean : f32
        %unit = arith.divf %x, %root : f32
        %g = kvq.lookup %gain[%channel] : tensor<128xf32>
        %y = arith.mulf %unit, %g : f32
        kvq.yield %y
      }
      return %normed : !rows
    }
    ```
  }];
  let arguments = (ins KVQ_Shaped<KVQ_Rows, "[tokens, heads, D]">:$input,
    Variadic<KVQ_Capture>:$captures, UnitAttr:$fused);
  let results = (outs KVQ_Shaped<KVQ_Rows, "[tokens, heads, D]">:$result);
  let regions = (region SizedRegion<1>:$body);
  let hasRegionVerifier = 1;
  let assemblyFormat = [{
    $input oilist(`captures` `(` $captures `)` | `fused` $fused) attr-dict
    `:` functional-type(operands, results) $body
  }];
  let extraClassDeclaration = [{
    enum Argument : uint8_t { Element, Token, Head, Channel, FirstCapture };
    /// Whether its user could compute its rows.
    bool canFuse();
    /// The op whose `rows` are computed by their user, or null.
    static MapRowsOp fusedInto(Value rows);
  }];
}

def KVQ_RowSumOp : KVQ_Op<"row_sum", [Pure, HasParent<"MapRowsOp">]> {
  let summary = "Sums a value over a row's channels, in kvq.map_rows";
  let arguments = (ins F32:$term);
  let results = (outs F32:$result);
  let hasVerifier = 0;
  let assemblyFormat = "$term attr-dict";
}

def KVQ_LookupOp : KVQ_Op<"lookup", [NoMemoryEffect,
    TypesMatchWith<"the result is an element of the tensor", "tensor", "result",
                   "::mlir::getElementTypeOrSelf($_self)">]> {
  let summary = "Reads a captured tensor in a region";
  let description = [{
    An index outside the tensor makes the region's result NaN, whatever becomes
    of the element on its way there. So clamp an index that a `select` would
    discard.
  }];
  let arguments = (ins KVQ_Capture:$tensor, Variadic<I32>:$indices);
  let results = (outs AnyType:$result);
  let assemblyFormat = "$tensor `[` $indices `]` attr-dict `:` type($tensor)";
}

def KVQ_YieldOp : KVQ_Op<"yield", [Pure, Terminator]> {
  let summary = "Ends a region with the new logit or element";
  let arguments = (ins F32:$logit);
  let assemblyFormat = "$logit attr-dict";
}

def KVQ_MergeAttentionOp : KVQ_Op<"merge_attention", [NoMemoryEffect,
    AllTypesMatch<["lhs", "rhs", "output"]>,
    AllTypesMatch<["lhs_lse", "rhs_lse", "lse"]>]> {
  let summary = "Combines attention over two disjoint sets of tokens";
  let description = [{
    ```text
    lse    = ln(exp(lhs_lse) + exp(rhs_lse))
    output = exp(lhs_lse − lse) · lhs + exp(rhs_lse − lse) · rhs
    ```

    A part whose lse is −∞, or +∞ as FlashAttention marks one, is empty, and its
    rows are ignored. Two empty parts give output 0 and lse −∞.

    ```mlir
    !rows = tensor<?x24x128xf32>
    !lse = tensor<?x24xf32>
    func.func @merge(%a: !rows, %a_lse: !lse, %b: !rows, %b_lse: !lse) -> !rows {
      %output, %lse = kvq.merge_attention (%a, %a_lse), (%b, %b_lse) : !rows, !lse
      return %output : !rows
    }
    ```
  }];
  let arguments = (ins
    KVQ_Shaped<KVQ_Rows, "[batch, Hq, D]">:$lhs,
    KVQ_Shaped<KVQ_Lse, "[batch, Hq]">:$lhs_lse,
    KVQ_Shaped<KVQ_Rows, "[batch, Hq, D]">:$rhs,
    KVQ_Shaped<KVQ_Lse, "[batch, Hq]">:$rhs_lse);
  let results = (outs
    KVQ_Shaped<KVQ_Rows, "[batch, Hq, D]">:$output,
    KVQ_Shaped<KVQ_Lse, "[batch, Hq]">:$lse);
  let assemblyFormat = [{
    ` ` `(` $lhs `,` $lhs_lse `)` `,` `(` $rhs `,` $rhs_lse `)` attr-dict
    `:` type($output) `,` type($lse)
  }];
}

def KVQ_ViewAsCacheOp : KVQ_Op<"view_as_cache", [Pure]> {
  let summary = "Gives bytes a format";
  let description = [{
    `bytes(result) = storage`. Nothing moves. It folds with a `view_as_bytes`
    of the same cache type.

    ```mlir
    !cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                        block_size = 32, kv_heads = 4, head_dim = 128>
    func.func @view(%bytes: tensor<?x32x4x136xi8>) -> !cache {
      %cache = kvq.view_as_cache %bytes : tensor<?x32x4x136xi8> -> !cache
      return %cache : !cache
    }
    ```
  }];
  let arguments = (ins KVQ_Shaped<KVQ_Storage, "[blocks, BS, Hk, slot]">:$storage);
  let results = (outs KVQ_CacheType:$result);
  let assemblyFormat =
    "$storage attr-dict `:` type($storage) `->` qualified(type($result))";
  let hasFolder = 1;
}

def KVQ_ViewAsBytesOp : KVQ_Op<"view_as_bytes", [Pure]> {
  let summary = "Gives a cache's bytes";
  let description = [{
    `result = bytes(cache)`. Nothing moves. It folds with a `view_as_cache` of
    the same tensor type.

    ```mlir
    !cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                        block_size = 32, kv_heads = 4, head_dim = 128>
    func.func @bytes(%cache: !cache) -> tensor<?x32x4x136xi8> {
      %bytes = kvq.view_as_bytes %cache : !cache -> tensor<?x32x4x136xi8>
      return %bytes : tensor<?x32x4x136xi8>
    }
    ```
  }];
  let arguments = (ins KVQ_CacheType:$cache);
  let results = (outs KVQ_Shaped<KVQ_Storage, "[blocks, BS, Hk, slot]">:$result);
  let assemblyFormat =
    "$cache attr-dict `:` qualified(type($cache)) `->` type($result)";
  let hasFolder = 1;
}

#endif // KVQ_DIALECT_KVQ_IR_KVQOPS_TD
