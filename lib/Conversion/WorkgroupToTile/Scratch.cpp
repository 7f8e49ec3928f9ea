#include "Scratch.h"

namespace mlir::kvq::wg {

Value Size::evaluate(KernelBuilder &b, const Batch &batch) const {
  Value sum = b.i64(constant);
  auto addTerm = [&](Value tensor, int64_t factor) {
    if (factor != 0)
      sum = b.add(b.mul(b.toI64(b.extent(tensor, 0)), factor), sum);
  };
  addTerm(batch.sequences(), perSequence + (batch.queryStartLoc ? 0 : perRow));
  addTerm(batch.query, batch.queryStartLoc ? perRow : 0);
  return sum;
}

CountAttr Size::toCount(const Batch &batch, int64_t divisor) const {
  if (!batch.queryStartLoc || perRow == 0)
    return countOf(constant, perSequence + perRow, batch.sequences(), divisor);
  MLIRContext *context = batch.op->getContext();
  return CountAttr::get(context, constant, perSequence,
                        roleOf(batch.sequences()), divisor, perRow,
                        StringAttr::get(context, roleOf(batch.query)));
}

Scratch::Scratch(const Sweep &sweep, Size start)
    : lseOffset(4 * sweep.valueChannels()),
      recordBytes(lseOffset + sectorBytes), batch(sweep.batch),
      rowBytes(sweep.queryHeads * recordBytes),
      workerBytes(sweep.queryTokens * rowBytes), segments(start) {
  int64_t cuts = sweep.cutsSequences() ? 1 : 0;
  // No segment is shorter than a row, and a sector keeps what follows aligned.
  Size sectors = Size{.perSequence = 1, .perRow = cuts} * sectorBytes;
  finished = segments + sectors;
  rowRecords =
      finished + Size{.perRow = sweep.marksFinishedRows() ? sectorBytes : 0};
  workerRecords = rowRecords + Size{.perRow = rowBytes};
  // A segment's only split is its first.
  int64_t splits =
      sweep.schedule.getSplits() == 1 ? 0 : sweep.schedule.getSplits();
  end = workerRecords + Size{.constant = sweep.workers * workerBytes,
                             .perSequence = splits * workerBytes,
                             .perRow = splits * cuts * rowBytes};
}

Value Scratch::at(KernelBuilder &b, Size start, Value index,
                  int64_t stride) const {
  Value bytes = b.mul(b.toI64(index), stride);
  return b.add(bytes, b.matching(start.evaluate(b, batch), bytes));
}

Value Scratch::fieldOffset(KernelBuilder &b, Value segment,
                           SegmentField field) const {
  return at(b, segments + Size{4 * static_cast<int64_t>(field)}, segment,
            sectorBytes);
}

Value Scratch::read(KernelBuilder &b, Value segment, SegmentField field) const {
  return ReadOp::create(b, b.scratch(), fieldOffset(b, segment, field));
}

void Scratch::write(KernelBuilder &b, Value segment, SegmentField field,
                    Value value) const {
  WriteOp::create(b, value, b.scratch(), fieldOffset(b, segment, field));
}

Value Scratch::finishedOffset(KernelBuilder &b, Value row) const {
  return at(b, finished, row, 4);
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

} // namespace mlir::kvq::wg
