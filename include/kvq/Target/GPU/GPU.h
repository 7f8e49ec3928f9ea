// The pipelines and the backend that every GPU shares.

#ifndef KVQ_TARGET_GPU_GPU_H
#define KVQ_TARGET_GPU_GPU_H

#include "kvq/Compiler/Backend.h"
#include "kvq/Target/Target.h"

namespace mlir::kvq {

void registerGPUDialects(DialectRegistry &registry);
/// The passes from graph to ISA level, and the pipelines made of them.
void registerGPUPasses();

/// Reports a bad option at `loc`, and then returns null.
std::unique_ptr<Backend> createGPUBackend(Location loc, const Target &target,
                                          const BackendOptions &options);

} // namespace mlir::kvq

#endif // KVQ_TARGET_GPU_GPU_H
