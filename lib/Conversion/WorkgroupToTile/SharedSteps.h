// Where the workgroups of a prefill keep the steps that they decode for each
// other.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SHAREDSTEPS_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SHAREDSTEPS_H

#include "SweepPlan.h"

namespace mlir::kvq::wg {

/// For the loop that follows, in a segment that reads `length` tokens.
void declareSharedSteps(KernelBuilder &b, const SweepPlan &plan, Value sequence,
                        Value kvHead, Value length);

/// A kernel ahead of the sweep's must do this.
void clearSharingCounters(KernelBuilder &b, const SweepPlan &plan,
                          Value sequence);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SHAREDSTEPS_H
