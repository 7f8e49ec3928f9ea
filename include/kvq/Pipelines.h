// kvq's pipelines, for a pass manager on builtin.module. Its context must have
// the dialects of `registerDialects`.

#ifndef KVQ_PIPELINES_H
#define KVQ_PIPELINES_H

#include "mlir/IR/Location.h"

namespace mlir {
class OpPassManager;
} // namespace mlir

namespace mlir::kvq {

/// From kvq ops to their meaning in linalg and other upstream dialects.
void buildReferencePipeline(OpPassManager &passes);

/// From kvq ops to the kernels for `chip`, in the LLVM dialect. `options` is
/// what kvq-compile's --pipeline-options takes. An unknown chip or a bad option
/// is reported at `loc`, and adds no pass.
LogicalResult buildKernelPipeline(OpPassManager &passes, Location loc,
                                  StringRef chip, StringRef options = "");

} // namespace mlir::kvq

#endif // KVQ_PIPELINES_H
