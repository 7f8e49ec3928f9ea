// From the LLVM dialect to code for any processor of this machine's kind.

#ifndef KVQ_LIB_TARGET_CPU_CODEGEN_H
#define KVQ_LIB_TARGET_CPU_CODEGEN_H

#include "kvq/Target/CodeGen.h"
#include "mlir/IR/BuiltinOps.h"

namespace mlir::kvq {

/// The code needs only libc and libm.
LogicalResult emitHostCode(ModuleOp module, CodeKind kind, raw_ostream &os);

} // namespace mlir::kvq

#endif // KVQ_LIB_TARGET_CPU_CODEGEN_H
