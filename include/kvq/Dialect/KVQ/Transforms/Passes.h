// Passes within the graph level.

#ifndef KVQ_DIALECT_KVQ_TRANSFORMS_PASSES_H
#define KVQ_DIALECT_KVQ_TRANSFORMS_PASSES_H

#include "mlir/Pass/Pass.h"

namespace mlir::kvq {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kvq/Dialect/KVQ/Transforms/Passes.h.inc"

void populateFuseRotationPatterns(RewritePatternSet &patterns);

} // namespace mlir::kvq

#endif // KVQ_DIALECT_KVQ_TRANSFORMS_PASSES_H
