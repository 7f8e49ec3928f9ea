#ifndef KVQ_CONVERSION_KVQTOLINALG_PASSES_TD
#define KVQ_CONVERSION_KVQTOLINALG_PASSES_TD

include "mlir/Pass/PassBase.td"

def ConvertKVQToLinalgPass : Pass<"convert-kvq-to-linalg", "::mlir::ModuleOp"> {
  let summary = "Lowers every kvq op to its reference meaning";
  let description = [{
    The result holds only upstream ops on tensors. Caches and quantized rows
    become their `i8` storage, in function signatures and `scf` ops too.

    Each op becomes a loop over tokens, whose body works on all heads of one
    token in f32. Attention is an online softmax that reads only the tokens of
    its sequence. A write threads the cache through its loops, so
    `--one-shot-bufferize` updates it in place.
  }];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::linalg::LinalgDialect",
    "::mlir::math::MathDialect", "::mlir::scf::SCFDialect",
    "::mlir::tensor::TensorDialect"];
}

#endif // KVQ_CONVERSION_KVQTOLINALG_PASSES_TD
