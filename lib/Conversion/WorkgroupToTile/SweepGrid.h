// Where on the chip a sweep's teams run, and when.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SWEEPGRID_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SWEEPGRID_H

#include "Segments.h"

namespace mlir::kvq::wg {

void setSweepGrid(KernelBuilder &b, const SweepPlan &plan);

/// Teams are numbered through a KV head's queries, the heads, and the workers.
Value findTeam(KernelBuilder &b, const SweepPlan &plan);

/// Asks L2 for the rows of `queries` that a team will load once `segment` has
/// left it a compute unit.
void warmLaterQueries(KernelBuilder &b, const SweepPlan &plan,
                      const Segment &segment, Value kvHead, Value queries);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SWEEPGRID_H
