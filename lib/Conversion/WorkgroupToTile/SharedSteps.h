// Where the workgroups of a prefill keep the steps that they decode for each
// other.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SHAREDSTEPS_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SHAREDSTEPS_H

#include "Sequences.h"
#include "SweepPlan.h"

namespace mlir::kvq::wg {

/// For the loop that follows, in a segment that reads `length` tokens.
void declareSharedSteps(KernelBuilder &b, const SweepPlan &plan, Value sequence,
                        Value kvHead, Value length);

/// For the `segments` kernel: says how much of a sequence of `length` tokens is
/// shared and where, and clears its counters.
void describeSharing(KernelBuilder &b, const SweepPlan &plan, Value sequence,
                     const SequenceRows &rows, Value length);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SHAREDSTEPS_H
