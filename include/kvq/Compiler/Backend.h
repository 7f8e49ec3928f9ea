// What the driver needs from a target: the way from fused graph IR to a bundle.

#ifndef KVQ_COMPILER_BACKEND_H
#define KVQ_COMPILER_BACKEND_H

#include "kvq/Bundle/Manifest.h"
#include "kvq/Conversion/TunedSchedules.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/PassManager.h"

namespace mlir::kvq {

struct BackendOptions {
  std::string chip;
  /// Fixes the number of parts for each sequence. Positive.
  std::optional<int64_t> splits;
  /// "name=value name=value", for the backend's own pipeline.
  std::string pipelineOptions;
  /// For a GPU's kernels, where no option decides their schedules.
  TunedSchedules tuned;
};

/// A level that `--emit` can show.
struct Stage {
  StringRef name;
  /// Adds the module passes that lead here from the stage before. Optional.
  std::function<void(OpPassManager &)> addPasses;
  /// Prints a level that is not MLIR. Optional.
  std::function<LogicalResult(ModuleOp, raw_ostream &)> print;
  /// Whether a program is beyond this level already, where the passes would
  /// only reorder it. Optional.
  std::function<bool(ModuleOp)> isPassed;
};

using StageRunner = function_ref<LogicalResult(ModuleOp, ArrayRef<Stage>)>;

struct Bundle {
  ::kvq::bundle::Manifest manifest;
  /// The contents of the file that `manifest.codeObject` names.
  std::string codeObject;
};

class Backend {
public:
  virtual ~Backend() = default;

  /// In order. The stages may refer to this object.
  virtual SmallVector<Stage> getStages() const = 0;

  /// Whether `op`, at the top of a program, holds kernels that a stage made.
  /// Such a program is fused already, and each stage leaves alone what it has
  /// passed.
  virtual bool holdsKernels(Operation *) const { return false; }

  /// Why `tuned` would have no effect, if so.
  virtual std::optional<std::string> findTuningObstacle() const {
    return "expected --chip to be a GPU, but got cpu";
  }

  /// Has `run` take `module` through the stages, and generates its code.
  /// `entries` has the name and the tensors of each public function, and
  /// nothing else yet.
  virtual FailureOr<Bundle> build(ModuleOp module,
                                  std::vector<::kvq::bundle::Entry> entries,
                                  StageRunner run) const = 0;
};

/// Reports an unknown chip or a bad option at `loc`, and then returns null.
std::unique_ptr<Backend> createBackend(Location loc,
                                       const BackendOptions &options);

} // namespace mlir::kvq

#endif // KVQ_COMPILER_BACKEND_H
