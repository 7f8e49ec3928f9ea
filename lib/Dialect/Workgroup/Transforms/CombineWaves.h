// Reductions over elements that different waves hold.

#ifndef KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_COMBINEWAVES_H
#define KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_COMBINEWAVES_H

#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::wg {

/// Rewrites each into one within a wave, an exchange of the waves' results, and
/// one over those.
void combineWaves(ForEachSplitOp splits, const Sweep &sweep);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_COMBINEWAVES_H
