// A sweep, and where its kernel and the merge meet in memory.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SWEEPPLAN_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SWEEPPLAN_H

#include "Scratch.h"

namespace mlir::kvq::wg {

struct SweepPlan : Sweep {
  /// For the batch of a valid kernel.
  static SmallVector<SweepPlan, 1> list(Value batch);

  /// For each bit of a channel's number, the bit of its place in a record.
  /// Empty for the channels' own order.
  SmallVector<int32_t> recordBits() const;
  /// The most tokens that the block table, and the rope table, can hold for a
  /// sequence.
  Value maxLength(KernelBuilder &b) const;

  Scratch scratch;
};

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SWEEPPLAN_H
