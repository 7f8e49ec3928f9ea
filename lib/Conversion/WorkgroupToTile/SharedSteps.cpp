#include "SharedSteps.h"

#include "Sequences.h"

namespace mlir::kvq::wg {

void declareSharedSteps(KernelBuilder &b, const SweepPlan &plan, Value sequence,
                        Value kvHead, Value length) {
  SequenceRows rows = SequenceRows::read(b, plan.batch, sequence);
  Value tokens = SequenceLength::read(b, plan, sequence, rows).tokens;
  // Every query of the sequence sees these.
  Value prefix = b.min(b.saturatingSub(tokens, rows.count), length);
  Value isWorthIt = b.atMost(
      b.i32(plan.countRowsWorthSharing(plan.queriesPerTeam)), rows.count);
  const Scratch &scratch = plan.scratch;
  Value bytes = b.wideMul(rows.count, scratch.imageBytes);
  SharedStepsOp::create(b, b.select(isWorthIt, prefix, 0), b.scratch(),
                        b.add(scratch.imageOffset(b, rows.range.first),
                              b.mul(b.toI64(kvHead), bytes)),
                        bytes, scratch.counterOffset(b, sequence, kvHead));
}

void clearSharingCounters(KernelBuilder &b, const SweepPlan &plan,
                          Value sequence) {
  int64_t kvHeads = plan.queryHeads / plan.group;
  Layout counters = Layout::rowMajor(
      llvm::PowerOf2Ceil(kvHeads), sectorBytes / sizeof(int32_t),
      widestAccess / sizeof(int32_t), b.target.lanes);
  Value head = b.iota(perRow(counters), Axis::Row);
  b.store(b.expand(b.i32(0), counters), b.scratch(),
          plan.scratch.counterOffset(b, b.expand(sequence, head), head),
          b.less(head, kvHeads), widestAccess);
}

} // namespace mlir::kvq::wg
