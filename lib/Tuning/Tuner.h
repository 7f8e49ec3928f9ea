// kvq-compile --tune.

#ifndef KVQ_LIB_TUNING_TUNER_H
#define KVQ_LIB_TUNING_TUNER_H

#include "kvq/Compiler/Backend.h"

namespace mlir::kvq {

struct TuningOptions {
  /// The sequences of a decode, and the tokens of each sequence.
  int64_t batch = 32, context = 8192;
};

/// Finds the best schedule of each distinct kernel of the programs, saves it in
/// `scheduleFile` at once, and tells `log`.
LogicalResult tune(Location loc, ArrayRef<ModuleOp> programs,
                   const BackendOptions &backend, const TuningOptions &options,
                   StringRef scheduleFile, raw_ostream &log);

} // namespace mlir::kvq

#endif // KVQ_LIB_TUNING_TUNER_H
