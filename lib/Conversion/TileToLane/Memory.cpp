// Distributes accesses to global memory.

#include "Distribution.h"
#include "Runs.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace mlir::kvq::tile {

/// Where a lane's first run of `row` lies. Its others are constants away, so
/// they take no registers. The base comes last, as it changes with the step.
template <typename Op>
static Value startOfRow(LaneBuilder &b, Op op, typename Op::Adaptor lane,
                        const Runs &runs, int64_t row) {
  Value offset = ofRow(b, lane.getOffsets(), op.getOffsets(), row);
  Value start = b.offsetBy(lane.getPointer(), b.add(offset, runs.laneBytes));
  return b.offsetBy(start, baseOfRow(b, lane.getBases(), runs.layout,
                                     runs.layout.extent(Axis::Row), row));
}

static Values load(LaneBuilder &b, LoadOp op, LoadOp::Adaptor lane) {
  Runs runs(b, op.getType(), op.getAlignment(), op.getColumns());
  // The back end moves no load across this.
  if (op.getTrailing())
    lane::SyncOp::create(b);
  auto swap = static_cast<int64_t>(op.getSwap().value_or(0));
  SmallVector<Pick> picks = runs.startPicks(b);
  for (auto &[row, columns] : runs.starts) {
    Value start = startOfRow(b, op, lane, runs, row);
    for (int64_t column : columns) {
      Value within = b.i32(column * runs.width);
      if (swap >= runs.length) {
        Value isFirst =
            b.less(b.rem(b.add(runs.laneColumn, column), 2 * swap), swap);
        within = b.add(within, b.select(isFirst, b.i32(swap * runs.width),
                                        -swap * runs.width));
      }
      within = runs.keepInRow(b, column, within);
      Value run = b.loadRun(b.offsetBy(start, within), runs.length,
                            runs.element, op.getAlignment());
      for (int64_t i : llvm::seq(runs.length))
        picks[runs.registerOf(row, column + i)] = {
            run, swap < runs.length ? i ^ swap : i};
    }
  }
  return {b.gather(picks, runs.element)};
}

static Values copyToLds(LaneBuilder &b, CopyToLdsOp op,
                        CopyToLdsOp::Adaptor lane) {
  Runs runs(b, op.getTile(), widestAccess, op.getColumns());
  LdsType type = op.getBuffer().getType();
  auto copy = [&](Value destination, ArrayRef<int64_t> registers) {
    auto [row, column] = runs.layout.coordinateOf(registers.front());
    Value wanted = ofRow(b, lane.getMask(), op.getMask(), row);
    Value within = b.i32(column * runs.width);
    if (runs.end != 0) {
      Value exists = b.less(b.add(runs.laneColumn, column), runs.end);
      wanted = b.bitAnd(wanted, exists);
      within = b.select(exists, within, b.mul(runs.laneColumn, -runs.width));
    }
    Value start = startOfRow(b, op, lane, runs, row);
    lane::CopyOp::create(b, b.addressOf(destination),
                         b.addressOf(b.offsetBy(start, within)), wanted);
  };
  auto copyAll = [&] {
    forEachLdsRun(
        b, lane.getBuffer(), placementOf(type), runs.layout,
        [](Coordinate) { return true; }, copy);
  };
  if (Value writes = isFirstHolder(b, op, runs.layout))
    b.when(writes, copyAll);
  else
    copyAll();
  return {};
}

static Values awaitCopies(LaneBuilder &b, AwaitCopiesOp,
                          AwaitCopiesOp::Adaptor) {
  lane::AwaitCopiesOp::create(b);
  lane::SyncOp::create(b);
  return {};
}

static Values awaitLaunch(LaneBuilder &b, AwaitLaunchOp op,
                          AwaitLaunchOp::Adaptor) {
  lane::AwaitLaunchOp::create(b, op.getBeside());
  return {};
}

static Values gather(LaneBuilder &b, GatherOp op, GatherOp::Adaptor lane) {
  Type element = op.getType().getElementType();
  SmallVector<Pick> picks;
  for (int64_t reg : llvm::seq(layoutOf(op).registerCount())) {
    Value address =
        b.offsetBy(lane.getPointer(), b.extract(lane.getOffsets(), reg));
    picks.push_back({b.loadRun(address, 1, element, byteWidth(element))});
  }
  return {b.gather(picks, element)};
}

/// LLVM would sink a tile's arithmetic into the branch that stores it, but not
/// its exchanges between lanes. Both halves of each butterfly then stay live.
static Value finishFirst(LaneBuilder &b, StoreOp op, Value tile) {
  auto type = cast<VectorType>(tile.getType());
  if (!isWide(type.getNumElements(), op) || !type.getElementType().isF32())
    return tile;
  return b.pin(tile);
}

static Values store(LaneBuilder &b, StoreOp op, StoreOp::Adaptor lane) {
  Value tile = finishFirst(b, op, lane.getValue());
  Runs runs(b, op.getValue().getType(), op.getAlignment(), op.getColumns(),
            op.getColumnBits().value_or(ArrayRef<int32_t>()));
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
        Value run = b.gather(tile, runs.element, runs.length, [&](int64_t i) {
          return runs.registerOf(row, column + i);
        });
        auto write = [&] {
          b.storeRun(run, b.offsetBy(start, column * runs.width), runs.length,
                     runs.element, op.getAlignment());
        };
        if (Value exists = runs.exists(b, column))
          b.when(exists, write);
        else
          write();
      }
    });
  }
  return {};
}

static Values realign(LaneBuilder &b, RealignOp op, RealignOp::Adaptor lane) {
  const Layout &layout = layoutOf(op);
  int64_t width = byteWidth(op.getType().getElementType());
  int64_t runWords = layout.columnRun() * width / 4;
  auto unitWords = static_cast<int64_t>(op.getUnit() / 4);
  Values result;
  for (int64_t first = 0; first < layout.registerCount() * width / 4;
       first += runWords) {
    int64_t end = first + runWords;
    Values words;
    for (int64_t word : llvm::seq(first, end))
      words.push_back(b.extract(lane.getBelow(), word));
    for (int64_t word : llvm::seq(end - unitWords, end))
      words.push_back(b.extract(lane.getAbove(), word));

    Value shift = ofRow(b, lane.getShifts(), op.getShifts(),
                        layout.coordinateOf(4 * first / width).row);
    for (int64_t skip = unitWords / 2; skip > 0; skip /= 2) {
      Value stays = b.equal(b.bitAnd(shift, 4 * skip), 0);
      for (int64_t i : llvm::seq(runWords + skip))
        words[i] = b.select(stays, words[i], words[i + skip]);
    }
    Value selector = b.add(b.mul(b.bitAnd(shift, 3), 0x01010101), 0x03020100);
    // Left to later, it would keep the next step's loads from their registers.
    for (int64_t i : llvm::seq(runWords))
      result.push_back(lane::PinOp::create(
          b,
          lane::PermuteBytesOp::create(b, words[i], words[i + 1], selector)));
  }
  return {b.vectorOf(result)};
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

static Values report(LaneBuilder &b, ReportOp op, ReportOp::Adaptor lane) {
  auto pointerType =
      LLVM::LLVMPointerType::get(b.getContext(), globalAddressSpace);
  Value address = LLVM::LoadOp::create(
      b, b.getI64Type(),
      LLVM::AddressOfOp::create(b, pointerType, faultAddressName));
  b.when(b.bitAnd(b.equal(b.laneId(), 0), b.less(b.i64(0), address)), [&] {
    // One store, so that the reports of racing waves do not mix.
    Value word =
        b.bitOr(b.shiftLeft(b.toI64(lane.getIndex()), 32), op.getKind());
    LLVM::StoreOp::create(b, word,
                          LLVM::IntToPtrOp::create(b, pointerType, address));
  });
  return {};
}

static Values warm(LaneBuilder &b, WarmOp op, WarmOp::Adaptor lane) {
  b.when(b.bitAnd(lane.getWanted(), b.equal(b.laneId(), 0)), [&] {
    Value address = b.add(b.addressOf(lane.getPointer()), lane.getOffset());
    lane::WarmOp::create(b, address, b.i32(op.getBytes()));
  });
  return {};
}

static Values constants(LaneBuilder &b, ConstantsOp op, ConstantsOp::Adaptor) {
  return {
      LLVM::AddressOfOp::create(b, op.getType(), b.kernel.globalNames.at(op))};
}

void addMemoryPatterns(Distribution &distribution) {
  distribution.add(load, copyToLds, awaitCopies, awaitLaunch, gather, store,
                   realign, read, write, report, warm, constants);
}

} // namespace mlir::kvq::tile
