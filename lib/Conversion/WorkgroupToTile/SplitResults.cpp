#include "SplitResults.h"

#include "MergeResults.h"
#include "kvq/Dialect/Workgroup/Transforms/Visibility.h"

#include <numbers>

namespace mlir::kvq::wg {

void writeRecords(KernelBuilder &b, const SweepPlan &plan, WritePartialOp op,
                  const TeamQueries &queries, Value start) {
  Value record = b.add(b.mul(queries.row, plan.queryHeads), queries.head);
  Value offsets = b.wideMul(record, plan.scratch.recordBytes);
  offsets = b.add(offsets, b.expand(start, offsets));
  b.store(op.getMean(), b.scratch(), offsets, queries.isOwn, widestAccess,
          plan.valueChannels(), plan.recordBits());
  b.store(b.convert(op.getLogMass(), shapeOf(offsets)), b.scratch(),
          b.add(offsets, plan.scratch.lseOffset), queries.isOwn, widestAccess);
}

/// A lane may hold too few neighbouring channels for a good store. It then
/// trades its later channels for its neighbours' first ones.
static Layout withWideRuns(Layout layout, int64_t run) {
  auto isInRun = [&](Bit bit) {
    return bit.axis == Axis::Column && 1 << bit.position < run;
  };
  layout = layout.withRowMajorRegisters();
  for (Bit &lane : layout.lanes) {
    Bit *later = llvm::find_if(layout.registers, [&](Bit bit) {
      return bit.axis == Axis::Column && !isInRun(bit);
    });
    if (isInRun(lane) && later != layout.registers.end())
      std::swap(lane, *later);
  }
  return layout.withRowMajorRegisters();
}

void finishRows(KernelBuilder &b, const SweepPlan &plan, WritePartialOp op,
                const TeamQueries &queries, Value firstRow) {
  Value row = b.add(queries.row, b.expand(firstRow, queries.row));
  Value mean = op.getMean();
  Value logMass = b.convert(op.getLogMass(), shapeOf(row));
  if (Value sinks = op.getSinks()) {
    Value sink = GatherOp::create(b, logMass.getType(), b.pointer(sinks, 4),
                                  b.wideMul(queries.head, 4));
    Value shift = b.max(logMass, initialShift);
    Merged merged =
        addSink(b, sink, {shift, mean, b.exp2(b.sub(logMass, shift))});
    mean = b.mul(merged.sum, b.expand(normalizer(b, merged.mass), mean));
    logMass = b.add(merged.shift, b.log2(merged.mass));
  }
  if (Value output = op.getOutput()) {
    Type element = getElementTypeOrSelf(output);
    int64_t alignment = b.rowAlignment(output);
    int64_t run = 8 * widestAccess / element.getIntOrFloatBitWidth();
    b.store(
        b.convert(b.narrow(mean, element), withWideRuns(layoutOf(mean), run)),
        b.pointer(output, alignment), b.offsetOf(output, row, queries.head),
        queries.isOwn, alignment, plan.valueChannels());
  }
  if (Value lse = op.getLse())
    b.store(b.mul(logMass, std::numbers::ln2), b.pointer(lse, 4),
            b.offsetOf(lse, row, queries.head), queries.isOwn, 4);
  if (plan.marksFinishedRows())
    b.store(b.expand(b.i32(1), row), b.scratch(),
            plan.scratch.finishedOffset(b, row),
            b.bitAnd(queries.isOwn, b.equal(queries.head, 0)), 4);
}

} // namespace mlir::kvq::wg
