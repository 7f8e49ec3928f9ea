#include "SharedSteps.h"

namespace mlir::kvq::wg {

namespace {
/// The i32 that follow the counters in their sector. The images' room is in
/// sectors.
enum class SharingField : uint8_t { Tokens = groupWaves + 1, Offset, Size };
} // namespace

void describeSharing(KernelBuilder &b, const SweepPlan &plan, Value sequence,
                     const SequenceRows &rows, Value length) {
  int64_t kvHeads = plan.queryHeads / plan.group;
  Layout words = Layout::rowMajor(
      llvm::PowerOf2Ceil(kvHeads), sectorBytes / sizeof(int32_t),
      widestAccess / sizeof(int32_t), b.target.lanes);
  Value head = b.iota(perRow(words), Axis::Row);
  // The counters start at zero.
  Value sectors = b.expand(b.i32(0), words);
  auto set = [&](SharingField field, Value value) {
    Value isField =
        b.equal(b.iota(words, Axis::Column), static_cast<int64_t>(field));
    sectors = b.select(isField, b.expand(value, words), sectors);
  };
  Value isWorthIt = b.atMost(
      b.i32(plan.countRowsWorthSharing(plan.queriesPerTeam)), rows.count);
  // Every query of the sequence sees these.
  set(SharingField::Tokens,
      b.select(isWorthIt, b.saturatingSub(length, rows.count), 0));
  Value ofRow = plan.scratch.countImageSectors(b);
  Value size = b.mul(rows.count, ofRow);
  Value first = b.mul(b.mul(rows.range.first, kvHeads), ofRow);
  set(SharingField::Size, size);
  set(SharingField::Offset,
      b.add(b.mul(head, b.expand(size, head)), b.expand(first, head)));
  b.store(sectors, b.scratch(),
          plan.scratch.counterOffset(b, b.expand(sequence, head), head),
          b.less(head, kvHeads), widestAccess);
}

void declareSharedSteps(KernelBuilder &b, const SweepPlan &plan, Value sequence,
                        Value kvHead, Value length) {
  Value counters = plan.scratch.counterOffset(b, sequence, kvHead);
  auto read = [&](SharingField field) -> Value {
    return ReadOp::create(b, b.scratch(),
                          b.add(counters, 4 * static_cast<int64_t>(field)));
  };
  SharedStepsOp::create(
      b, b.min(read(SharingField::Tokens), length), b.scratch(),
      plan.scratch.imageOffset(b, read(SharingField::Offset)),
      b.wideMul(read(SharingField::Size), sectorBytes), counters);
}

} // namespace mlir::kvq::wg
