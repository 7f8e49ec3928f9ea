// The search for a schedule only estimates a kernel's registers. Where the
// compile report then shows spills, leaner schedules are compiled
// until one has none.

#ifndef KVQ_LIB_TARGET_GPU_STEPDOWN_H
#define KVQ_LIB_TARGET_GPU_STEPDOWN_H

#include "InstructionSet.h"
#include "kvq/Conversion/TunedSchedules.h"

#include "mlir/IR/BuiltinOps.h"

namespace mlir::kvq {

/// A program that has been through every stage, and its code.
struct CompiledProgram {
  ModuleOp module;
  CodeObject code;
  /// Null if `module` is the caller's.
  OwningOpRef<ModuleOp> owner;
};

/// `first` is what `compile` made of a copy of `scheduled`, a program at the
/// level `lowering`. This gives the result that spills in the fewest kernels,
/// and leaves its schedules in `scheduled`. Tuned kernels keep theirs.
CompiledProgram stepDown(ModuleOp scheduled, CompiledProgram first,
                         const TunedSchedules &tuned,
                         function_ref<FailureOr<CodeObject>(ModuleOp)> compile);

} // namespace mlir::kvq

#endif // KVQ_LIB_TARGET_GPU_STEPDOWN_H
