// Whether a graph op and the kernels that it names still fit together. A user
// may have edited either.

#ifndef KVQ_DIALECT_WORKGROUP_TRANSFORMS_OPCHECKS_H
#define KVQ_DIALECT_WORKGROUP_TRANSFORMS_OPCHECKS_H

#include "kvq/Dialect/Workgroup/IR/Workgroup.h"

namespace mlir::kvq::wg {

/// The role of one of a kernel's tensors.
StringRef roleOf(Value tensor);

LogicalResult checkKernelsOf(Operation *op, ArrayRef<KernelOp> kernels);

} // namespace mlir::kvq::wg

#endif // KVQ_DIALECT_WORKGROUP_TRANSFORMS_OPCHECKS_H
