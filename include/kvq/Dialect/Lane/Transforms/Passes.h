// The passes within the lane level.

#ifndef KVQ_DIALECT_LANE_TRANSFORMS_PASSES_H
#define KVQ_DIALECT_LANE_TRANSFORMS_PASSES_H

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Pass/Pass.h"

namespace mlir::kvq::lane {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kvq/Dialect/Lane/Transforms/Passes.h.inc"

} // namespace mlir::kvq::lane

#endif // KVQ_DIALECT_LANE_TRANSFORMS_PASSES_H
