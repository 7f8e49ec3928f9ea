#ifndef KVQ_DIALECT_KVQ_IR_KVQATTRS_TD
#define KVQ_DIALECT_KVQ_IR_KVQATTRS_TD

include "kvq/Dialect/KVQ/IR/KVQBase.td"
include "kvq/Dialect/KVQ/IR/KVQInterfaces.td"
include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"

def KVQ_CacheLayout : I32Enum<"CacheLayout", "order of the bytes in a block", [
    I32EnumCase<"AoS", 0, "aos">, I32EnumCase<"SoA", 1, "soa">]> {
  let cppNamespace = "::mlir::kvq";
}

def KVQ_NormMode : I32Enum<"NormMode", "what a codebook's norm field holds", [
    I32EnumCase<"Corrected", 0, "corrected">,
    I32EnumCase<"Folded", 1, "folded">,
    I32EnumCase<"Plain", 2, "plain">]> {
  let cppNamespace = "::mlir::kvq";
}

class KVQ_Attr<string name, string keyword, list<Trait> traits = []>
    : AttrDef<KVQ_Dialect, name, traits> {
  let mnemonic = keyword;
}

class KVQ_Encoding<string name, string keyword>
    : KVQ_Attr<name, keyword, [KVQ_EncodingAttrInterface]> {
  let genVerifyDecl = 1;
  // `getBits` is left out because a `bits` parameter already declares it.
  code encodingMethods = [{
    SmallVector<Field> getFields(int64_t headDim) const;
    int64_t getGroupSize(int64_t headDim) const;
    SmallVector<float> getLevels(int64_t headDim) const;
    bool normalizesLevels() const;
    EncodedRows encode(RowBuilder &rowBuilder, Value rows) const;
    DecodeFactors decodeFactors(RowBuilder &rowBuilder, ValueRange fields) const;
    LogicalResult verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                                int64_t headDim) const;
  }];
  let extraClassDeclaration = encodingMethods;
}

def KVQ_CodebookAttr : KVQ_Encoding<"Codebook", "codebook"> {
  let summary = "Lloyd-Max codes of a unit vector, and an f16 norm";
  let description = [{
    With n = ‖x‖, a channel's code is the number of midpoints between adjacent
    centroids that are ≤ x / (n + 1e-8). The centroids suit a normal
    distribution of variance 1/D. With c the row's vector of centroids:

    | `norm` | Stored, at most 65,504 | The row decodes to |
    |---|---|---|
    | `corrected` | n | stored · c / ‖c‖ |
    | `folded` | n / ‖c‖ | stored · c |
    | `plain` | n | stored · c |
  }];
  let parameters = (ins "unsigned":$bits, EnumParameter<KVQ_NormMode>:$norm);
  let assemblyFormat = "`<` struct(params) `>`";
}

def KVQ_UniformAttr : KVQ_Encoding<"Uniform", "uniform"> {
  let summary = "Evenly spaced codes, an f16 scale and an f16 zero";
  let description = [{
    The row is first clamped to ±65,504. Then zero = min,
    scale = max((max − min) / (2^bits − 1), 1e-8) and
    code = trunc((x − zero) / scale + 0.5). It decodes to code · scale + zero.
  }];
  let parameters = (ins "unsigned":$bits);
  let assemblyFormat = "`<` struct(params) `>`";
}

def KVQ_MXFP4Attr : KVQ_Encoding<"MXFP4", "mxfp4"> {
  let summary = "E2M1 codes, and an E8M0 scale for every 32 channels";
  let description = [{
    A group's exponent is e = floor(log2(`scale_factor` · absmax) + 0.5), stored
    as e + 127 within 1 … 254, or as 0 for an all-zero group. x / 2^e goes to
    the nearest E2M1 value, with ties toward −∞ and no negative zero.
    `scale_factor` is an f32 that defaults to 0.156; decoding does not use it.
  }];
  let parameters = (ins DefaultValuedParameter<"::mlir::FloatAttr",
      "::mlir::Builder($_ctxt).getF32FloatAttr(0.156F)">:$scale_factor);
  let assemblyFormat = "(`<` struct(params)^ `>`)?";
  let builders = [AttrBuilder<(ins), [{
    return $_get($_ctxt, ::mlir::Builder($_ctxt).getF32FloatAttr(0.156F));
  }]>];
  let extraClassDeclaration = encodingMethods # [{
    unsigned getBits() const { return 4; }
  }];
}

def KVQ_HadamardAttr : KVQ_Attr<"Hadamard", "hadamard",
    [DeclareAttrInterfaceMethods<KVQ_RotationAttrInterface>]> {
  let summary = "The Sylvester-order Hadamard matrix over √D";
  let description = [{
    Computed in f32 by butterflies of stride 1, 2, … D/2. The low index takes
    low + high and the high index low − high, and each stage multiplies by
    f32(1/√2) with no FMA contraction. It is its own inverse.
  }];
  let extraClassDeclaration = [{
    static constexpr float stageScale = 0.70710678F;
  }];
}

def KVQ_FormatAttr : KVQ_Attr<"Format", "format"> {
  let summary = "What the bytes of a cache mean";
  let description = [{
    An encoding for each side, an optional rotation of the keys, and a layout.
    A preset is a name for such a combination, so these two are one attribute:

    ```mlir
    #named = #kvq.format<preset = "turboquant_4bit_nc", layout = soa>
    #spelled = #kvq.format<key = #kvq.codebook<bits = 4, norm = folded>,
                           value = #kvq.uniform<bits = 4>,
                           key_rotation = #kvq.hadamard, layout = soa>
    ```

    Under `aos` a block is `[BS][Hk][K codes, K fields, V codes, V fields]`.
    Under `soa` it is `[BS][Hk][K codes, V codes]` followed by
    `[Hk][each K field, each V field][BS][count]`. Codes are packed LSB first
    and fields are little-endian.
  }];
  let parameters = (ins
    "::mlir::kvq::EncodingAttrInterface":$key,
    "::mlir::kvq::EncodingAttrInterface":$value,
    OptionalParameter<"::mlir::kvq::RotationAttrInterface">:$key_rotation,
    EnumParameter<KVQ_CacheLayout>:$layout);
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    static SmallVector<StringRef> getPresetNames();
    /// Null when no preset has this name.
    static FormatAttr getPreset(MLIRContext *context, StringRef name,
                                CacheLayout layout);
    /// Empty when no preset has this format.
    StringRef getPresetName() const;

    EncodingAttrInterface getEncoding(Side side) const {
      return side == Side::Key ? getKey() : getValue();
    }
    LogicalResult verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                                int64_t headDim) const;
  }];
}

#endif // KVQ_DIALECT_KVQ_IR_KVQATTRS_TD
