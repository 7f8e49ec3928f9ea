// How the merge kernel writes the op's output and log-sum-exp.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOTILE_MERGERESULTS_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOTILE_MERGERESULTS_H

#include "Sequences.h"

namespace mlir::kvq::wg {

/// A query, and the first of a wave's places in its records.
struct Slice {
  Value row, head, place;
};

/// A slice's channels in the order of its records, and the query's natural
/// log-sum-exp. Both are tiles of one row.
struct SliceResults {
  Value output, lse;
};

/// The output is `sum / mass`, and both are in units of 2^shift.
struct Merged {
  Value shift, sum, mass;
};

/// `sink` is as its tensor holds it: a scalar, or a tile like the shift.
Merged addSink(KernelBuilder &b, Value sink, const Merged &merged);

/// For a row that no sequence owns, and for one whose indices are bad.
SliceResults blankResults(KernelBuilder &b, const Layout &output, Value isBad);

void writeResults(KernelBuilder &b, MergeOp op, const SweepPlan &plan,
                  const Slice &slice, const SliceResults &results);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOTILE_MERGERESULTS_H
