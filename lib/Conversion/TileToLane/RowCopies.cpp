// Distributes the copy of unaligned rows to LDS, and the reads from it.

#include "Distribution.h"
#include "Runs.h"

#include <numeric>

namespace mlir::kvq::tile {

template <typename Op>
static int64_t bytesToRow(Op op, int64_t row) {
  return row * op.getPitchAttr().getInt() %
         op.getBuffer().getType().getColumns();
}

/// Where a lane's first row starts in its wave's buffer.
template <typename Op>
static Value findFirstRow(LaneBuilder &b, Op op, Value buffer,
                          const Layout &layout) {
  Value ofLane = b.laneSum(
      layout, [&](Bit bit) { return bytesToRow(op, spread(bit, 1).row); });
  Value ofWave = b.mul(b.waveId(), op.getBuffer().getType().getBytes());
  return b.offsetBy(buffer, b.add(ofWave, ofLane));
}

static Values copyRows(LaneBuilder &b, CopyRowsOp op,
                       CopyRowsOp::Adaptor lane) {
  const Layout &layout = layoutOf(op.getOffsets());
  int64_t lanesOfRow = 1 << llvm::count(layout.lanes, Bit{});
  Value laneBytes = b.mul(b.rem(b.threadId(), lanesOfRow), widestAccess);
  auto bytes = static_cast<int64_t>(op.getBytes());
  // The lanes may still be reading the last rows.
  lane::SyncOp::create(b);
  // Pinned, or LLVM would keep each sum with it in a register of its own.
  Value firstLine = lane::PinOp::create(
      b, b.addressOf(b.offsetBy(findFirstRow(b, op, lane.getBuffer(), layout),
                                laneBytes)));
  for (int64_t reg : llvm::seq(layout.registerCount())) {
    int64_t row = layout.coordinateOf(reg).row;
    Value offset = b.add(b.extract(lane.getOffsets(), reg), b.toI64(laneBytes));
    Value source = b.offsetBy(
        b.offsetBy(lane.getPointer(), offset),
        baseOfRow(b, lane.getBases(), layout, layout.extent(Axis::Row), row));
    Value end = b.add(b.extract(lane.getShifts(), reg), bytes);
    for (int64_t first = 0; first < bytes + widestAccess - 1;
         first += lanesOfRow * widestAccess) {
      auto copy = [&] {
        lane::CopyOp::create(b, b.add(firstLine, bytesToRow(op, row) + first),
                             b.addressOf(b.offsetBy(source, first)),
                             b.materialize(b.getI1Type(), 1), /*cached=*/true);
      };
      if (first + (lanesOfRow - 1) * widestAccess < bytes)
        copy();
      else
        b.when(b.less(b.add(laneBytes, first), end), copy);
    }
  }
  return {};
}

/// The run that starts `skew + known` bytes into `row`. LDS is read in aligned
/// words, so a less aligned run is picked from one word more than it fills.
static Value readRun(LaneBuilder &b, const Runs &runs, Value row, Value skew,
                     int64_t known, int64_t alignment) {
  constexpr int64_t word = 4;
  int64_t bytes = runs.length * runs.width;
  alignment = std::gcd(alignment, bytes);
  if (alignment >= std::min(word, bytes))
    return b.loadRun(b.offsetBy(b.offsetBy(row, skew), known), runs.length,
                     runs.element, alignment);
  skew = b.add(skew, known % word);
  Value start =
      b.offsetBy(b.offsetBy(row, b.bitAnd(skew, -word)), known - known % word);
  Value words =
      b.loadRun(start, llvm::divideCeil(bytes, word) + 1, b.getI32Type(), word);
  Value selector = b.add(b.mul(b.rem(skew, word), 0x01010101), 0x03020100);
  Values run;
  for (int64_t i : llvm::seq<int64_t>(llvm::divideCeil(bytes, word)))
    run.push_back(lane::PermuteBytesOp::create(
        b, b.extract(words, i), b.extract(words, i + 1), selector));
  return b.vectorOf(run);
}

static Values readRows(LaneBuilder &b, ReadRowsOp op,
                       ReadRowsOp::Adaptor lane) {
  Runs runs(b, op.getType(), widestAccess, op.getColumns());
  SmallVector<Pick> picks = runs.startPicks(b);
  Value firstRow = findFirstRow(b, op, lane.getBuffer(), runs.layout);
  for (auto &[row, columns] : runs.starts) {
    Value start = b.offsetBy(firstRow, bytesToRow(op, row));
    Value skew = b.add(ofRow(b, lane.getShifts(), op.getShifts(), row),
                       b.mul(runs.laneColumn, runs.width));
    for (int64_t column : columns) {
      int64_t known = column * runs.width;
      Value ofRun = skew;
      if (runs.exists(b, column))
        ofRun = b.add(
            skew, runs.keepInRow(b, column, b.i32(std::exchange(known, 0))));
      Value run = readRun(b, runs, start, ofRun, known, op.getAlignment());
      for (int64_t i : llvm::seq(runs.length))
        picks[runs.registerOf(row, column + i)] = {run, i};
    }
  }
  return {b.gather(picks, runs.element)};
}

void addRowCopyPatterns(Distribution &distribution) {
  distribution.add(copyRows, readRows);
}

} // namespace mlir::kvq::tile
