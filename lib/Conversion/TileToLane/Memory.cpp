// Distributes accesses to global memory.

#include "Distribution.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace mlir::kvq::tile {

namespace {
/// The widest accesses that cover a lane's part of a tile.
struct Runs {
  Runs(LaneBuilder &b, Type tile, int64_t alignment)
      : layout(layoutOf(tile)), element(getElementTypeOrSelf(tile)),
        width(byteWidth(element)) {
    int64_t limit = b.kernel.target.unalignedAccess
                        ? widestAccess
                        : std::min(widestAccess, alignment);
    while (2 * length * width <= limit &&
           layout.inRegisters(columnBit(llvm::Log2_64(length))))
      length *= 2;
    for (int64_t reg : llvm::seq(layout.registerCount()))
      if (Coordinate at = layout.coordinateOf(reg); at.column % length == 0)
        starts[at.row].push_back(at.column);
    laneBytes = b.toI64(b.mul(b.laneCoordinate(layout, Axis::Column), width));
  }

  int64_t registerOf(int64_t row, int64_t column) const {
    return layout.registerOf({row, column});
  }

  const Layout &layout;
  Type element;
  int64_t width;
  int64_t length = 1;
  /// The first column of each run, by row, for lane 0.
  std::map<int64_t, SmallVector<int64_t>> starts;
  Value laneBytes;
};
} // namespace

static Value ofRow(LaneBuilder &b, Value perRow, Value tile, int64_t row) {
  return b.extract(perRow, layoutOf(tile).registerOf({row, 0}));
}

/// The base of `row`'s band, where some of the row's bits come from the lane.
static Value baseOfRow(LaneBuilder &b, ValueRange bases, const Layout &layout,
                       int64_t rows, int64_t row) {
  if (bases.size() == 1)
    return bases.front();
  int64_t half = rows / 2;
  ValueRange low = bases.take_front(bases.size() / 2);
  ValueRange high = bases.drop_front(bases.size() / 2);
  if (layout.inRegisters(rowBit(llvm::Log2_64(half))))
    return baseOfRow(b, (row & half) != 0 ? high : low, layout, half, row);
  Value isLow = b.equal(b.bitAnd(b.laneCoordinate(layout, Axis::Row), half), 0);
  Value lowBase = baseOfRow(b, low, layout, half, row);
  return b.select(isLow, lowBase, baseOfRow(b, high, layout, half, row));
}

static Values load(LaneBuilder &b, LoadOp op, LoadOp::Adaptor lane) {
  Runs runs(b, op.getType(), op.getAlignment());
  SmallVector<Pick> picks(runs.layout.registerCount());
  for (auto &[row, columns] : runs.starts) {
    // The base comes last: it is the part that changes from step to step.
    Value offset = ofRow(b, lane.getOffsets(), op.getOffsets(), row);
    Value start = b.offsetBy(lane.getPointer(), b.add(offset, runs.laneBytes));
    start = b.offsetBy(start, baseOfRow(b, lane.getBases(), runs.layout,
                                        op.getType().getDimSize(0), row));
    for (int64_t column : columns) {
      Value run = b.loadRun(b.offsetBy(start, column * runs.width), runs.length,
                            runs.element, op.getAlignment());
      for (int64_t i : llvm::seq(runs.length))
        picks[runs.registerOf(row, column + i)] = {run, i};
    }
  }
  return {b.gather(picks, runs.element)};
}

static Values store(LaneBuilder &b, StoreOp op, StoreOp::Adaptor lane) {
  Runs runs(b, op.getValue().getType(), op.getAlignment());
  int64_t copies = 0;
  for (auto [index, bit] : llvm::enumerate(runs.layout.lanes))
    copies |= static_cast<int64_t>(bit.axis == Axis::None) << index;
  Value isFirstCopy = b.equal(b.bitAnd(b.laneId(), copies), 0);

  for (auto &[row, columns] : runs.starts) {
    Value wanted =
        b.bitAnd(isFirstCopy, ofRow(b, lane.getMask(), op.getMask(), row));
    b.when(wanted, [&] {
      Value offset = ofRow(b, lane.getOffsets(), op.getOffsets(), row);
      Value start =
          b.offsetBy(lane.getPointer(), b.add(offset, runs.laneBytes));
      for (int64_t column : columns) {
        Value run = b.gather(
            lane.getValue(), runs.element, runs.length,
            [&](int64_t i) { return runs.registerOf(row, column + i); });
        b.storeRun(run, b.offsetBy(start, column * runs.width), runs.length,
                   runs.element, op.getAlignment());
      }
    });
  }
  return {};
}

static Values read(LaneBuilder &b, ReadOp, ReadOp::Adaptor lane) {
  // Marked invariant, it would become a scalar load, which every later wait for
  // LDS would have to wait for too.
  return {LLVM::LoadOp::create(
      b, b.getI32Type(), b.offsetBy(lane.getPointer(), lane.getOffset()))};
}

static Values write(LaneBuilder &b, WriteOp, WriteOp::Adaptor lane) {
  b.when(b.equal(b.laneId(), 0), [&] {
    LLVM::StoreOp::create(b, lane.getValue(),
                          b.offsetBy(lane.getPointer(), lane.getOffset()));
  });
  return {};
}

void addMemoryPatterns(Distribution &distribution) {
  distribution.add(load, store, read, write);
}

} // namespace mlir::kvq::tile
