// What a sweep's kernel takes of a compute unit, read from its IR.

#ifndef KVQ_LIB_CONVERSION_KVQTOWORKGROUP_FOOTPRINT_H
#define KVQ_LIB_CONVERSION_KVQTOWORKGROUP_FOOTPRINT_H

#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::wg {

struct Footprint {
  /// The most registers of a lane that hold tiles at once: in a step of the
  /// loop, and anywhere.
  int64_t stepRegisters = 0, mostRegisters = 0;
  /// Of the buffers that the whole workgroup shares.
  int64_t sharedLdsBytes = 0;
  /// Of all buffers, and of each further stage.
  int64_t ldsBytes = 0, stageBytes = 0;
};

/// Builds the kernel with this schedule, on the side, down to the tile level.
FailureOr<Footprint> measureFootprint(const Sweep &sweep,
                                      ScheduleAttr schedule);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_KVQTOWORKGROUP_FOOTPRINT_H
