#include "SweepGrid.h"

#include <numeric>

namespace mlir::kvq::wg {

/// Sweeps need nothing of each other, so all but the first to be launched may
/// start as soon as the one ahead leaves room.
static bool runsBesideAnother(const SweepPlan &plan) {
  return plan.target->overlapsLaunches &&
         plan.kind != inLaunchOrder(*Sweep::list(plan.batch)).front().kind;
}

static CountAttr countWorkgroups(const SweepPlan &plan) {
  int64_t unit = plan.cutsSequences() ? plan.queryTokens : 1;
  Size segments = plan.cutsSequences() ? boundSegments(plan) : Size{0, 1};
  Size workers =
      Size{plan.workers * unit} + segments * plan.schedule.getSplits();
  int64_t divisor = unit * plan.schedule.getWaves() / plan.teamWaves();
  // The workgroup that waits for the sweep ahead is one with no work.
  Size idle{runsBesideAnother(plan) ? divisor : 0};
  return (workers * plan.teamsPerWorker() + idle).toCount(plan.batch, divisor);
}

void setSweepGrid(KernelBuilder &b, const SweepPlan &plan) {
  b.setGrid(plan.workgroupWaves(), countWorkgroups(plan));
  if (runsBesideAnother(plan))
    b.runBeside();
  if (plan.hasProducers())
    b.addProducers(plan.schedule.getProducerRegisters());
  if (int64_t resident = plan.schedule.getResident(); resident > 1)
    b.setResident(resident);
}

/// A small batch has work only for the first teams. So they are dealt out to
/// the workgroups, a few at a time, and each compute unit gets some.
Value findTeam(KernelBuilder &b, const SweepPlan &plan) {
  if (plan.teamWaves() != 1)
    return WorkgroupIdOp::create(b);
  Value wave = WaveIdOp::create(b);
  int64_t waves = plan.workgroupWaves();
  // Teams that find each other's lines in L1 stay together: those of one KV
  // head, and of all where rows are realigned.
  bool sharesLines = plan.realigns() && !plan.schedule.getCopySlots();
  int64_t hand =
      std::lcm(2, sharesLines ? plan.teamsPerWorker() : plan.teamsPerGroup);
  if (!plan.target->hasOneL2 || plan.workers == 0 || plan.cutsSequences() ||
      waves % hand != 0)
    return wave;
  int64_t busy = llvm::divideCeil(plan.workers * plan.teamsPerWorker(), waves);
  Value round = b.div(b.rem(wave, waves), hand);
  Value turn = b.add(b.mul(round, busy), b.div(wave, waves));
  Value dealt = b.add(b.mul(turn, hand), b.rem(wave, hand));
  return runsBesideAnother(plan)
             ? b.select(b.less(wave, busy * waves), dealt, wave)
             : dealt;
}

/// Segments start from the last row back, so the one that a unit takes next is
/// about as many earlier as the chip runs at once.
void warmLaterQueries(KernelBuilder &b, const SweepPlan &plan,
                      const Segment &segment, Value kvHead, Value queries) {
  auto type = cast<RankedTensorType>(queries.getType());
  if (b.rowAlignment(queries) < widestAccess)
    return;
  int64_t headBytes = type.getDimSize(2) * type.getElementTypeBitWidth() / 8;
  int64_t atOnce =
      std::max<int64_t>(1, b.target.computeUnits / plan.teamsPerWorker() /
                               plan.schedule.getSplits());
  Value first = b.sub(segment.firstRow, atOnce * plan.queryTokens);
  Value head = b.mul(kvHead, plan.group);
  Value pointer = b.pointer(queries, widestAccess);
  Value areNeighbours = b.equal(b.stride(queries, 1), headBytes);
  auto warmRow = [&](Value index, ValueRange) -> SmallVector<Value> {
    Value row = b.add(first, index);
    // As unsigned, a row before the first lies beyond the last too.
    Value exists = b.bitAnd(areNeighbours, b.less(row, b.extent(queries, 0)));
    WarmOp::create(b, pointer, b.offsetOf(queries, row, head), exists,
                   headBytes * plan.group);
    return {};
  };
  b.loop(b.rem(WaveIdOp::create(b), groupWaves), b.i32(plan.queryTokens),
         groupWaves, {}, warmRow);
}

} // namespace mlir::kvq::wg
