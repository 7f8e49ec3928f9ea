#ifndef KVQ_DIALECT_TILE_IR_TILEOPS_TD
#define KVQ_DIALECT_TILE_IR_TILEOPS_TD

include "kvq/Dialect/Tile/IR/TileCodeOps.td"
include "kvq/Dialect/Tile/IR/TileLdsOps.td"
include "kvq/Dialect/Tile/IR/TileSharingOps.td"

//===----------------------------------------------------------------------===//
// Work
//===----------------------------------------------------------------------===//

def Tile_WaveIdOp : Tile_Op<"wave_id", [Pure]> {
  let summary = "The wave's number within the whole grid";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_WorkgroupIdOp : Tile_Op<"workgroup_id", [Pure]> {
  let summary = "The workgroup's number within the grid";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_AwaitLaunchOp : Tile_Op<"await_launch", [MemoryEffects<[MemWrite]>]> {
  let summary = "Waits for the stream's earlier kernels";
  let description = [{
    A kernel that has this op may start while they run, so it must not touch
    global memory before. From here on, the next kernel may start.

    A kernel that runs `beside` the one ahead needs only what that has waited for.
    Just its last workgroup waits, so that it does not end first. That one then ends.
  }];
  let arguments = (ins UnitAttr:$beside);
  let assemblyFormat = "(`beside` $beside^)? attr-dict";
}

def Tile_ForEachSplitOp : Tile_Op<"for_each_split",
    [RecursiveMemoryEffects, SingleBlock, NoTerminator]> {
  let summary = "Runs its body on one worker's splits of the batch";
  let description = [{
    Cuts every sequence into steps of `step` tokens and shares out the steps.
    With `workers`, that many workers get equal runs of the whole batch's
    steps. With `splits`, each sequence has that many workers of its own. With
    `keep`, the steps before a sequence's last `keep` tokens are left out.
    `sparse` hints that long runs of sequences may be empty, and `ascending` that
    later ones are longer and start with the same tokens. `start_cost` says that starting a split takes as long
    as that many steps. Each worker then has one split only, if that is no slower.

    The body gets the sequence, its length clamped to `0 ... max_length`, and the
    split's first token and its end. A split is never empty, and those of one
    sequence go to consecutive workers. With no `lengths`, each is `max_length`.
    Otherwise they lie `stride` bytes apart.
  }];
  let arguments = (ins
    I32:$worker, Optional<GlobalPointer>:$lengths, I32:$batch, I32:$max_length,
    ConfinedAttr<I64Attr, [IntPositive]>:$step,
    OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$workers,
    OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$splits,
    OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$keep,
    UnitAttr:$sparse,
    OptionalAttr<ConfinedAttr<I64Attr, [IntPositive, IntMaxValue<16>]>>:$start_cost,
    UnitAttr:$ascending,
    DefaultValuedAttr<ConfinedAttr<I64Attr, [IntPositivePowerOf2, IntMinValue<4>, IntMaxValue<256>]>, "4">:$stride);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    `of` $worker (`lengths` $lengths^)? `[` $batch `]` `up` `to` $max_length
    attr-dict-with-keyword $region
  }];
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

def Tile_ReadOp : Tile_Op<"read"> {
  let summary = "Reads an i32 that the kernel never writes";
  let arguments = (ins Arg<GlobalPointer, "", [MemRead]>:$pointer, I64:$offset);
  let results = (outs I32:$result);
  let assemblyFormat = "$pointer `[` $offset `]` attr-dict";
}

def Tile_WriteOp : Tile_Op<"write"> {
  let summary = "Writes an i32";
  let arguments = (ins I32:$value, Arg<GlobalPointer, "", [MemWrite]>:$pointer,
                       I64:$offset);
  let assemblyFormat = "$value `,` $pointer `[` $offset `]` attr-dict";
}

def Tile_ReportOp : Tile_Op<"report", [MemoryEffects<[MemWrite]>]> {
  let summary = "Tells the runtime of an index that made a kernel drop work";
  let description = [{
    Writes `index * 2^32 + kind` to the address that the runtime has left in the
    code object's global `kvq_fault_address`, unless that is zero.
  }];
  let arguments = (ins I32Attr:$kind, I32:$index);
  let assemblyFormat = "$kind `at` $index attr-dict";
}

def Tile_LoadOp : Tile_Op<"load"> {
  let summary = "Loads rows that are each contiguous";
  let description = [{
    The rows fall into equal bands, one for each of `bases`. Row `r` starts
    `bases[band of r] + offsets[r]` bytes after `pointer`, at a multiple of
    `alignment`. With `columns`, a row has only that many, and each later column
    gets zero or a copy of one of them. With `swap`, which is 1 or a multiple of 8,
    each two neighbouring runs of that many columns trade places.

    A `trailing` load reads lines that others ask for too, and is kept after them.
  }];
  let arguments = (ins Arg<GlobalPointer, "", [MemRead]>:$pointer,
                       Variadic<I64>:$bases, TileOf<[I64]>:$offsets,
                       Alignment:$alignment, Columns:$columns, Columns:$swap,
                       UnitAttr:$trailing);
  let results = (outs MemoryTile:$result);
  let assemblyFormat = [{
    $pointer `[` $bases `]` `+` $offsets `align` $alignment attr-dict
    `:` type($offsets) `to` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_GatherOp : Tile_Op<"gather"> {
  let summary = "Loads each element from its own aligned offset";
  let arguments = (ins Arg<GlobalPointer, "", [MemRead]>:$pointer,
                       TileOf<[I64]>:$offsets);
  let results = (outs TileOf<[I8, I32, I64, F16, BF16, F32]>:$result);
  let assemblyFormat =
    "$pointer `+` $offsets attr-dict `:` type($offsets) `to` type($result)";
  let hasVerifier = 1;
}

def Tile_WarmOp : Tile_Op<"warm"> {
  let summary = "Asks the L2 cache for `bytes` bytes, if `wanted`";
  let description = "Only a hint. The range is aligned to 16 bytes.";
  let arguments = (ins GlobalPointer:$pointer, I64:$offset, I1:$wanted,
                       ConfinedAttr<I32Attr, [IntPositive]>:$bytes);
  let assemblyFormat = "$pointer `[` $offset `]` `if` $wanted attr-dict";
}

def Tile_ConstantsOp : Tile_Op<"constants", [Pure]> {
  let summary = "The address of floats that the code object holds";
  let arguments = (ins FloatElementsAttr<32>:$elements);
  let results = (outs GlobalPointer:$result);
  let hasVerifier = 1;
  let assemblyFormat = "$elements attr-dict";
}

def Tile_RealignOp : Tile_Op<"realign",
    [Pure, AllTypesMatch<["below", "above", "result"]>]> {
  let summary = "Recovers misaligned rows from two aligned loads";
  let description = [{
    Row `r` of the result starts `shifts[r]` bytes, fewer than `unit`, after
    that of `below`. `above` starts `unit` bytes after `below` where the shift
    is not zero. Only the last `unit` bytes of each lane's run of it are used.
  }];
  let arguments = (ins TileOf<[I8, I16, I24, I32]>:$below,
                       TileOf<[I8, I16, I24, I32]>:$above,
                       TileOf<[I32]>:$shifts, Alignment:$unit);
  let results = (outs TileOf<[I8, I16, I24, I32]>:$result);
  let assemblyFormat = [{
    $below `,` $above `by` $shifts `unit` $unit attr-dict
    `:` type($below) `,` type($shifts)
  }];
  let hasVerifier = 1;
}

def Tile_StoreOp : Tile_Op<"store"> {
  let summary = "Stores the rows whose mask is set";
  let description = [{
    Row `r` starts `offsets[r]` bytes after `pointer`, at a multiple of
    `alignment`. With `column_bits`, bit `i` of an element's column becomes bit
    `column_bits[i]` of its place in the row. With `columns`, only that many
    places are written.
  }];
  let arguments = (ins MemoryTile:$value,
                       Arg<GlobalPointer, "", [MemWrite]>:$pointer,
                       TileOf<[I64]>:$offsets, TileOf<[I1]>:$mask,
                       Alignment:$alignment,
                       OptionalAttr<DenseI32ArrayAttr>:$column_bits,
                       Columns:$columns);
  let assemblyFormat = [{
    $value `,` $pointer `+` $offsets `if` $mask `align` $alignment attr-dict
    `:` type($value) `,` type($offsets) `,` type($mask)
  }];
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Shapes and layouts
//===----------------------------------------------------------------------===//

def Tile_IotaOp : Tile_Op<"iota", [Pure]> {
  let summary = "Each element's index along a dimension";
  let arguments = (ins
    ConfinedAttr<I64Attr, [IntNonNegative, IntMaxValue<1>]>:$dimension);
  let results = (outs TileOf<[I32]>:$result);
  let assemblyFormat = "$dimension attr-dict `:` type($result)";
}

def Tile_ScalarOp : Tile_Op<"scalar", [Pure]> {
  let summary = "The element of a 1x1 tile";
  let arguments = (ins TileOf<[I32]>:$source);
  let results = (outs I32:$result);
  let assemblyFormat = "$source attr-dict `:` type($source)";
  let hasVerifier = 1;
}

def Tile_AnyOp : Tile_Op<"any", [NoMemoryEffect]> {
  let summary = "Whether some element is true";
  let description = [{
    With `per_wave`, each wave of a team answers for its own elements. That suits
    a choice between two ways to the same result.
  }];
  let arguments = (ins TileOf<[I1]>:$source, UnitAttr:$per_wave);
  let results = (outs I1:$result);
  let assemblyFormat = "(`per_wave` $per_wave^)? $source attr-dict `:` type($source)";
}

def Tile_TransposeOp : Tile_ReshapingOp<"transpose", AnyTile, AnyTile,
                                        [SameOperandsAndResultElementType]> {
  let summary = "Swaps rows and columns; no data moves";
}

def Tile_BroadcastOp : Tile_ReshapingOp<"broadcast", AnyTile, AnyTile,
                                        [SameOperandsAndResultElementType]> {
  let summary = "Repeats each element over a block; no data leaves its lane";
}

def Tile_ConvertLayoutOp : Tile_ReshapingOp<"convert_layout", MemoryTile,
    MemoryTile, [AllElementTypesMatch<["source", "result"]>]> {
  let summary = "Moves the elements to other lanes or registers";
  let description = [{
    Lanes trade elements through `buffer`, which holds nothing before or after.
    Waves trade them in rounds, with barriers for the whole team, so within a step
    `--kvq-stage-in-lds` replaces the op. Before there are layouts, it marks where
    some waves hand a tile to others.
  }];
  let arguments = (ins MemoryTile:$source, Optional<Tile_LdsType>:$buffer);
  let assemblyFormat = [{
    $source (`through` $buffer^ `:` qualified(type($buffer)))? attr-dict
    `from` type($source) `to` type($result)
  }];
}

def Tile_ReduceOp : Tile_ReshapingOp<"reduce", TileOf<[I32, F32]>,
    TileOf<[I32, F32]>, [SameOperandsAndResultElementType]> {
  let summary = "Combines each block of elements into one";
  let arguments = (ins Tile_CombinerAttr:$combiner, TileOf<[I32, F32]>:$source);
  let assemblyFormat = [{
    $combiner $source attr-dict `:` type($source) `to` type($result)
  }];
}

def Tile_PrefixSumOp : Tile_Op<"prefix_sum",
                               [Pure, SameOperandsAndResultType]> {
  let summary = "The inclusive running sum down a column of one row per lane";
  let arguments = (ins TileOf<[I32]>:$source);
  let results = (outs TileOf<[I32]>:$result);
  let assemblyFormat = "$source attr-dict `:` type($source)";
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Products and the softmax
//===----------------------------------------------------------------------===//

def Tile_MatmulOp : Tile_Op<"matmul", [Pure, AllTypesMatch<["addend", "result"]>,
                                       AllElementTypesMatch<["lhs", "rhs"]>]> {
  let summary = "`addend + lhs * rhs` on the matrix unit";
  let description = [{
    Each layout starts with that of `instruction`'s operand, up to a renaming
    of the bits of m, n and k that all three share. With `columns`, instructions
    that would only give later columns are left out. For an instruction that
    reads LDS, `--kvq-stage-in-lds` must make it an `lds_matmul`.
  }];
  let arguments = (ins StrAttr:$instruction, TileOf<[F16, BF16, I8]>:$lhs,
                       TileOf<[F16, BF16, I8]>:$rhs, TileOf<[F32]>:$addend,
                       Columns:$columns);
  let results = (outs TileOf<[F32]>:$result);
  let assemblyFormat = [{
    $instruction $lhs `*` $rhs `+` $addend attr-dict
    `:` type($lhs) `,` type($rhs) `,` type($addend)
  }];
  let hasVerifier = 1;
}

def Tile_LdsMatmulOp : Tile_Op<"lds_matmul", [AllTypesMatch<["addend", "result"]>]> {
  let summary = "`matmul` with an instruction that reads swizzled buffers";
  let description = [{
    A buffer's order starts with 128 bytes of neighbours along one axis, and then
    8 along the other. `lhs` may hold the operand `transposed`. Tiles have the
    instruction's own order. Groups share out the result's columns, or its rows.
    The bits of `lhs`'s column may be in any order, which a summed axis must have
    in `rhs` too.
  }];
  let arguments = (ins StrAttr:$instruction,
                       Arg<Tile_LdsType, "", [MemRead<Lds>]>:$lhs,
                       Arg<AnyTypeOf<[Tile_LdsType, TileOf<[F16, BF16]>]>, "",
                           [MemRead<Lds>]>:$rhs,
                       TileOf<[F32]>:$addend, UnitAttr:$transposed);
  let results = (outs TileOf<[F32]>:$result);
  let assemblyFormat = [{
    $instruction $lhs (`transposed` $transposed^)? `*` $rhs `+` $addend attr-dict
    `:` qualified(type($lhs)) `,` type($rhs) `,` type($addend)
  }];
  let hasVerifier = 1;
}

def Tile_ScaledSumsOp : Tile_Op<"scaled_sums",
    [AllTypesMatch<["addend", "result"]>]> {
  let summary = "`addend` plus the FP4 codes, transposed, times E4M3 weights";
  let description = [{
    Each 32 channels have weights of their own, and `units` holds a power of two
    for each column of those. The tiles are one instruction deep and wide.
    `--kvq-stage-in-lds` puts the codes in LDS, whose loads transpose them.
  }];
  let arguments = (ins StrAttr:$instruction,
                       Arg<AnyTypeOf<[TileOf<[I8]>, Tile_LdsType]>, "", [MemRead<Lds>]>:$codes,
                       TileOf<[F32]>:$units, TileOf<[F32]>:$addend,
                       Variadic<TileOf<[I8]>>:$weights);
  let results = (outs TileOf<[F32]>:$result);
  let assemblyFormat = [{
    $instruction $codes `*` `(` $weights `)` `units` $units `+` $addend attr-dict
    `:` type($codes) `,` `(` type($weights) `)` `,` type($units) `,` type($addend)
  }];
  let extraClassDeclaration = [{
    /// The codes whose addresses each lane gives, once the tiles have layouts.
    Layout getAddressed();
  }];
  let hasVerifier = 1;
}

def Tile_GroupMatmulOp : Tile_Op<"group_matmul", [AllTypesMatch<["addend", "result"]>]> {
  let summary = "`matmul` by one group of waves, whose right operand is a buffer";
  let description = [{
    The waves share out the rows, and the matrix unit reads `rhs` once for all of
    them. The tiles are laid out as for `instruction`. Columns that the buffer
    lacks are left out.
  }];
  let arguments = (ins StrAttr:$instruction, TileOf<[F16, BF16]>:$lhs,
                       Arg<Tile_LdsType, "", [MemRead<Lds>]>:$rhs,
                       TileOf<[F32]>:$addend);
  let results = (outs TileOf<[F32]>:$result);
  let assemblyFormat = [{
    $instruction $lhs `*` $rhs `+` $addend attr-dict
    `:` type($lhs) `,` qualified(type($rhs)) `,` type($addend)
  }];
  let hasVerifier = 1;
}

def Tile_ScaledMatmulOp : Tile_Op<"scaled_matmul", [Pure]> {
  let summary = "MXFP4 codes times a sum of E4M3 terms, on the matrix unit";
  let description = [{
    `scales` holds a power of two for each 32 codes, and `term_scales` one for
    each 32 rows of the terms. Where the instruction is deeper than the tiles,
    the spare depth takes further terms. Layouts and `columns` are as in
    `matmul`, but the bits of k keep their names.
  }];
  let arguments = (ins StrAttr:$instruction, TileOf<[I8]>:$codes,
                       TileOf<[F32]>:$scales, Variadic<TileOf<[I8]>>:$terms,
                       TileOf<[F32]>:$term_scales, Columns:$columns);
  let results = (outs TileOf<[F32]>:$result);
  let assemblyFormat = [{
    $instruction $codes `scales` $scales `*` `(` $terms `)`
    `scales` $term_scales attr-dict
    `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Tile_SquaredNormOp : Tile_ReshapingOp<"squared_norm", TileOf<[F16, I8]>,
                                          TileOf<[F32]>> {
  let summary = "The sum of squares of each row";
  let description = "The matrix unit may sum the left operand of an `instruction`.";
  let arguments = (ins TileOf<[F16, I8]>:$source, OptionalAttr<StrAttr>:$instruction);
}

def Tile_AccumulateOp : Tile_Op<"accumulate",
    [Pure, AllTypesMatch<["sums", "result"]>, AllTypesMatch<["lhs", "rhs"]>]> {
  let summary = "Adds `lhs * rhs`, elementwise, to partial sums of each column";
  let description = [{
    Only the column totals of `sums` have a meaning, and they start as zeros or
    NaNs. So its layout has only the rows that keep all data in its lane.
  }];
  let arguments = (ins TileOf<[F32]>:$sums, TileOf<[F32]>:$lhs,
                       TileOf<[F32]>:$rhs);
  let results = (outs TileOf<[F32]>:$result);
  let assemblyFormat = [{
    $sums `+` $lhs `*` $rhs attr-dict `:` type($sums) `,` type($lhs)
  }];
  let hasVerifier = 1;
}

def Tile_SoftmaxStepOp : Tile_Op<"softmax_step",
    [Pure, AllTypesMatch<["logits", "weights"]>,
     AllTypesMatch<["shift", "new_shift"]>,
     RangedTypesMatchWith<"the sums keep their types", "sums", "new_sums",
                          "$_self">]> {
  let summary = "One step of an online softmax down the columns, in base 2";
  let description = [{
    `weights = exp2(logits - new_shift)` and
    `new_sums = sums * exp2(shift - new_shift)`. The shift moves only when a
    weight would pass `2^largest_log2`, so most steps rescale nothing.
  }];
  let arguments = (ins TileOf<[F32]>:$logits, TileOf<[F32]>:$shift,
                       Variadic<TileOf<[F32]>>:$sums,
                       DefaultValuedOptionalAttr<
                           ConfinedAttr<I32Attr, [IntMinValue<6>, IntMaxValue<15>]>,
                           "15">:$largest_log2);
  let results = (outs TileOf<[F32]>:$weights, TileOf<[F32]>:$new_shift,
                      Variadic<TileOf<[F32]>>:$new_sums);
  let assemblyFormat = [{
    $logits `shift` $shift `rescale` `(` $sums `)` attr-dict
    `:` type($logits) `,` type($shift) `,` `(` type($sums) `)`
  }];
  let hasVerifier = 1;
}

#endif // KVQ_DIALECT_TILE_IR_TILEOPS_TD
