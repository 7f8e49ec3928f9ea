// Rotating, encoding and decoding rows.

#ifndef KVQ_DIALECT_TILE_IR_TILECODEOPS_TD
#define KVQ_DIALECT_TILE_IR_TILECODEOPS_TD

include "kvq/Dialect/Tile/IR/TileOpBase.td"

def Tile_ButterflyOp : Tile_Op<"butterfly", [Pure, SameOperandsAndResultType]> {
  let summary = "The Hadamard transform of each row";
  let description = [{
    At strides 1, 2, 4 and so on, below `size` if that is given, the low column
    becomes `(low + high) * stage_scale` and the high one
    `(low - high) * stage_scale`.
  }];
  let arguments = (ins TileOf<[F32]>:$source, F32Attr:$stage_scale,
                       OptionalAttr<Alignment>:$size);
  let results = (outs TileOf<[F32]>:$result);
  let assemblyFormat = "$source `by` $stage_scale attr-dict `:` type($source)";
}

def Tile_InterleaveOp : Tile_ReshapingOp<"interleave", TileOf<[I32, F32]>,
    TileOf<[I32, F32]>, [SameOperandsAndResultElementType]> {
  let summary = "Interleaves each `ways` runs of `length` columns";
  let description = "Only the layout changes; no data moves.";
  let arguments = (ins TileOf<[I32, F32]>:$source, Alignment:$ways, Alignment:$length);
  let extraClassDeclaration = [{
    /// The layout of the result, for a source of `layout`.
    static Layout apply(const Layout &layout, int64_t ways, int64_t length);
  }];
}

def Tile_TransformOp : Tile_Op<"transform",
                               [AllTypesMatch<["source", "result"]>]> {
  let summary = "Multiplies the rows by a square f32 matrix in memory";
  let description = [{
    The matrix is in row-major order. With `columns` it has only that size, and
    the source's later columns must be zeros. The matrix unit takes each number
    as two f16 terms, so the matrix's must lie within 128 of zero.
  }];
  let arguments = (ins TileOf<[F32]>:$source,
                       Arg<GlobalPointer, "", [MemRead]>:$matrix,
                       Columns:$columns, UnitAttr:$transposed);
  let results = (outs TileOf<[F32]>:$result);
  let assemblyFormat = [{
    $source `by` $matrix (`transposed` $transposed^)? attr-dict `:` type($source)
  }];
}

def Tile_BucketizeOp : Tile_ReshapingOp<"bucketize", TileOf<[F32]>,
                                        TileOf<[I32]>> {
  let summary = "Counts the ascending thresholds that each element reaches";
  let arguments = (ins TileOf<[F32]>:$source, DenseF32ArrayAttr:$thresholds);
}

def Tile_LookupOp : Tile_ReshapingOp<"lookup", TileOf<[I32]>, TileOf<[F32]>> {
  let summary = "Indexes a small constant table";
  let arguments = (ins TileOf<[I32]>:$source, DenseF32ArrayAttr:$table);
}

def Tile_PackOp : Tile_ReshapingOp<"pack", TileOf<[I32]>,
                                   TileOf<[I8, I16, I24, I32]>> {
  let summary = "Packs neighbouring codes into packets, low bits first";
  let description = [{
    A packet is the fewest whole bytes that hold whole codes: an `i8` of one,
    two or four codes, an `i24` of eight, or an `i16` of one. An `i32` holds
    eight codes, a nibble each.
  }];
}

def Tile_UnpackOp : Tile_ReshapingOp<"unpack", TileOf<[I8, I16, I24, I32]>,
                                     TileOf<[I32]>> {
  let summary = "The inverse of `pack`";
}

def Tile_WidenOp : Tile_ReshapingOp<"widen", TileOf<[I24]>, TileOf<[I32]>> {
  let summary = "Gives each packet a word, whose top byte is unspecified";
}

def Tile_KeepRowsOp : Tile_Op<"keep_rows",
                              [Pure, AllTypesMatch<["codes", "result"]>]> {
  let summary = "Zeroes the rows of codes whose mask is not set";
  let arguments = (ins TileOf<[I8, I16]>:$codes, TileOf<[I1]>:$mask);
  let results = (outs TileOf<[I8, I16]>:$result);
  let assemblyFormat = "$codes `if` $mask attr-dict `:` type($codes) `,` type($mask)";
  let hasVerifier = 1;
}

def Tile_NonFiniteOp : Tile_ReshapingOp<"non_finite", TileOf<[I8, I16]>,
                                        TileOf<[I32]>> {
  let summary = "1 for each row in which a code is a NaN or an infinity, else 0";
  let arguments = (ins TileOf<[I8, I16]>:$source,
                       TypeAttrOf<AnyTypeOf<[BF16, F16, F8E4M3FN, F8E4M3FNUZ]>>:$code_type);
}

def Tile_DecodeOp : Tile_Op<"decode", [Pure, AttrSizedOperandSegments]> {
  let summary = "Turns packets of codes into 16-bit floats, or signed bytes";
  let description = [{
    An element is `levels[code]`, times its group's power of two in `scales`.
    `pair_lut` reads `table`. `hardware_conversion` needs E2M1 levels, and
    `fp4_shift` those times 2^-14, with no scales.
    `bit_arithmetic` masks each code where it lies, which leaves an f16
    subnormal: its levels are `code * 2^-24`, and a code that starts at bit `s`
    of a byte comes out `2^s` times larger. It counts those bits anew after
    every `period` columns, so that lanes may share a widened packet. An `i32`
    is such a packet, or with 16 levels holds nibbles. `byte_permute` takes its
    levels from `learned` if that is given: a column for each, all of one number.
    Only it gives bytes, from fixed levels that are such integers.

    Other codes of 8 bits are E4M3, OCP's unless `fnuz` is set, and take no levels.
    `hardware_conversion` gives their values. `fp8_shift` gives 2^-8 times
    OCP's, or 2^-7 times FNUZ's. `passthrough` takes the floats' own bits.
  }];
  let arguments = (ins Tile_DecoderAttr:$decoder,
                       TileOf<[I8, I16, I24, I32]>:$codes,
                       Optional<TileOf<[F16, F32]>>:$scales,
                       Optional<Tile_LdsType>:$table,
                       Variadic<TileOf<[F32]>>:$learned, DenseF32ArrayAttr:$levels,
                       UnitAttr:$fnuz, OptionalAttr<Alignment>:$period);
  let results = (outs TileOf<[F16, BF16, I8]>:$result);
  let assemblyFormat = [{
    $decoder $codes (`table` $table^ `:` qualified(type($table)))?
    (`scales` $scales^ `:` type($scales))?
    (`learned` `(` $learned^ `:` type($learned) `)`)?
    attr-dict `from` type($codes) `to` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_SplitFp8Op : Tile_Op<"split_fp8", [Pure]> {
  let summary = "Writes each element as a sum of E4M3 terms";
  let description = [{
    Each term is the rounded remainder of those before it. Elements must lie
    within 448 of zero.
  }];
  let arguments = (ins TileOf<[F32]>:$source);
  let results = (outs Variadic<TileOf<[I8]>>:$terms);
  let assemblyFormat = "$source attr-dict `:` type($source) `to` type($terms)";
  let hasVerifier = 1;
}

#endif // KVQ_DIALECT_TILE_IR_TILECODEOPS_TD
