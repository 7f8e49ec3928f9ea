#ifndef KVQ_DIALECT_TILE_IR_TILEBASE_TD
#define KVQ_DIALECT_TILE_IR_TILEBASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/TensorEncoding.td"

def Tile_Dialect : Dialect {
  let name = "kvq_tile";
  let cppNamespace = "::mlir::kvq::tile";
  let summary = "Internal: what waves compute, on whole tiles";
  let description = [{
    This dialect is internal and may change in any release.

    A tile is a two-dimensional tensor whose extents are powers of two. From
    `--kvq-assign-layouts` on, its encoding says which lane holds which element.
    No op's value depends on that. `arith` and `math` ops do the elementwise work.
    Scalars are the same in every lane of a wave, and so is control flow.
  }];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
  let hasOperationAttrVerify = 1;
}

class Tile_Attr<string name, string mnemonicName, list<Trait> traits = []>
    : AttrDef<Tile_Dialect, name, traits> {
  let mnemonic = mnemonicName;
}

def Tile_LayoutAttr : Tile_Attr<"Layout", "layout",
    [DeclareAttrInterfaceMethods<VerifiableTensorEncoding>]> {
  let summary = "Which lane holds which element";
  let description = [{
    Names, for each bit of the register index and of the lane id, the bit of
    the row (`r`) or column (`c`) that it supplies. Lanes that differ only in a
    bit marked `_` hold copies. `waves` does the same for the id of a wave within
    its workgroup.

    ```mlir
    #kvq_tile.layout<registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]>
    ```
  }];
  let parameters = (ins AttrParameter<"::mlir::kvq::Layout", "",
                                      "const ::mlir::kvq::Layout &">:$layout);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
}

class Tile_Enum<string name, string summary, list<EnumCase> cases>
    : I32Enum<name, summary, cases> {
  let cppNamespace = "::mlir::kvq::tile";
}

def Tile_Decoder : Tile_Enum<"Decoder", "how codes reach the matrix unit", [
    I32EnumCase<"ScaledMfma", 0, "scaled_mfma">,
    I32EnumCase<"HardwareConversion", 1, "hardware_conversion">,
    I32EnumCase<"BitArithmetic", 2, "bit_arithmetic">,
    I32EnumCase<"PairLut", 3, "pair_lut">,
    I32EnumCase<"BytePermute", 4, "byte_permute">,
    I32EnumCase<"Fp8Shift", 5, "fp8_shift">,
    I32EnumCase<"Passthrough", 6, "passthrough">,
    I32EnumCase<"Fp4Shift", 7, "fp4_shift">]>;
def Tile_DecoderAttr : EnumAttr<Tile_Dialect, Tile_Decoder, "decoder">;

def Tile_Combiner : Tile_Enum<"Combiner", "how elements are combined", [
    I32EnumCase<"Sum", 0, "sum">,
    I32EnumCase<"Min", 1, "min">,
    I32EnumCase<"Max", 2, "max">]>;
def Tile_CombinerAttr : EnumAttr<Tile_Dialect, Tile_Combiner, "combiner">;

def Tile_Source : Tile_Enum<"Source", "what a kernel argument holds", [
    I32EnumCase<"Pointer", 0, "pointer">,
    I32EnumCase<"Scratch", 1, "scratch">,
    I32EnumCase<"Extent", 2, "extent">,
    I32EnumCase<"Stride", 3, "stride">]>;

def Tile_Decoders : ArrayRefParameter<"::mlir::kvq::tile::Decoder"> {
  let parser = "parseDecoders($_parser)";
  let printer = "printDecoders($_printer, $_self)";
}

def Tile_LoweringAttr : Tile_Attr<"Lowering", "lowering"> {
  let summary = "What `--kvq-select-lowering` chose for an attention op";
  let description = [{
    The decoder of each side, the f16 matrix instruction, and how many FP8
    terms make up the query of a scaled MFMA. A key of several parts has a list
    of decoders. With 8 `product_bits`, a team may round its queries and its keys'
    levels to integers of that width. With `team_table`, a team that decodes the
    values into LDS takes `pair_lut` in place of their decoder.
  }];
  let parameters = (ins
    StringRefParameter<>:$chip,
    Tile_Decoders:$key,
    EnumParameter<Tile_Decoder>:$value,
    StringRefParameter<>:$instruction,
    DefaultValuedParameter<"unsigned", "1">:$query_terms,
    DefaultValuedParameter<"unsigned", "16">:$product_bits,
    DefaultValuedParameter<"bool", "false">:$team_table);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Tile_ScheduleAttr : Tile_Attr<"Schedule", "schedule"> {
  let summary = "How one attention kernel divides its work";
  let description = [{
    No field changes what the kernel computes. `--kvq-select-schedule` chooses
    them, and `--kvq-outline-kernels` checks them against the op and the chip.
    docs/architecture.md lists the fields.
  }];
  let parameters = (ins
    "int64_t":$wave_queries,
    "int64_t":$step_tokens,
    "int64_t":$waves,
    DefaultValuedParameter<"int64_t", "0">:$workgroups,
    DefaultValuedParameter<"int64_t", "0">:$splits,
    DefaultValuedParameter<"int64_t", "0">:$segment_tokens,
    DefaultValuedParameter<"int64_t", "0">:$warm_steps,
    DefaultValuedParameter<"bool", "true">:$load_ahead,
    DefaultValuedParameter<"bool", "false">:$query_in_lds,
    DefaultValuedParameter<"bool", "false">:$copy_slots,
    DefaultValuedParameter<"bool", "false">:$cooperative,
    DefaultValuedParameter<"int64_t", "0">:$split_cost,
    DefaultValuedParameter<"int64_t", "0">:$producer_registers,
    DefaultValuedParameter<"int64_t", "0">:$stages,
    DefaultValuedParameter<"int64_t", "1">:$channel_waves,
    DefaultValuedParameter<"int64_t", "1">:$resident,
    DefaultValuedParameter<"int64_t", "0">:$shared_tokens,
    DefaultValuedParameter<"bool", "true">:$pair_table);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Tile_ArgumentAttr : Tile_Attr<"Argument", "argument"> {
  let summary = "What the runtime passes for a kernel argument";
  let description = [{
    A pointer's `alignment` holds for its tensor's strides too, except for a
    stride that states its own.
  }];
  let parameters = (ins
    EnumParameter<Tile_Source>:$source,
    StringRefParameter<>:$tensor,
    DefaultValuedParameter<"unsigned", "0">:$dimension,
    DefaultValuedParameter<"unsigned", "0">:$alignment);
  let assemblyFormat = [{
    `<` $source `,` $tensor (`,` struct($dimension, $alignment)^)? `>`
  }];
}

def Tile_CountAttr : Tile_Attr<"Count", "count"> {
  let summary = "A grid or scratch size";
  let description = [{
    `ceil((base + factor * n + second_factor * m) / divisor)`, where `n` and `m`
    are the first extents of `tensor` and `second_tensor`.
  }];
  let parameters = (ins "int64_t":$base, "int64_t":$factor,
                        StringRefParameter<>:$tensor, "int64_t":$divisor,
                        DefaultValuedParameter<"int64_t", "0">:$second_factor,
                        OptionalParameter<"::mlir::StringAttr">:$second_tensor);
  let assemblyFormat = "`<` struct(params) `>`";
}

class TileOf<list<Type> elements> : Type<
    And<[RankedTensorOf<elements>.predicate,
         CPred<"::mlir::kvq::tile::isTile($_self)">]>,
    "tile of " # AnyTypeOf<elements>.summary, "::mlir::RankedTensorType">;
def AnyTile : TileOf<[AnySignlessInteger, AnyFloat]>;
def I24 : I<24>;
def MemoryTile : TileOf<[I8, I16, I24, I32, I64, F16, BF16, F32]>;

def GlobalPointer : Type<
    CPred<"$_self == ::mlir::LLVM::LLVMPointerType::get($_self.getContext(), 1)">,
    "pointer to global memory", "::mlir::LLVM::LLVMPointerType">,
    BuildableType<"::mlir::LLVM::LLVMPointerType::get($_builder.getContext(), 1)">;

def Tile_LdsType : TypeDef<Tile_Dialect, "Lds"> {
  let mnemonic = "lds";
  let summary = "a buffer in LDS";
  let description = [{
    `order` names the bit of the row or column that each bit of an element's
    place is, lowest first. Without it, the buffer is row-major. With `per_wave`,
    each wave has a buffer of its own. A `swizzled` buffer is one that the matrix
    unit reads: bits 7 to 9 of a byte's place flip its bits 4 to 6.

    ```mlir
    !kvq_tile.lds<4x8xf16, order = [c0, r0, r1, c1, c2], per_wave>
    ```
  }];
  let parameters = (ins "int64_t":$rows, "int64_t":$columns,
                        "::mlir::Type":$element,
                        ArrayRefParameter<"::mlir::kvq::Bit">:$order,
                        "bool":$perWave, "bool":$swizzled);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    /// `order`, or its default.
    Bits getAddressBits() const;
    int64_t getAlignment() const;
    /// Of one buffer, rounded up to its alignment.
    int64_t getBytes() const;
  }];
}

#endif // KVQ_DIALECT_TILE_IR_TILEBASE_TD
