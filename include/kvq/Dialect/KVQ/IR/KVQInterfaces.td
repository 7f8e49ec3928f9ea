#ifndef KVQ_DIALECT_KVQ_IR_KVQINTERFACES_TD
#define KVQ_DIALECT_KVQ_IR_KVQINTERFACES_TD

include "mlir/IR/OpBase.td"

defvar KVQ_VerifyHeadDim = InterfaceMethod<
  "Says why rows of `headDim` channels do not fit, if they do not.",
  "::llvm::LogicalResult", "verifyHeadDim",
  (ins "::llvm::function_ref<::mlir::InFlightDiagnostic()>":$emitError,
       "int64_t":$headDim)>;

def KVQ_EncodingAttrInterface : AttrInterface<"EncodingAttrInterface"> {
  let cppNamespace = "::mlir::kvq";
  let description = [{
    How a row of floats becomes codes and fields. `encode`, `decodeLevels` and
    `decodeFactors` are the only statement of that arithmetic: every target
    calls them.
  }];
  let methods = [
    InterfaceMethod<"The width of one code.", "unsigned", "getBits">,
    InterfaceMethod<"What is stored after a row's codes, in order.",
      "::llvm::SmallVector<::mlir::kvq::Field>", "getFields",
      (ins "int64_t":$headDim)>,
    InterfaceMethod<"The number of channels that share a scale.",
      "int64_t", "getGroupSize", (ins "int64_t":$headDim), "",
      "return headDim;">,
    InterfaceMethod<
      "The value of each code before scaling. Empty for 16-bit floats.",
      "::llvm::SmallVector<float>", "getLevels", (ins "int64_t":$headDim)>,
    InterfaceMethod<"The f32 level of each i32 code.",
      "::mlir::Value", "decodeLevels",
      (ins "::mlir::kvq::RowBuilder &":$rowBuilder, "::mlir::Value":$codes,
           "int64_t":$headDim), "",
      "return rowBuilder.lookup(codes, $_attr.getLevels(headDim));">,
    InterfaceMethod<"The float type whose bits the codes are, or null.",
      "::mlir::FloatType", "getCodeType", (ins), "", "return {};">,
    InterfaceMethod<
      "Whether decoding divides a row's levels by their `levelNorm`.",
      "bool", "normalizesLevels", (ins), "", "return false;">,
    InterfaceMethod<
      "Whether the levels are the builder's `learnedLevels`, not `getLevels`.",
      "bool", "learnsLevels", (ins), "", "return false;">,
    InterfaceMethod<
      "Whether 3-bit codes lie in two planes. The high one is the last field.",
      "bool", "hasBitPlanes", (ins), "", "return false;">,
    InterfaceMethod<"Whether `decodeFactors` gives an offset.",
      "bool", "hasOffset", (ins), "", "return false;">,
    InterfaceMethod<"Whether `getSketch` may be called.",
      "bool", "hasSketch", (ins), "", "return false;">,
    InterfaceMethod<"The second term of a decoded row.",
      "::mlir::kvq::Sketch", "getSketch", (ins "int64_t":$headDim), "",
      "return {};">,
    InterfaceMethod<"Quantizes f32 rows.",
      "::mlir::kvq::EncodedRows", "encode",
      (ins "::mlir::kvq::RowBuilder &":$rowBuilder, "::mlir::Value":$rows,
           "int64_t":$headDim)>,
    InterfaceMethod<"Turns stored fields into scales and an offset.",
      "::mlir::kvq::DecodeFactors", "decodeFactors",
      (ins "::mlir::kvq::RowBuilder &":$rowBuilder,
           "::mlir::ValueRange":$fields)>,
    KVQ_VerifyHeadDim,
  ];
}

def KVQ_RotationAttrInterface : AttrInterface<"RotationAttrInterface"> {
  let cppNamespace = "::mlir::kvq";
  let description = "An orthogonal map of a row's channels.";
  let methods = [
    InterfaceMethod<"The map itself, which every target applies.",
      "::mlir::kvq::ChannelMap", "getMap", (ins "int64_t":$headDim)>,
    KVQ_VerifyHeadDim,
  ];
}

#endif // KVQ_DIALECT_KVQ_IR_KVQINTERFACES_TD
