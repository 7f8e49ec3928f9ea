// Finds the kernels of a program that can be tuned.

#ifndef KVQ_LIB_TUNING_KERNELS_H
#define KVQ_LIB_TUNING_KERNELS_H

#include "kvq/Compiler/Compiler.h"
#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::tuning {

struct Kernel {
  /// Its `describeForTuning`.
  std::string description;
  /// For people.
  std::string title;
  wg::SweepKind kind;
  const Target *target;
  /// One that has such a kernel, and that tuning can make inputs for.
  LayerConfig layer;
  Attribute schedule;
};

/// Leaves `program` as it is, and warns of each op that cannot be tuned.
FailureOr<std::vector<Kernel>> listKernels(ModuleOp program,
                                           const Backend &backend);

} // namespace mlir::kvq::tuning

#endif // KVQ_LIB_TUNING_KERNELS_H
