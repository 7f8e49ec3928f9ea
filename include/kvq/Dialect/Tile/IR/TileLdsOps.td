// Buffers in LDS, and the waves that hand them over.

#ifndef KVQ_DIALECT_TILE_IR_TILELDSOPS_TD
#define KVQ_DIALECT_TILE_IR_TILELDSOPS_TD

include "kvq/Dialect/Tile/IR/TileOpBase.td"

//===----------------------------------------------------------------------===//
// LDS
//===----------------------------------------------------------------------===//

def Lds : Resource<"::mlir::kvq::tile::LdsResource">;
def Stages : ConfinedAttr<I64Attr, [IntPositive, IntMaxValue<16>]>;

def Tile_LdsAllocOp : Tile_Op<"lds_alloc"> {
  let summary = "A buffer that holds nothing yet";
  let description = [{
    Buffers with one `slot` share their bytes. One that is filled ahead of its
    readers has `stages` copies.
  }];
  let arguments = (ins OptionalAttr<ConfinedAttr<I32Attr, [IntNonNegative]>>:$slot,
                       OptionalAttr<Stages>:$stages);
  let results = (outs Res<Tile_LdsType, "", [MemAlloc<Lds>]>:$result);
  let assemblyFormat = [{
    oilist(`slot` $slot | `stages` $stages) attr-dict `:` qualified(type($result))
  }];
  let builders = [OpBuilder<(ins "::mlir::Type":$type), [{
    build($_builder, $_state, type, IntegerAttr(), IntegerAttr());
  }]>];
  let extraClassDeclaration = [{
    /// Of all its copies, in a workgroup of `waves`.
    int64_t getBytes(int64_t waves);
  }];
}

def Tile_LdsStoreOp : Tile_Op<"lds_store"> {
  let summary = "Writes a tile, up to the buffer's last column";
  let arguments = (ins MemoryTile:$value,
                       Arg<Tile_LdsType, "", [MemWrite<Lds>]>:$buffer);
  let assemblyFormat = [{
    $value `,` $buffer attr-dict `:` type($value) `,` qualified(type($buffer))
  }];
  let hasVerifier = 1;
}

def Tile_LdsLoadOp : Tile_Op<"lds_load"> {
  let summary = "Reads a tile, with zeros past the buffer's last column";
  let description = [{
    With `first_row`, the tile is only some rows of a row-major buffer. A wave's own
    buffer has only that wave's columns, here and for `lds_store`.
  }];
  let arguments = (ins Arg<Tile_LdsType, "", [MemRead<Lds>]>:$buffer,
                       Optional<I32>:$first_row);
  let results = (outs MemoryTile:$result);
  let assemblyFormat = [{
    $buffer (`[` $first_row^ `]`)? attr-dict `:` qualified(type($buffer)) `to` type($result)
  }];
  let builders = [OpBuilder<(ins "::mlir::Type":$type, "::mlir::Value":$buffer), [{
    build($_builder, $_state, type, buffer, Value());
  }]>];
  let hasVerifier = 1;
}

def Tile_CopyToLdsOp : Tile_Op<"copy_to_lds"> {
  let summary = "Starts to load rows straight into a buffer";
  let description = [{
    The operands are `load`'s, and the lanes share the work as they would to load
    a `tile`. Rows whose mask is not set, and columns past `columns`, get zeros.
  }];
  let arguments = (ins Arg<GlobalPointer, "", [MemRead]>:$pointer,
                       Variadic<I64>:$bases, TileOf<[I64]>:$offsets,
                       TileOf<[I1]>:$mask,
                       Arg<Tile_LdsType, "", [MemWrite<Lds>]>:$buffer,
                       TypeAttrOf<MemoryTile>:$tile, Columns:$columns);
  let assemblyFormat = [{
    $pointer `[` $bases `]` `+` $offsets `if` $mask `to` $buffer `as` $tile attr-dict
    `:` type($offsets) `,` type($mask) `,` qualified(type($buffer))
  }];
  let hasVerifier = 1;
}

def RowBytes : ConfinedAttr<I64Attr, [IntPositive, IntMaxValue<65536>]>;

def Tile_CopyRowsOp : Tile_Op<"copy_rows"> {
  let summary = "Starts to copy the aligned lines around unaligned rows";
  let description = [{
    Row `r` has `bytes` bytes. It starts `shifts[r]` bytes, fewer than 16, after
    where `load` would find it, and that place is aligned to 16. Each wave copies
    the lines of 16 bytes that its rows touch. In its own buffer they lie `pitch`
    bytes apart, and the rows' numbers wrap around. The lanes that hold one offset
    share out that row.
  }];
  let arguments = (ins Arg<GlobalPointer, "", [MemRead]>:$pointer,
                       Variadic<I64>:$bases, TileOf<[I64]>:$offsets,
                       TileOf<[I32]>:$shifts,
                       Arg<Tile_LdsType, "", [MemWrite<Lds>]>:$buffer,
                       RowBytes:$bytes, RowBytes:$pitch);
  let assemblyFormat = [{
    $pointer `[` $bases `]` `+` $offsets `shifted` $shifts `bytes` $bytes `to` $buffer
    `pitch` $pitch attr-dict `:` type($offsets) `,` type($shifts) `,` qualified(type($buffer))
  }];
  let hasVerifier = 1;
}

def Tile_ReadRowsOp : Tile_Op<"read_rows"> {
  let summary = "Reads a tile from the rows that `copy_rows` has left";
  let description = [{
    Row `r` starts `shifts[r]` bytes into its lines, at a multiple of `alignment`.
    `columns` is `load`'s.
  }];
  let arguments = (ins Arg<Tile_LdsType, "", [MemRead<Lds>]>:$buffer,
                       TileOf<[I32]>:$shifts, RowBytes:$pitch, Alignment:$alignment,
                       Columns:$columns);
  let results = (outs MemoryTile:$result);
  let assemblyFormat = [{
    $buffer `pitch` $pitch `shifted` $shifts `align` $alignment attr-dict
    `:` qualified(type($buffer)) `,` type($shifts) `to` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_AwaitCopiesOp : Tile_Op<"await_copies", [MemoryEffects<[MemWrite<Lds>]>]> {
  let summary = "Waits until each wave's own copies have arrived";
  let assemblyFormat = "attr-dict";
}

def Tile_VoteOp : Tile_Op<"vote", [MemoryEffects<[MemWrite<Lds>]>]> {
  let summary = "A `gpu.barrier` that tells whether the condition holds in some wave";
  let arguments = (ins I1:$condition);
  let results = (outs I1:$result);
  let assemblyFormat = "$condition attr-dict";
}

def Tile_PairTableOp : Tile_Op<"pair_table", [AllTypesMatch<["buffer", "result"]>]> {
  let summary = "Fills a buffer with the two f16 levels of each pair of codes";
  let description = [{
    Every bank gets a copy, so that no read conflicts. The whole workgroup must
    reach this op. Its result is the filled buffer.
  }];
  let arguments = (ins DenseF32ArrayAttr:$levels,
                       Arg<Tile_LdsType, "", [MemWrite<Lds>]>:$buffer);
  let results = (outs Tile_LdsType:$result);
  let assemblyFormat =
    "$levels `in` $buffer attr-dict `:` qualified(type($buffer))";
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Producers and consumers
//===----------------------------------------------------------------------===//

def Tile_SpecializeOp : Tile_Op<"specialize",
    [RecursiveMemoryEffects, SingleBlock, NoTerminator,
     HasParent<"::mlir::gpu::GPUFuncOp">]> {
  let summary = "Gives the workgroup's last group of waves a program of its own";
  let description = [{
    Each lane of the producers keeps `registers` registers, and the consumers
    share the rest. Nothing may follow this op.
  }];
  let arguments = (ins ConfinedAttr<I64Attr, [IntMinValue<24>, IntMaxValue<256>]>:$registers);
  let regions = (region SizedRegion<1>:$producers, SizedRegion<1>:$consumers);
  let assemblyFormat = [{
    `registers` `(` $registers `)` `producers` $producers `consumers` $consumers attr-dict
  }];
  let hasVerifier = 1;
}

def Tile_RingOp : Tile_Op<"ring", [AllTypesMatch<["barriers", "result"]>]> {
  let summary = "Sets up the barriers by which producers hand stages to consumers";
  let description = [{
    `barriers` has two rows, and a column for each stage. Producers and consumers
    each go round the stages in order. The whole workgroup must reach this op.
  }];
  let arguments = (ins Arg<Tile_LdsType, "", [MemWrite<Lds>]>:$barriers);
  let results = (outs Tile_LdsType:$result);
  let assemblyFormat = "$barriers attr-dict `:` qualified(type($barriers))";
  let hasVerifier = 1;
}

def Tile_EnterStageOp : Tile_Op<"enter_stage"> {
  let summary = "Waits for a ring's next stage, and gives its number";
  let description = "Producers wait until it is free, and consumers until it is full.";
  let arguments = (ins Arg<Tile_LdsType, "", [MemWrite<Lds>]>:$ring);
  let results = (outs I32:$result);
  let assemblyFormat = "$ring attr-dict `:` qualified(type($ring))";
  let hasVerifier = 1;
}

def Tile_LeaveStageOp : Tile_Op<"leave_stage"> {
  let summary = "Hands the stage to the other side";
  let description = "With `after_copies`, that happens when those have arrived.";
  let arguments = (ins Arg<Tile_LdsType, "", [MemWrite<Lds>]>:$ring,
                       UnitAttr:$after_copies);
  let assemblyFormat =
    "$ring (`after_copies` $after_copies^)? attr-dict `:` qualified(type($ring))";
  let hasVerifier = 1;
}

def Tile_StageOp : Tile_Op<"stage", [Pure, AllTypesMatch<["buffers", "result"]>]> {
  let summary = "One stage's copy of a buffer";
  let arguments = (ins Tile_LdsType:$buffers, I32:$index);
  let results = (outs Tile_LdsType:$result);
  let assemblyFormat = "$buffers `[` $index `]` attr-dict `:` qualified(type($buffers))";
}

def Tile_GroupBarrierOp : Tile_Op<"group_barrier", [MemoryEffects<[MemWrite<Lds>]>]> {
  let summary = "A barrier for one group of waves, or for `all` of the consumers";
  let arguments = (ins UnitAttr:$all);
  let assemblyFormat = "(`all` $all^)? attr-dict";
}

#endif // KVQ_DIALECT_TILE_IR_TILELDSOPS_TD
