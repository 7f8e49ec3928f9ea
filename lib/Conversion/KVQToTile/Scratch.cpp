#include "AttentionPlan.h"

namespace mlir::kvq::tile {

static constexpr int64_t sectorBytes = 32;

Value Size::evaluate(KernelBuilder &b, PagedAttentionOp op) const {
  Value sum = b.i64(constant);
  auto addTerm = [&](Value tensor, int64_t factor) {
    if (factor != 0)
      sum = b.add(b.mul(b.toI64(b.extent(tensor, 0)), factor), sum);
  };
  addTerm(op.getSeqLens(), perSequence + (op.getQueryStartLoc() ? 0 : perRow));
  addTerm(op.getQuery(), op.getQueryStartLoc() ? perRow : 0);
  return sum;
}

CountAttr Size::toCount(const KernelSource &source, int64_t divisor) const {
  auto op = cast<PagedAttentionOp>(source.op);
  if (!op.getQueryStartLoc() || perRow == 0)
    return source.count(constant, perSequence + perRow, op.getSeqLens(),
                        divisor);
  MLIRContext *context = op.getContext();
  return CountAttr::get(context, constant, perSequence,
                        source.nameOf(op.getSeqLens()), divisor, perRow,
                        StringAttr::get(context, source.nameOf(op.getQuery())));
}

Scratch::Scratch(const AttentionPlan &plan, Size start)
    : lseOffset(4 * plan.headDim), recordBytes(lseOffset + sectorBytes),
      op(plan.op), rowBytes(plan.queryHeads * recordBytes),
      workerBytes(plan.queryTokens * rowBytes), segments(start) {
  int64_t cuts = plan.cutsSequences() ? 1 : 0;
  // No segment is shorter than a row, and a sector keeps what follows aligned.
  Size sectors = Size{.perSequence = 1, .perRow = cuts} * sectorBytes;
  lengths = segments + sectors;
  rowRecords = lengths + sectors * (plan.sweep == Sweep::Only ? 0 : 1);
  workerRecords = rowRecords + Size{.perRow = rowBytes};
  end = workerRecords + Size{.constant = plan.workers * workerBytes,
                             .perSequence = plan.splits * workerBytes,
                             .perRow = plan.splits * cuts * rowBytes};
}

Value Scratch::at(KernelBuilder &b, Size start, Value index,
                  int64_t stride) const {
  Value bytes = b.mul(b.toI64(index), stride);
  return b.add(bytes, b.matching(start.evaluate(b, op), bytes));
}

static Size fieldOffset(SegmentField field) {
  return {4 * static_cast<int64_t>(field)};
}

Value Scratch::read(KernelBuilder &b, Value segment, SegmentField field) const {
  Value offset = at(b, segments + fieldOffset(field), segment, sectorBytes);
  return ReadOp::create(b, b.scratch(), offset);
}

void Scratch::write(KernelBuilder &b, Value segment, SegmentField field,
                    Value value) const {
  Value offset = at(b, segments + fieldOffset(field), segment, sectorBytes);
  WriteOp::create(b, value, b.scratch(), offset);
}

Value Scratch::lengthOffset(KernelBuilder &b, Value segment) const {
  return at(b, lengths, segment, 4);
}

Value Scratch::rowOffset(KernelBuilder &b, Value row) const {
  return at(b, rowRecords, row, rowBytes);
}

Value Scratch::workerOffset(KernelBuilder &b, Value worker) const {
  return at(b, workerRecords, worker, workerBytes);
}

/// It follows the log-sum-exp of the row's first record.
Value Scratch::ownerOffset(KernelBuilder &b, Value row) const {
  return b.add(rowOffset(b, row), lseOffset + 4);
}

} // namespace mlir::kvq::tile
