#ifndef KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_QUERYSCALARS_H
#define KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_QUERYSCALARS_H

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::kvq::wg {

/// Moves the numbers that a loop over steps holds for each query, such as its
/// unit and its shift, from registers to each wave's own LDS.
void keepQueryScalarsInLds(scf::ForOp steps);
/// The same for those that only a branch of the step reads.
void keepRareScalarsInLds(scf::ForOp steps);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_QUERYSCALARS_H
