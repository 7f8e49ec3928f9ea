// What a split writes at its end.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SPLITRESULTS_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SPLITRESULTS_H

#include "SweepPlan.h"

namespace mlir::kvq::wg {

/// The segment's row and the head of each query of a team. Those beyond the
/// team's last query repeat it, and are not `isOwn`.
struct TeamQueries {
  Value row, head, isOwn;
};

/// For the merge, from `start` in the scratch on.
void writeRecords(KernelBuilder &b, const SweepPlan &plan, WritePartialOp op,
                  const TeamQueries &queries, Value start);
/// Writes the op's own results, and tells the merge so.
void finishRows(KernelBuilder &b, const SweepPlan &plan, WritePartialOp op,
                const TeamQueries &queries, Value firstRow);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SPLITRESULTS_H
