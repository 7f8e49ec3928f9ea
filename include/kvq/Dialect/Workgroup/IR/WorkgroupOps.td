#ifndef KVQ_DIALECT_WORKGROUP_IR_WORKGROUPOPS_TD
#define KVQ_DIALECT_WORKGROUP_IR_WORKGROUPOPS_TD

include "kvq/Dialect/Workgroup/IR/WorkgroupBase.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

// Most checks need the op's sweep or the ops that it follows from. So the
// kernel makes them, once each op is known to be well-formed.
class Wg_Op<string mnemonic, list<Trait> traits = []>
    : Op<Workgroup_Dialect, mnemonic, traits>;

// An op whose results print under the given names.
class Wg_NamingOp<string mnemonic, list<string> names, list<Trait> traits = []>
    : Wg_Op<mnemonic, !listconcat(traits,
          [DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>])> {
  let extraClassDefinition = [{
    void $cppClass::getAsmResultNames(::mlir::OpAsmSetValueNameFn setName) {
      const char *names[] = {"}] # !interleave(names, "\", \"") # [{"};
      for (auto [result, name] : ::llvm::zip((*this)->getResults(), names))
        setName(result, name);
    }
  }];
}

// An operand with an effect is an argument of the kernel, and no other is.
class Read<TypeConstraint type> : Arg<type, "", [MemRead]>;
class Written<TypeConstraint type> : Arg<type, "", [MemWrite]>;

def Wg_Floats : TensorRankOf<[BF16, F16, F32], [2, 3]>;
def Wg_Heads : TensorRankOf<[BF16, F16, F32], [3]>;
def Wg_Integers : TensorRankOf<[I32], [1]>;
def Wg_Encoded : AnyTypeOf<[KVQ_CacheType, KVQ_QuantizedType, Wg_Floats]>;
def Wg_Count : ConfinedAttr<I64Attr, [IntPositive, IntMaxValue<1073741824>]>;
def Wg_Index : DefaultValuedOptionalAttr<
    ConfinedAttr<I64Attr, [IntNonNegative, IntMaxValue<65536>]>, "0">;
def FloatTile : TileOf<[F32]>;

//===----------------------------------------------------------------------===//
// Kernels and their work
//===----------------------------------------------------------------------===//

def Wg_KernelOp : Wg_Op<"kernel", [Symbol, IsolatedFromAbove, SingleBlock,
    NoTerminator, ParentOneOf<["::mlir::gpu::GPUModuleOp", "::mlir::ModuleOp"]>,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmBlockArgumentNames"]>]> {
  let summary = "One launch";
  let description = [{
    Takes tensors of the graph op that names it, each by its role in that op.
    Its body has one op that says what the grid is: `for_each_row_tile`,
    `for_each_split`, `segments` or `merge`.

    A GPU's kernels are in a `gpu.module`, and the cpu's beside the functions.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, StrArrayAttr:$roles);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$sym_name `of` $roles attr-dict-with-keyword $region";
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// The op that says what the grid is.
    Operation *getGrid();
    bool isForGpu() { return isa<gpu::GPUModuleOp>((*this)->getParentOp()); }
  }];
}

def Wg_ForEachRowTileOp : Wg_Op<"for_each_row_tile", [RecursiveMemoryEffects,
    SingleBlock, NoTerminator, HasParent<"KernelOp">,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmBlockArgumentNames"]>]> {
  let summary = "Runs its body on all rows, a tile at a time";
  let description = [{
    There are `heads` rows for each index of the first dimension of `tokens`.
    The body takes a `!kvq_wg.rows`. Stores leave out its rows past the last.
  }];
  let arguments = (ins Read<AnyTypeOf<[Non0RankedTensorOf<[AnyType]>, KVQ_QuantizedType]>>:$tokens,
                       Wg_Count:$heads);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    `of` $tokens `heads` `(` $heads `)` attr-dict `:` type($tokens) $region
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    TypedValue<RowsType> getRows() {
      return cast<TypedValue<RowsType>>(getBody()->getArgument(0));
    }
  }];
}

def Wg_BatchOp : Wg_NamingOp<"batch", ["batch"],
    [AttrSizedOperandSegments, HasParent<"KernelOp">]> {
  let summary = "What the kernels of one attention op agree on";
  let description = [{
    The operands and the first three attributes are those of
    `kvq.paged_attention`, with three of its format's parameters. Only a GPU's
    has a `lowering`.
  }];
  let arguments = (ins
    Read<Wg_Heads>:$query, Read<KVQ_CacheType>:$cache,
    Read<TensorRankOf<[I32], [2]>>:$block_table, Read<Optional<Wg_Integers>>:$seq_lens,
    Read<Optional<Wg_Integers>>:$query_start_loc,
    Read<Optional<Wg_Heads>>:$chunk_key, Read<Optional<Wg_Heads>>:$chunk_value,
    Read<Optional<TensorRankOf<[F16], [2]>>>:$rope_table,
    Read<Optional<KVQ_CacheType>>:$raw_cache,
    Read<Optional<TensorRankOf<[I32], [2]>>>:$raw_slots,
    OptionalAttr<Wg_Count>:$max_query_len, OptionalAttr<Wg_Count>:$window,
    OptionalAttr<Wg_Count>:$lookahead,
    OptionalAttr<Tile_LoweringAttr>:$lowering, DictionaryAttr:$schedules);
  let results = (outs Wg_BatchType:$result);
  let assemblyFormat = [{
    $query `,` $cache `[` $block_table (`,` $seq_lens^)? `]`
    oilist(`query_start_loc` `(` $query_start_loc `)`
         | `max_query_len` `(` $max_query_len `)`
         | `chunk` `(` $chunk_key `,` $chunk_value `)`
         | `rope` `(` $rope_table `)`
         | `raw` `(` $raw_cache `,` $raw_slots `)`
         | `window` `(` $window `)`
         | `lookahead` `(` $lookahead `)`)
    (`lowering` `(` qualified($lowering)^ `)`)? `schedules` $schedules attr-dict
    `:` type(operands)
  }];
  let hasVerifier = 1;
}

def Wg_SegmentsOp : Wg_Op<"segments",
    [MemoryEffects<[MemWrite]>, HasParent<"KernelOp">]> {
  let summary = "Cuts each sequence's query rows into segments, for each sweep";
  let arguments = (ins Wg_BatchType:$batch);
  let assemblyFormat = "`of` $batch attr-dict";
}

def Wg_ForEachSplitOp : Wg_Op<"for_each_split", [RecursiveMemoryEffects,
    SingleBlock, NoTerminator, HasParent<"KernelOp">,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmBlockArgumentNames"]>]> {
  let summary = "Runs its body on all of a sweep's work, a split at a time";
  let description = [{
    The body takes the split, its first token and the end of its tokens. There
    is at least one, and the first is a multiple of the schedule's step.
  }];
  let arguments = (ins StrAttr:$sweep, Wg_BatchType:$batch);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$sweep `of` $batch attr-dict-with-keyword $region";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    Value getSplit() { return getBody()->getArgument(0); }
    Value getBegin() { return getBody()->getArgument(1); }
    Value getEnd() { return getBody()->getArgument(2); }
  }];
}

def Wg_MergeOp : Wg_Op<"merge",
    [AttrSizedOperandSegments, HasParent<"KernelOp">]> {
  let summary = "Combines what all splits wrote for each query";
  let arguments = (ins Wg_BatchType:$batch,
    Read<Optional<TensorRankOf<[F32], [1]>>>:$sinks,
    Written<Optional<Wg_Heads>>:$output,
    Written<Optional<TensorRankOf<[F32], [2]>>>:$lse);
  let assemblyFormat = [{
    $batch oilist(`sinks` `(` $sinks `:` type($sinks) `)`
                | `output` `(` $output `:` type($output) `)`
                | `lse` `(` $lse `:` type($lse) `)`) attr-dict
  }];
}

//===----------------------------------------------------------------------===//
// Rows
//===----------------------------------------------------------------------===//

def Wg_QueriesOp : Wg_NamingOp<"queries", ["queries"], [NoMemoryEffect]> {
  let summary = "A split's rows of the query. Spare rows repeat the last";
  let arguments = (ins Wg_SplitType:$split);
  let results = (outs Wg_RowsType:$result);
  let assemblyFormat = "`of` $split attr-dict `:` qualified(type($result))";
}

def Wg_TokensOp : Wg_NamingOp<"tokens", ["tokens"], [NoMemoryEffect]> {
  let summary = "One step of a split's tokens";
  let description = [{
    `first` is a multiple of the step, within the split. A token past the
    split's end, before every query's window or with a negative slot is *dead*:
    its bytes may hold anything.
  }];
  let arguments = (ins Wg_SplitType:$split, I32:$first);
  let results = (outs Wg_RowsType:$result);
  let assemblyFormat =
    "`of` $split `from` $first attr-dict `:` qualified(type($result))";
}

def Wg_SlotsOp : Wg_NamingOp<"slots", ["slots"],
    [AllTypesMatch<["rows", "result"]>]> {
  let summary = "The rows of a cache that a slot mapping gives";
  let description = [{
    A row outside the cache is dead. Its codes read as zeros, and are not written.
  }];
  let arguments = (ins Read<TensorRankOf<[I64], [1]>>:$mapping,
                       Wg_RowsType:$rows, Read<KVQ_CacheType>:$cache);
  let results = (outs Wg_RowsType:$result);
  let assemblyFormat = [{
    $mapping `[` $rows `]` `in` $cache attr-dict
    `:` type($mapping) `,` qualified(type($rows)) `,` qualified(type($cache))
  }];
}

def Wg_PastCacheOp : Wg_Op<"past_cache", [NoMemoryEffect]> {
  let summary = "Whether each slot lies beyond the cache, and is not padding";
  let arguments = (ins Wg_RowsType:$rows);
  let results = (outs TileOf<[I1]>:$result);
  let assemblyFormat =
    "$rows attr-dict `:` qualified(type($rows)) `->` type($result)";
}

def Wg_ReportSlotsOp : Wg_Op<"report_slots", [MemoryEffects<[MemWrite]>]> {
  let summary = "Tells the runtime if a slot lies beyond the cache";
  let arguments = (ins Wg_RowsType:$rows, UnitAttr:$unwritten);
  let assemblyFormat =
    "$rows (`unwritten` $unwritten^)? attr-dict `:` qualified(type($rows))";
}

def Wg_CheckPagesOp : Wg_NamingOp<"check_pages", ["bad_page"], [NoMemoryEffect]> {
  let summary = "Whether the block table puts a split's token outside the cache";
  let description = "Loads read another block in the place of such a one.";
  let arguments = (ins Wg_SplitType:$split);
  let results = (outs I1:$result);
  let assemblyFormat = "`of` $split attr-dict";
}

def Wg_LoadRowsOp : Wg_Op<"load_rows"> {
  let summary = "Loads `channels` floats of each row, from `first_channel` on";
  let description = [{
    A tensor of two dimensions has one channel. `swap` is that of `kvq_tile.load`.
    A `shared` tensor is `[tokens, D]` or `[D]`, for all heads. A token beyond it
    reads the first, so it may be loaded only where `has_rows`.
  }];
  let arguments = (ins Read<TensorRankOf<[BF16, F16, F32], [1, 2, 3]>>:$tensor,
                       Wg_RowsType:$rows, Wg_Count:$channels,
                       Wg_Index:$first_channel, OptionalAttr<Wg_Count>:$swap,
                       UnitAttr:$shared);
  let results = (outs FloatTile:$result);
  let assemblyFormat = [{
    $tensor `[` $rows `]` `channels` `(` $channels (`from` $first_channel^)? `)`
    attr-dict `:` type($tensor) `,` qualified(type($rows)) `->` type($result)
  }];
}

def Wg_StoreRowsOp : Wg_Op<"store_rows"> {
  let summary = "The counterpart of `load_rows`";
  let description = [{
    With `saturate`, an element just past f16's range becomes its largest.
  }];
  let arguments = (ins FloatTile:$value, Written<Wg_Floats>:$tensor,
                       Wg_RowsType:$rows, Wg_Count:$channels,
                       Wg_Index:$first_channel, UnitAttr:$saturate);
  let assemblyFormat = [{
    $value `,` $tensor `[` $rows `]`
    `channels` `(` $channels (`from` $first_channel^)? `)`
    (`saturate` $saturate^)? attr-dict
    `:` type($value) `,` type($tensor) `,` qualified(type($rows))
  }];
}

def Wg_LoadParameterOp : Wg_Op<"load_parameter"> {
  let summary = "Loads a format's parameter for each row's KV head";
  let description = "A tensor of one dimension has one channel. So may a tile.";
  let arguments = (ins Read<TensorRankOf<[F32], [1, 2]>>:$tensor,
                       Wg_RowsType:$rows, Wg_Count:$channels,
                       Wg_Index:$first_channel, OptionalAttr<Wg_Count>:$swap);
  let results = (outs FloatTile:$result);
  let assemblyFormat = [{
    $tensor `[` $rows `]` `channels` `(` $channels (`from` $first_channel^)? `)`
    attr-dict `:` type($tensor) `,` qualified(type($rows)) `->` type($result)
  }];
}

//===----------------------------------------------------------------------===//
// Codes
//===----------------------------------------------------------------------===//

def Wg_RotateRowsOp : Wg_NamingOp<"rotate", ["rotated"],
    [Pure, SameOperandsAndResultType]> {
  let summary = "Rotates each row";
  let description = [{
    With `exact` it rounds as the rotation specifies, as stored rows must.
  }];
  let arguments = (ins FloatTile:$source, KVQ_RotationAttrInterface:$rotation,
                       Wg_Count:$channels, UnitAttr:$inverse, UnitAttr:$exact);
  let results = (outs FloatTile:$result);
  let assemblyFormat = [{
    $source `by` `(` $rotation `)` `channels` `(` $channels `)`
    oilist(`inverse` $inverse | `exact` $exact) attr-dict `:` type($source)
  }];
}

def Wg_TransformRowsOp : Wg_NamingOp<"transform", ["transformed"],
    [AllTypesMatch<["source", "result"]>]> {
  let summary = "Multiplies each row by its KV head's matrix";
  let description = "The source's padding must be zeros.";
  let arguments = (ins FloatTile:$source, Read<TensorRankOf<[F32], [3]>>:$tensor,
                       Wg_RowsType:$rows, UnitAttr:$transposed);
  let results = (outs FloatTile:$result);
  let assemblyFormat = [{
    $source `by` $tensor `[` $rows `]` (`transposed` $transposed^)? attr-dict
    `:` type($source) `,` type($tensor) `,` qualified(type($rows))
  }];
}

def Wg_EncodeRowsOp : Wg_NamingOp<"encode", ["codes"], [Pure]> {
  let summary = "Quantizes each row";
  let description = "A learned codebook takes a column for each of its `centroids`.";
  let arguments = (ins FloatTile:$source, Variadic<FloatTile>:$centroids);
  let results = (outs Wg_CodesType:$result);
  let assemblyFormat = [{
    $source (`centroids` `(` $centroids^ `:` type($centroids) `)`)? attr-dict
    `:` type($source) `->` qualified(type($result))
  }];
}

def Wg_DecodeRowsOp : Wg_Op<"decode", [Pure]> {
  let summary = "Dequantizes each row";
  let arguments = (ins Wg_CodesType:$source);
  let results = (outs FloatTile:$result);
  let assemblyFormat =
    "$source attr-dict `:` qualified(type($source)) `->` type($result)";
}

def Wg_LoadCodesOp : Wg_Op<"load_codes",
    [DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let summary = "Loads one part of each row";
  let description = [{
    `tensor` is a cache, quantized rows, or the raw chunk, whose floats are
    their own codes. Quantized rows have no `side`. A sweep's `rope_table`, or its
    latent, is one more part of the keys. `centroids` are as for `encode`.
  }];
  let arguments = (ins Read<Wg_Encoded>:$tensor, Wg_RowsType:$rows,
                       Variadic<FloatTile>:$centroids,
                       OptionalAttr<Wg_SideAttr>:$side, Wg_Index:$part);
  let results = (outs Wg_CodesType:$result);
  let assemblyFormat = [{
    $tensor `[` $rows `]` (`side` $side^)? (`part` $part^)?
    (`centroids` `(` $centroids^ `:` type($centroids) `)`)?
    attr-dict `:` type($tensor) `,` qualified(type($rows))
    `->` qualified(type($result))
  }];
}

def Wg_StoreCodesOp : Wg_Op<"store_codes"> {
  let summary = "The counterpart of `load_codes`";
  let arguments = (ins Wg_CodesType:$value, Written<Wg_Encoded>:$tensor,
                       Wg_RowsType:$rows, OptionalAttr<Wg_SideAttr>:$side,
                       Wg_Index:$part);
  let assemblyFormat = [{
    $value `,` $tensor `[` $rows `]` (`side` $side^)?
    (`part` $part^)? attr-dict
    `:` qualified(type($value)) `,` type($tensor) `,` qualified(type($rows))
  }];
}

//===----------------------------------------------------------------------===//
// Attention
//===----------------------------------------------------------------------===//

def Wg_ScoresOp : Wg_NamingOp<"scores", ["scores"], [NoMemoryEffect]> {
  let summary = "`scale · keys · queriesᵀ`: a row for each token";
  let description = "Where a latent is decoded once, the keys are its values.";
  let arguments = (ins Wg_CodesType:$keys, FloatTile:$queries, F64Attr:$scale);
  let results = (outs FloatTile:$result);
  let assemblyFormat = [{
    $keys `*` $queries `scale` `(` $scale `)` attr-dict
    `:` qualified(type($keys)) `,` type($queries) `->` type($result)
  }];
}

def Wg_MapLogitsOp : Wg_NamingOp<"map_logits", ["logits"],
    [IsolatedFromAbove, AllTypesMatch<["logits", "result"]>]> {
  let summary = "Applies a score region to each logit";
  let arguments = (ins FloatTile:$logits, Wg_RowsType:$tokens,
                       Wg_RowsType:$queries,
                       Read<Variadic<AnyRankedTensor>>:$captures);
  let results = (outs FloatTile:$result);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $logits `of` $tokens `,` $queries
    (`captures` `(` $captures^ `:` type($captures) `)`)? attr-dict
    `:` type($logits) `,` qualified(type($tokens)) `,` qualified(type($queries))
    $region
  }];
  let hasRegionVerifier = 1;
}

def Wg_MaskOp : Wg_NamingOp<"mask", ["seen"],
    [NoMemoryEffect, AllTypesMatch<["logits", "result"]>]> {
  let summary = "Gives −∞ to each token that is dead or that its query does not see";
  let arguments = (ins FloatTile:$logits, Wg_RowsType:$tokens,
                       Wg_RowsType:$queries);
  let results = (outs FloatTile:$result);
  let assemblyFormat = [{
    $logits `of` $tokens `,` $queries attr-dict
    `:` type($logits) `,` qualified(type($tokens)) `,` qualified(type($queries))
  }];
}

def Wg_StartSoftmaxOp : Wg_NamingOp<"start_softmax", ["empty"], [NoMemoryEffect]> {
  let summary = "The state before any token. With `nan_if`, it stays NaN";
  let arguments = (ins Optional<I1>:$nan_if);
  let results = (outs Wg_SoftmaxType:$result);
  let assemblyFormat = "(`nan_if` $nan_if^)? attr-dict";
}

def Wg_AttendOp : Wg_NamingOp<"attend", ["next"], [NoMemoryEffect]> {
  let summary = "One step of the online softmax";
  let description = [{
    Adds `exp(logits)` to each query's mass, and `exp(logits)ᵀ · values` to its
    output. A logit of −∞ hides its token, NaNs and all. The logits come from a
    `mask`.
  }];
  let arguments = (ins Wg_SoftmaxType:$state, FloatTile:$logits,
                       Wg_CodesType:$values);
  let results = (outs Wg_SoftmaxType:$result);
  let assemblyFormat = [{
    $state `with` $logits `,` $values attr-dict
    `:` type($logits) `,` qualified(type($values))
  }];
}

def Wg_FinishOp : Wg_NamingOp<"finish", ["mean", "log_mass"], [NoMemoryEffect]> {
  let summary = "Each query's output over its mass, and log2 of its mass";
  let arguments = (ins Wg_SoftmaxType:$state);
  let results = (outs FloatTile:$mean, FloatTile:$log_mass);
  let assemblyFormat = "$state attr-dict `:` type($mean) `,` type($log_mass)";
}

def Wg_WritePartialOp : Wg_Op<"write_partial",
    [AttrSizedOperandSegments, MemoryEffects<[MemWrite]>]> {
  let summary = "Hands a split's results to the merge";
  let description = [{
    With the operands of `merge`, a split that has all the tokens that its queries
    see writes the op's results itself, and the merge leaves those rows out.
  }];
  let arguments = (ins FloatTile:$mean, FloatTile:$log_mass, Wg_RowsType:$queries,
    Read<Optional<TensorRankOf<[F32], [1]>>>:$sinks,
    Written<Optional<Wg_Heads>>:$output,
    Written<Optional<TensorRankOf<[F32], [2]>>>:$lse);
  let assemblyFormat = [{
    $mean `,` $log_mass `for` $queries
    oilist(`sinks` `(` $sinks `:` type($sinks) `)`
         | `output` `(` $output `:` type($output) `)`
         | `lse` `(` $lse `:` type($lse) `)`) attr-dict
    `:` type($mean) `,` type($log_mass) `,` qualified(type($queries))
  }];
}

//===----------------------------------------------------------------------===//
// What the passes of this level expand the ops above into
//===----------------------------------------------------------------------===//

def Wg_SegmentOp : Wg_NamingOp<"segment",
    ["sequence", "first_row", "rows", "horizon", "base"], [NoMemoryEffect]> {
  let summary = "The run of one sequence's query rows that a split serves";
  let description = [{
    Its last row has the position `horizon − 1`. The sweep's token `t` is the
    sequence's token `base + t`, unless it is one of the first raw ones.
  }];
  let arguments = (ins Wg_SplitType:$split);
  let results = (outs I32:$sequence, I32:$first_row, I32:$count, I32:$horizon,
                      I32:$base);
  let assemblyFormat = "`of` $split attr-dict";
}

def Wg_RowIndexOp : Wg_NamingOp<"row_index", ["index"], [NoMemoryEffect]> {
  let summary = "Each query's row within its segment, or each row's token";
  let description = "With `head`, it is their head instead.";
  let arguments = (ins Wg_RowsType:$rows, UnitAttr:$head);
  let results = (outs TileOf<[I32]>:$result);
  let assemblyFormat = [{
    (`head` $head^)? `of` $rows attr-dict
    `:` qualified(type($rows)) `->` type($result)
  }];
}

def Wg_LiveOp : Wg_NamingOp<"live", ["live"], [NoMemoryEffect]> {
  let summary = "Whether each token, or slot, is not dead";
  let arguments = (ins Wg_RowsType:$rows);
  let results = (outs TileOf<[I1]>:$result);
  let assemblyFormat =
    "$rows attr-dict `:` qualified(type($rows)) `->` type($result)";
}

def Wg_LookUpOp : Wg_NamingOp<"look_up", ["element", "inside"],
    [AllShapesMatch<["element", "inside"]>,
     AllElementTypesMatch<["tensor", "element"]>]> {
  let summary = "`kvq.lookup` for tiles of indices";
  let description = "An element whose indices are not `inside` is zero.";
  let arguments = (ins Read<TensorRankOf<[I8, I32, I64, BF16, F16, F32], [1, 2, 3, 4]>>:$tensor,
                       Variadic<TileOf<[I32]>>:$indices);
  let results = (outs MemoryTile:$element, TileOf<[I1]>:$inside);
  let assemblyFormat = [{
    $tensor `[` $indices `]` attr-dict `:` functional-type(operands, results)
  }];
}

def Wg_HasRowsOp : Wg_Op<"has_rows"> {
  let summary = "Whether a table's first extent is above zero";
  let arguments = (ins Read<TensorRankOf<[BF16, F16, F32], [2]>>:$tensor);
  let results = (outs I1:$result);
  let assemblyFormat = "$tensor attr-dict `:` type($tensor)";
}

def Wg_FactorOp : Wg_Op<"factor", [NoMemoryEffect,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let summary = "What a step's codes give the matrix unit, and what multiplies it";
  let description = [{
    A token's row is `levels · scale / gain + offset`, plus the back-projected
    `sketch_levels · sketch_scale / gain`. The levels are 16-bit floats, or bytes
    for an 8-bit product, and the decoder fixes each channel's gain.
    `scale` is never zero, and is NaN for a
    token whose stored scale is not finite. All are finite for a dead token.
    With `finite`, so are the levels of a token whose scale is NaN.

    A team's values have their scale and offset in their levels, unless they are
    keys too. Their `scale` is one, unless the row's size is far from that.

    A scaled matrix instruction takes `packets` and `group_scales` instead.
  }];
  let arguments = (ins Wg_FactorAttr:$factor, Wg_CodesType:$codes,
                       UnitAttr:$finite);
  let results = (outs AnyTile:$result);
  let assemblyFormat = [{
    $factor `of` $codes (`finite` $finite^)? attr-dict
    `:` qualified(type($codes)) `->` type($result)
  }];
}

def Wg_DropNonFiniteOp : Wg_Op<"drop_non_finite", [NoMemoryEffect,
    AllTypesMatch<["codes", "new_codes"]>, AllTypesMatch<["bias", "new_bias"]>]> {
  let summary = "Moves each NaN or infinity from a token's float codes to its bias";
  let description = [{
    If `condition` holds, such a token's codes become zeros and its bias NaN.
  }];
  let arguments = (ins Wg_CodesType:$codes, FloatTile:$bias, I1:$condition);
  let results = (outs Wg_CodesType:$new_codes, FloatTile:$new_bias);
  let assemblyFormat = [{
    $codes `,` $bias `if` $condition attr-dict
    `:` qualified(type($codes)) `,` type($bias)
  }];
}

def Wg_LoadPeriodsOp : Wg_Op<"load_periods"> {
  let summary = "Loads the rope table's rows for the span that a step lies in";
  let description = [{
    A span has a period for each row of the result, and starts at a multiple of its
    length. Periods past the split's end repeat its last.
  }];
  let arguments = (ins Read<2DTensorOf<[F16]>>:$table, Wg_RowsType:$rows);
  let results = (outs TileOf<[F16]>:$result);
  let assemblyFormat = [{
    $table `[` $rows `]` attr-dict
    `:` type($table) `,` qualified(type($rows)) `->` type($result)
  }];
}

def Wg_LoadSectionOp : Wg_Op<"load_section"> {
  let summary = "Loads a part's packed codes (section 0), or one of its fields";
  let description = "A dead row may hold anything, but a step's float codes are zeros.";
  let arguments = (ins Read<Wg_Encoded>:$tensor, Wg_RowsType:$rows,
                       OptionalAttr<Wg_SideAttr>:$side, Wg_Index:$part,
                       Wg_Index:$section);
  let results = (outs MemoryTile:$result);
  let assemblyFormat = [{
    $tensor `[` $rows `]` (`side` $side^)? (`part` $part^)?
    (`section` $section^)? attr-dict
    `:` type($tensor) `,` qualified(type($rows)) `->` type($result)
  }];
}

def Wg_StoreSectionOp : Wg_Op<"store_section"> {
  let summary = "The counterpart of `load_section`";
  let arguments = (ins MemoryTile:$value, Written<Wg_Encoded>:$tensor,
                       Wg_RowsType:$rows, OptionalAttr<Wg_SideAttr>:$side,
                       Wg_Index:$part, Wg_Index:$section);
  let assemblyFormat = [{
    $value `,` $tensor `[` $rows `]` (`side` $side^)?
    (`part` $part^)? (`section` $section^)? attr-dict
    `:` type($value) `,` type($tensor) `,` qualified(type($rows))
  }];
}

#endif // KVQ_DIALECT_WORKGROUP_IR_WORKGROUPOPS_TD
