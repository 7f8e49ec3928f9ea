// A key's mean that turns with RoPE. A row of the rope table has, for each pair
// (x, y) of channels, cos - 1 in x's place and sin in y's. The mean m becomes
//
//   m[x] + (m[x] * table[x] - m[y] * table[y])
//   m[y] + (m[y] * table[x] + m[x] * table[y])
//
// That is linear in the table. So attention treats the table as more channels
// of the keys, and multiplies them by a query that has the mean folded in.

#ifndef KVQ_LIB_CONVERSION_KVQTOWORKGROUP_TURNINGMEAN_H
#define KVQ_LIB_CONVERSION_KVQTOWORKGROUP_TURNINGMEAN_H

#include "KernelOutliner.h"
#include "kvq/Dialect/KVQ/IR/Parameters.h"

namespace mlir::kvq::wg {

/// Turns `mean`, a part's mean for each of `rows`, to the rows' positions.
Value turnMean(KernelOutliner &b, CacheType cache, const Parameters &parameters,
               Value rows, const RowPart &part, Value mean);

/// The queries that multiply the table.
Value foldMeanIntoQueries(KernelOutliner &b, PagedAttentionOp op,
                          Value queries);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_KVQTOWORKGROUP_TURNINGMEAN_H
