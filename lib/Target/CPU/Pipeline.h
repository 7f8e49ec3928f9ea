// From kvq ops to their reference in the LLVM dialect.

#ifndef KVQ_LIB_TARGET_CPU_PIPELINE_H
#define KVQ_LIB_TARGET_CPU_PIPELINE_H

#include "mlir/Pass/PassManager.h"

namespace mlir::kvq {

void addBufferization(OpPassManager &passes, bool acrossFunctions);
void addHostLowering(OpPassManager &passes);

} // namespace mlir::kvq

#endif // KVQ_LIB_TARGET_CPU_PIPELINE_H
