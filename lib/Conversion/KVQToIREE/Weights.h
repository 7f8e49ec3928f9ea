// A model's weights, which IREE loads from a file beside the module.

#ifndef KVQ_LIB_CONVERSION_KVQTOIREE_WEIGHTS_H
#define KVQ_LIB_CONVERSION_KVQTOIREE_WEIGHTS_H

#include "mlir/IR/BuiltinOps.h"

namespace mlir::kvq::iree {

/// Replaces each argument that has `kvq.weight` by the parameter of its name,
/// in the scope "model". Functions share the weights that they name alike.
LogicalResult turnWeightsIntoParameters(ModuleOp module);

} // namespace mlir::kvq::iree

#endif // KVQ_LIB_CONVERSION_KVQTOIREE_WEIGHTS_H
