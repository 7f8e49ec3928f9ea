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

/// A short chunk would have room for little of its prefix. So a batch has room
/// for up to this many rows more, which its own rows share out.
static constexpr int64_t mostSpareRows = 2048;

/// About what a stage holds of one token: its rows, and a few scalars.
static int64_t countStagedBytes(const Sweep &sweep) {
  int64_t bytes = widestAccess;
  for (Side side : bothSides)
    for (RowPart part : sweep.batch.cache.getType().getParts(side))
      bytes += 2 * paddedChannels(part.channels);
  return bytes;
}

Scratch::Scratch(const Sweep &sweep, const Scratch *before)
    : lseOffset(4 * sweep.valueChannels()),
      recordBytes(lseOffset + sectorBytes), batch(sweep.batch),
      rowBytes(sweep.queryHeads * recordBytes),
      workerBytes(sweep.queryTokens * rowBytes),
      kvHeads(sweep.queryHeads / sweep.group), ownerPlace(lseOffset + 4),
      imageBytes(llvm::alignTo(sweep.schedule.getSharedTokens() *
                                   countStagedBytes(sweep),
                               sectorBytes)),
      spareImageBytes(imageBytes * std::min(batch.maxQueryLen, mostSpareRows)),
      segments(before ? before->end : Size()) {
  int64_t cuts = sweep.cutsSequences() ? 1 : 0;
  // No segment is shorter than a row, and a sector keeps what follows aligned.
  Size sectors = Size{.perSequence = 1, .perRow = cuts} * sectorBytes;
  finished = segments + sectors;
  rowRecords =
      finished + Size{.perRow = sweep.marksFinishedRows() ? sectorBytes : 0};
  workerRecords = rowRecords + Size{.perRow = rowBytes};
  // A row is either this sweep's or the short one's.
  if (sweep.kind == SweepKind::Long) {
    workerRecords = std::exchange(rowRecords, before->rowRecords);
    ownerPlace = before->ownerPlace + 4;
  }
  // A segment's only split is its first.
  int64_t splits =
      sweep.schedule.getSplits() == 1 ? 0 : sweep.schedule.getSplits();
  counters = workerRecords + Size{.constant = sweep.workers * workerBytes,
                                  .perSequence = splits * workerBytes,
                                  .perRow = splits * cuts * rowBytes};
  images = counters +
           Size{.perSequence = sweep.sharesSteps() ? kvHeads * sectorBytes : 0};
  end = images +
        Size{.constant = spareImageBytes, .perRow = imageBytes} * kvHeads;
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
  return b.add(rowOffset(b, row), ownerPlace);
}

Value Scratch::countImageSectors(KernelBuilder &b) const {
  Value rows = b.max(b.extent(batch.query, 0), 1);
  return b.add(b.div(b.i32(spareImageBytes / sectorBytes), rows),
               imageBytes / sectorBytes);
}

Value Scratch::imageOffset(KernelBuilder &b, Value sector) const {
  return at(b, images, sector, sectorBytes);
}

Value Scratch::counterOffset(KernelBuilder &b, Value sequence,
                             Value kvHead) const {
  return b.add(at(b, counters, sequence, kvHeads * sectorBytes),
               b.wideMul(kvHead, sectorBytes));
}

} // namespace mlir::kvq::wg
