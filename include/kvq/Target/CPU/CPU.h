// The cpu target: vector kernels, and the reference lowering for all else.

#ifndef KVQ_TARGET_CPU_CPU_H
#define KVQ_TARGET_CPU_CPU_H

#include "kvq/Compiler/Backend.h"
#include "mlir/Pass/Pass.h"

namespace mlir::kvq {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kvq/Target/CPU/Passes.h.inc"

/// --kvq-bufferize-for-cpu, --kvq-lower-buffers-to-llvm, and the conversions.
void registerCPUPipelines();

/// The one launch of an entry on the cpu.
::kvq::bundle::Launch getCPULaunch(StringRef entry,
                                   ArrayRef<::kvq::bundle::Tensor> tensors);

/// Reports a bad option at `loc`, and then returns null.
std::unique_ptr<Backend> createCPUBackend(Location loc,
                                          const BackendOptions &options);

} // namespace mlir::kvq

#endif // KVQ_TARGET_CPU_CPU_H
