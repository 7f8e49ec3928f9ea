// From the LLVM dialect to code for the processors that have a vector unit.

#ifndef KVQ_LIB_TARGET_CPU_CODEGEN_H
#define KVQ_LIB_TARGET_CPU_CODEGEN_H

#include "kvq/Target/CodeGen.h"
#include "kvq/Target/VectorUnit.h"
#include "mlir/IR/BuiltinOps.h"

namespace mlir::kvq {

/// The code needs only libc and libm.
LogicalResult emitHostCode(ModuleOp module, const VectorUnit &unit,
                           CodeKind kind, raw_ostream &os);

} // namespace mlir::kvq

#endif // KVQ_LIB_TARGET_CPU_CODEGEN_H
