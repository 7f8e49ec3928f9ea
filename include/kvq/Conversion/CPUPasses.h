// From the graph level to the cpu's vector code.

#ifndef KVQ_CONVERSION_CPUPASSES_H
#define KVQ_CONVERSION_CPUPASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace mlir::kvq {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kvq/Conversion/CPUPasses.h.inc"

/// The variable through which the kernels find the host's threads.
inline constexpr StringLiteral parallelForName = "kvq_parallel_for";

} // namespace mlir::kvq

#endif // KVQ_CONVERSION_CPUPASSES_H
