// Which query rows a sweep takes together.

#ifndef KVQ_LIB_CONVERSION_KVQTOTILE_SEGMENTS_H
#define KVQ_LIB_CONVERSION_KVQTOTILE_SEGMENTS_H

#include "AttentionPlan.h"

namespace mlir::kvq::tile {

struct Segment {
  /// `length` is the number of tokens that the sweep reads for it.
  static Segment read(KernelBuilder &b, const AttentionPlan &plan, Value index,
                      Value length);

  Value sequence;
  /// Its first row of the query and of the results, and its number of rows.
  Value firstRow, count;
  /// Its last row sees the tokens before this one.
  Value horizon;
};

/// Enough for sequences that share no row. Some of them may be empty.
Value countSegments(KernelBuilder &b, const AttentionPlan &plan);
/// At least `queryTokens` times that.
Size boundSegments(const AttentionPlan &plan);

} // namespace mlir::kvq::tile

#endif // KVQ_LIB_CONVERSION_KVQTOTILE_SEGMENTS_H
