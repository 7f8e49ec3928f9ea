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

def KVQ_Projection : I32Enum<"Projection", "the matrix that sketches a residual", [
    I32EnumCase<"Gaussian", 0, "gaussian">,
    I32EnumCase<"Orthogonal", 1, "orthogonal">,
    I32EnumCase<"Hadamard", 2, "hadamard">]> {
  let cppNamespace = "::mlir::kvq";
}

def KVQ_Side : I32Enum<"Side", "the keys or the values", [
    I32EnumCase<"Key", 0, "key">,
    I32EnumCase<"Value", 1, "value">]> {
  let cppNamespace = "::mlir::kvq";
}

def KVQ_Granularity : I32Enum<"Granularity", "how many numbers a parameter has", [
    I32EnumCase<"None", 0, "none">,
    I32EnumCase<"PerTensor", 1, "per_tensor">,
    I32EnumCase<"PerHead", 2, "per_head">,
    I32EnumCase<"PerChannel", 3, "per_channel">]> {
  let cppNamespace = "::mlir::kvq";
}

def KVQ_RopePairs : I32Enum<"RopePairs", "which channels RoPE turns together", [
    I32EnumCase<"None", 0, "none">,
    I32EnumCase<"Halves", 1, "halves">,
    I32EnumCase<"Neighbours", 2, "neighbours">]> {
  let cppNamespace = "::mlir::kvq";
}

class KVQ_Attr<string name, string keyword, list<Trait> traits = []>
    : AttrDef<KVQ_Dialect, name, traits> {
  let mnemonic = keyword;
}

// `overrides` declares the methods whose defaults do not fit, and `getBits`
// where no `bits` parameter does.
class KVQ_Encoding<string name, string keyword, code overrides>
    : KVQ_Attr<name, keyword, [KVQ_EncodingAttrInterface]> {
  let genVerifyDecl = 1;
  let extraClassDeclaration = overrides # [{
    SmallVector<Field> getFields(int64_t headDim) const;
    SmallVector<float> getLevels(int64_t headDim) const;
    EncodedRows encode(RowBuilder &rowBuilder, Value rows,
                       int64_t headDim) const;
    DecodeFactors decodeFactors(RowBuilder &rowBuilder, ValueRange fields) const;
    LogicalResult verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                                int64_t headDim) const;
  }];
}

class KVQ_Rotation<string name, string keyword> : KVQ_Attr<name, keyword,
    [DeclareAttrInterfaceMethods<KVQ_RotationAttrInterface>]>;

def KVQ_Centroids : OptionalParameter<"::mlir::DenseF32ArrayAttr"> {
  let printer = "printF32s($_printer, $_self)";
}

def KVQ_CodebookAttr : KVQ_Encoding<"Codebook", "codebook", [{
    bool normalizesLevels() const { return getNorm() == NormMode::Corrected; }
    bool learnsLevels() const { return getLearned(); }
    Value decodeLevels(RowBuilder &rowBuilder, Value codes,
                       int64_t headDim) const;
  }]> {
  let summary = "Lloyd-Max codes of a unit vector, and an f16 norm";
  let description = [{
    With n = ‖x‖, a channel's code is the number of midpoints between adjacent
    centroids that are ≤ x / (n + 1e-8). `bits` is 2, 3 or 4. The centroids suit
    a normal distribution of variance 1/D, unless `centroids` gives 2^bits of
    them, ascending within ±1. With `learned`, a cache's ops take such centroids
    for each head as a parameter. With c the row's vector of centroids:

    | `norm` | Stored, at most 65,504 | The row decodes to |
    |---|---|---|
    | `corrected` | n | stored · c / ‖c‖ |
    | `folded` | n / ‖c‖ | stored · c |
    | `plain` | n | stored · c |

    The stored norm is NaN if the row's sum of squares is not finite in f32.

    ```mlir
    #own = #kvq.codebook<bits = 2, norm = plain,
                         centroids = [-0.14, -0.04, 0.04, 0.14]>
    ```
  }];
  let parameters = (ins "unsigned":$bits, EnumParameter<KVQ_NormMode>:$norm,
    KVQ_Centroids:$centroids, DefaultValuedParameter<"bool", "false">:$learned);
  let assemblyFormat = "`<` struct(params) `>`";
  let builders = [AttrBuilder<(ins "unsigned":$bits, "NormMode":$norm), [{
    return $_get($_ctxt, bits, norm, ::mlir::DenseF32ArrayAttr(), false);
  }]>];
}

def KVQ_UniformAttr : KVQ_Encoding<"Uniform", "uniform", [{
    bool hasOffset() const { return true; }
    int64_t getGroupSize(int64_t headDim) const {
      return getGroup().value_or(headDim);
    }
    Value decodeLevels(RowBuilder &rowBuilder, Value codes,
                       int64_t headDim) const;
  }]> {
  let summary = "Evenly spaced codes, an f16 scale and an f16 zero";
  let description = [{
    The row is first clamped to ±65,504. Then zero = min,
    scale = max((max − min) / (2^bits − 1), 1e-8) and
    code = trunc((x − zero) / scale + 0.5). It decodes to code · scale + zero.
    `bits` is 2, 3, 4 or 8. A row that holds a NaN gets a scale of NaN. With
    `group`, each run of that many channels has a scale and a zero of its own.
  }];
  let parameters = (ins "unsigned":$bits,
    OptionalParameter<"std::optional<int64_t>">:$group);
  let assemblyFormat = "`<` struct(params) `>`";
  let builders = [AttrBuilder<(ins "unsigned":$bits), [{
    return $_get($_ctxt, bits, std::optional<int64_t>());
  }]>];
}

def KVQ_OctaveAttr : KVQ_Encoding<"Octave", "octave", [{
    bool hasBitPlanes() const { return getBits() == 3; }
  }]> {
  let summary = "Octave's Lloyd-Max codes, and an f16 scale that keeps x · x̂ = ‖x‖²";
  let description = [{
    `bits` is 3 or 4. A channel's code is that of the level nearest to x over the
    row's root mean square. With c the row's levels, the scale is ‖x‖² / (x · c).
    Codes of 3 bits lie in two planes, which [the formats](formats.md) describe.
  }];
  let parameters = (ins "unsigned":$bits);
  let assemblyFormat = "`<` struct(params) `>`";
}

def KVQ_MXFP4Attr : KVQ_Encoding<"MXFP4", "mxfp4", [{
    unsigned getBits() const { return 4; }
    int64_t getGroupSize(int64_t headDim) const;
  }]> {
  let summary = "E2M1 codes, and an E8M0 scale for every 32 channels";
  let description = [{
    A group's exponent is e = floor(log2(`scale_factor` · absmax) + 0.5), stored
    as e + 127 within 1 … 254, or as 0 for an all-zero group. x / 2^e goes to
    the nearest E2M1 value, with ties toward −∞ and no negative zero.
    `scale_factor` is an f32 that defaults to 0.156; decoding does not use it.
    A group with a NaN, or a magnitude of 2^64 or more, stores 255, which is NaN.

    With `round_up`, e = ceil(log2(absmax / 6)), so nothing is clipped. Ties then
    go to the even code, a negative number keeps its sign at zero, and an
    all-zero group stores 127.
  }];
  let parameters = (ins DefaultValuedParameter<"::mlir::FloatAttr",
      "::mlir::Builder($_ctxt).getF32FloatAttr(0.156F)">:$scale_factor,
    DefaultValuedParameter<"bool", "false">:$round_up);
  let assemblyFormat = "(`<` struct(params)^ `>`)?";
  let builders = [AttrBuilder<(ins CArg<"float", "0.156F">:$factor,
                                   CArg<"bool", "false">:$roundsUp), [{
    return $_get($_ctxt, ::mlir::Builder($_ctxt).getF32FloatAttr(factor), roundsUp);
  }]>];
}

def KVQ_NVFP4Attr : KVQ_Encoding<"NVFP4", "nvfp4", [{
    unsigned getBits() const { return 4; }
    int64_t getGroupSize(int64_t headDim) const;
  }]> {
  let summary = "E2M1 codes, and an E4M3 scale for every 16 channels";
  let description = [{
    A group's scale is max(absmax · f32(1/6), 2^-9), rounded to E4M3 and at most
    448. x · f32(1 / scale) goes to the nearest E2M1 value, with ties to the even
    code, and keeps its sign. A group with a NaN stores a scale of NaN. Decoding
    ignores a scale's sign. With `transposed`, scale s of n lies at byte
    (n / 4) · (s mod 4) + s div 4, and n must be a power of two from 4 on.

    NVFP4's second, f32 scale is the format's `key_scale` or `value_scale`.
  }];
  let parameters = (ins DefaultValuedParameter<"bool", "false">:$transposed);
  let assemblyFormat = "(`<` struct(params)^ `>`)?";
  let genVerifyDecl = 0;
}

def KVQ_ScaledFP8Attr : KVQ_Encoding<"ScaledFP8", "scaled_fp8", [{
    Value decodeLevels(RowBuilder &rowBuilder, Value codes,
                       int64_t headDim) const;
    unsigned getBits() const { return 8; }
    FloatType getCodeType() const;
    int64_t getGroupSize(int64_t /*headDim*/) const { return getGroup(); }
  }]> {
  let summary = "OCP's E4M3 codes, and an f32 scale for each group of channels";
  let description = [{
    A group's scale is max(absmax · f32(1/448), 1e-4), rounded up to a power of
    two, and x / scale is rounded to the nearest even. Decoding takes any scale
    that is not negative. A group with a NaN, or a magnitude of 2^64 or more,
    stores a scale of NaN.

    ```mlir
    #deepseek = #kvq.scaled_fp8<group = 128>
    ```
  }];
  let parameters = (ins "int64_t":$group);
  let assemblyFormat = "`<` struct(params) `>`";
}

def KVQ_FloatEncodingAttr : KVQ_Encoding<"FloatEncoding", "float", [{
    Value decodeLevels(RowBuilder &rowBuilder, Value codes,
                       int64_t headDim) const;
    unsigned getBits() const { return getCodeType().getWidth(); }
    FloatType getCodeType() const { return cast<FloatType>(getElement()); }
  }]> {
  let summary = "Plain bf16, f16, f8E4M3FN or f8E4M3FNUZ, with no fields";
  let description = [{
    x / `scale` is rounded to the nearest even and saturates at the type's
    largest finite value. A NaN stays a NaN. It decodes to stored · `scale`.
    Only the FP8 types take a `scale`, which defaults to 1. `f8E4M3FN` is OCP's
    E4M3, and `f8E4M3FNUZ` is the MI300's, in which the same bits are worth half.

    ```mlir
    #plain = #kvq.float<bf16>
    #scaled = #kvq.float<f8E4M3FN, scale = 0.5>
    ```
  }];
  let parameters = (ins "::mlir::Type":$element,
    DefaultValuedParameter<"::mlir::FloatAttr",
      "::mlir::Builder($_ctxt).getF32FloatAttr(1)">:$scale);
  let assemblyFormat = "`<` $element (`,` `scale` `=` custom<F32>($scale)^)? `>`";
  let builders = [AttrBuilderWithInferredContext<(ins "Type":$element), [{
    ::mlir::MLIRContext *context = element.getContext();
    return $_get(context, element, ::mlir::Builder(context).getF32FloatAttr(1));
  }]>];
}

def KVQ_QJLAttr : KVQ_Encoding<"QJL", "qjl", [{
    bool hasSketch() const { return true; }
    Sketch getSketch(int64_t headDim) const;
  }]> {
  let summary = "A codebook, and the signs of a projection of its residual";
  let description = [{
    For keys, whose inner products it estimates without bias. `bits` is 2, 3
    or 4. With n = ‖x‖ and u = x / (n + 1e-8), a code's low `bits` − 1 bits are
    those of `#kvq.codebook`, with centroids c. Its top bit is set where
    S · (u − c) < 0. The fields are n and γ = ‖u − c‖, both f16. With s = ±1 from
    the top bits, the row decodes to n · (c + γ · κ · Sᵀ · s).

    | `projection` | S, from `seed` | κ |
    |---|---|---|
    | `gaussian` | Standard normal elements | √(π/2) / D |
    | `orthogonal` | That of `#kvq.orthogonal` | √π · Γ((D+1)/2) / (D · Γ(D/2)) |
    | `hadamard` | That of `#kvq.hadamard` | The same |

    ```mlir
    #sketched = #kvq.qjl<bits = 4, projection = orthogonal, seed = 7>
    ```
  }];
  let parameters = (ins "unsigned":$bits,
    EnumParameter<KVQ_Projection>:$projection,
    DefaultValuedParameter<"uint64_t", "0">:$seed);
  let assemblyFormat = "`<` struct(params) `>`";
}

def KVQ_HadamardAttr : KVQ_Rotation<"Hadamard", "hadamard"> {
  let summary = "Sylvester-order Hadamard blocks, after optional signs";
  let description = [{
    A block's size is the largest power of two that divides D. It is computed in
    f32 by butterflies of stride 1, 2, 4 and so on. The low index takes
    low + high and the high index low − high, and each stage multiplies by
    f32(1/√2) with no FMA contraction. With a `seed`, each channel is first
    multiplied by a sign that [the seed gives](formats.md), and with `signs` by
    its own `+` or `-`. With `interleaved`, each eight results come out in the
    order 0, 4, 1, 5, 2, 6, 3, 7.

    ```mlir
    #signed = #kvq.hadamard<seed = 7>
    ```
  }];
  let parameters = (ins OptionalParameter<"std::optional<uint64_t>">:$seed,
    OptionalParameter<"::mlir::StringAttr">:$signs,
    DefaultValuedParameter<"bool", "false">:$interleaved);
  let assemblyFormat = "(`<` struct(params)^ `>`)?";
  let builders = [AttrBuilder<(ins), [{
    return $_get($_ctxt, std::optional<uint64_t>(), ::mlir::StringAttr(), false);
  }]>];
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    static constexpr float stageScale = 0.70710678F;
  }];
}

def KVQ_OrthogonalAttr : KVQ_Rotation<"Orthogonal", "orthogonal"> {
  let summary = "A dense orthogonal matrix, seeded or supplied";
  let description = [{
    A row x maps to M · x, summed in f32 in any order. M is either `matrix`,
    whose rows must be orthonormal as far as rounding to f16 allows, or
    [what `seed` gives](formats.md).

    ```mlir
    #seeded = #kvq.orthogonal<seed = 7>
    #swap = #kvq.orthogonal<matrix = dense<[[0.0, 1.0], [1.0, 0.0]]> : tensor<2x2xf32>>
    ```
  }];
  let parameters = (ins OptionalParameter<"std::optional<uint64_t>">:$seed,
    OptionalParameter<"::mlir::DenseElementsAttr">:$matrix);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def KVQ_PartAttr : KVQ_Attr<"Part", "part"> {
  let summary = "Neighbouring channels of a key, stored in their own way";
  let description = [{
    A part is rotated and encoded as if it were a whole row.

    ```mlir
    #rope = #kvq.part<channels = 64, encoding = #kvq.float<f8E4M3FN>>
    ```
  }];
  let parameters = (ins "int64_t":$channels,
    "::mlir::kvq::EncodingAttrInterface":$encoding,
    OptionalParameter<"::mlir::kvq::RotationAttrInterface">:$rotation);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def KVQ_FormatAttr : KVQ_Attr<"Format", "format"> {
  let summary = "What the bytes of a cache mean";
  let description = [{
    An encoding and an optional rotation for each side, and a layout.
    A preset is a name for such a combination, so these two are one attribute:

    ```mlir
    #named = #kvq.format<preset = "turboquant_4bit_nc", layout = soa>
    #spelled = #kvq.format<key = #kvq.codebook<bits = 4, norm = folded>,
                           value = #kvq.uniform<bits = 4>,
                           key_rotation = #kvq.hadamard, layout = soa>
    ```

    The key may instead be a list of parts, which take its channels in order.

    ```mlir
    #mixed = #kvq.format<
        key = [#kvq.part<channels = 128, rotation = #kvq.hadamard,
                         encoding = #kvq.codebook<bits = 4, norm = folded>>,
               #kvq.part<channels = 64, encoding = #kvq.float<bf16>>],
        value = #kvq.uniform<bits = 4>, layout = soa>
    ```

    These fields declare parameters: tensors that the ops take at run time, in
    the order of the table. A row x is stored as `matrix · ((x − mean) / scale)`,
    rotated and encoded. Beside a preset, a field replaces the preset's.

    | Field | Parameter |
    |---|---|
    | `key_scale`, `value_scale` | f32 `[1]` for `per_tensor`, `[Hk]` for `per_head`, `[Hk, D]` for `per_channel` |
    | `key_mean`, `value_mean` = `true` | f32 `[Hk, D]` |
    | `key_matrix`, `value_matrix` = `true` | f32 `[Hk, D, D]`, orthogonal. A row is on its left |
    | A `learned` codebook | `key_centroids`, `value_centroids`: f32 `[Hk, 2^bits]` |
    | `rope` = `halves` or `neighbours`, and `rope_channels` | `rope_table`: f16 `[?, rope_channels]`, by which the key's mean [turns](formats.md). A store or load also takes `positions`, i32 `[tokens]` |
    | `raw_first`, `raw_last` | Attention takes `raw_cache`, of unrotated bf16 or f16, and `raw_slots`, i32 `[batch, raw_first + raw_last]`. It reads that many of each sequence's first and last tokens from there |

    ```mlir
    #calibrated = #kvq.format<preset = "fp8", key_scale = per_head,
                              value_scale = per_head, layout = aos>
    #first_only = #kvq.format<preset = "kvq_4bit", raw_last = 0, layout = soa>
    #octave = #kvq.format<preset = "octave_k3v4", head_dim = 256,
                          rope_channels = 64, layout = aos>
    ```

    With `latent`, attention's key is the value followed by the stored key, as in
    MLA: the value is the latent, and the stored key is the RoPE part. A slot then
    holds its value first. Beside a preset, the latent is stored as the preset's
    key would be, and the RoPE part in bf16, or in the preset's own floats.

    ```mlir
    #latent = #kvq.format<preset = "turboquant_4bit_nc", latent = true, layout = soa>
    ```

    Under `aos` a block is `[BS][Hk][K codes, K fields, V codes, V fields]`.
    Under `soa` it is `[BS][Hk][K codes, V codes]` followed by
    `[Hk][each K field, each V field][BS][count]`. In both, each part of a key
    stands where a whole key would. Codes are packed LSB first and fields are
    little-endian. With `fields_last`, an `aos` slot has its fields after all its
    codes. `slot_alignment` pads it to a multiple of that many bytes.
  }];
  let parameters = (ins "::mlir::kvq::FormatFields":$fields);
  let genVerifyDecl = 1;
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    /// Empty when no preset has this format.
    StringRef getPresetName() const;

    CacheLayout getLayout() const { return getFields().layout; }
    /// These two are null for a key of several parts, and the second for a side
    /// with no rotation.
    EncodingAttrInterface getEncoding(Side side) const {
      return getFields().of(side).encoding;
    }
    RotationAttrInterface getRotation(Side side) const {
      return getFields().of(side).rotation;
    }
    bool isLatent() const { return getFields().isLatent; }
    /// Empty for a key that is encoded whole.
    SmallVector<PartAttr> getKeyParts() const;
    /// Whether some part of the side has a rotation.
    bool rotates(Side side) const;
    /// Whether an encoding and a rotation say all there is of each side, so
    /// that `kvq.rotate` and `kvq.quantize` can make what it stores.
    bool hasWholeRows() const;
    /// Whether it is bf16 or f16, and nothing more.
    bool isPlain() const;
  }];
}

#endif // KVQ_DIALECT_KVQ_IR_KVQATTRS_TD
