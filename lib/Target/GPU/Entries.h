// What the manifest says of a GPU entry: its launches and its scratch.

#ifndef KVQ_LIB_TARGET_GPU_ENTRIES_H
#define KVQ_LIB_TARGET_GPU_ENTRIES_H

#include "InstructionSet.h"
#include "kvq/Bundle/Manifest.h"
#include "mlir/IR/BuiltinOps.h"

namespace mlir::kvq {

/// Completes `entries`, whose functions are in `program`. Their ops name the
/// kernels in `kernels`, which `code` was built from.
LogicalResult describeLaunches(ModuleOp program, Operation *kernels,
                               const CodeObject &code,
                               MutableArrayRef<::kvq::bundle::Entry> entries);

} // namespace mlir::kvq

#endif // KVQ_LIB_TARGET_GPU_ENTRIES_H
