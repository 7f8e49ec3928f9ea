// Distributes the ops on buffers in LDS.

#include "Distribution.h"

namespace mlir::kvq::tile {

/// Being an exclusive or, it can be applied to a lane's and a register's part
/// of a place alone.
static int64_t swizzle(const LdsPlacement &placement, int64_t bytes) {
  int64_t row =
      placement.isSwizzled ? bytes / swizzledRowBytes % swizzledRows : 0;
  return bytes ^ (row * widestAccess);
}

LdsPlacement placementOf(LdsType type) {
  return {type.getAddressBits(), byteWidth(type.getElement()),
          type.getPerWave() ? type.getBytes() : 0, type.getSwizzled()};
}

void forEachLdsRun(LaneBuilder &b, Value buffer, const LdsPlacement &placement,
                   const Layout &layout, function_ref<bool(Coordinate)> isTaken,
                   function_ref<void(Value, ArrayRef<int64_t>)> access) {
  Value waveBytes = b.mul(b.waveId(), placement.waveStride);
  Value laneBytes = b.laneSum(layout, [&](Bit bit) {
    return placement.width * collect(placement.address, spread(bit, 1));
  });
  // The bits that both a lane and a register may flip.
  int64_t mixed = placement.isSwizzled ? swizzledRowBytes - widestAccess : 0;
  auto flip = [&](Value bytes, Value bits) {
    return mixed != 0 ? arith::XOrIOp::create(b, bytes, bits) : bytes;
  };
  if (mixed != 0)
    laneBytes =
        flip(laneBytes,
             b.mul(b.rem(b.div(laneBytes, swizzledRowBytes), swizzledRows),
                   widestAccess));
  std::map<int64_t, Value> starts;

  std::map<int64_t, int64_t> registerAt;
  for (int64_t reg : llvm::seq(layout.registerCount()))
    if (Coordinate at = layout.coordinateOf(reg); isTaken(at))
      registerAt[collect(placement.address, at)] = reg;
  int64_t length = placement.runLength(layout);
  for (int64_t first : llvm::make_first_range(registerAt)) {
    if (first % length != 0)
      continue;
    SmallVector<int64_t> registers;
    for (int64_t at = first; at < first + length && registerAt.contains(at);
         ++at)
      registers.push_back(registerAt.at(at));
    int64_t bytes = swizzle(placement, first * placement.width);
    Value &start = starts[bytes & mixed];
    if (!start)
      start = b.offsetBy(
          buffer, b.add(waveBytes, flip(laneBytes, b.i32(bytes & mixed))));
    access(b.offsetBy(start, bytes & ~mixed), registers);
  }
}

void storeLdsRun(LaneBuilder &b, Value source, Type element, Value address,
                 ArrayRef<int64_t> registers) {
  int64_t length = std::ssize(registers);
  Value run = b.gather(source, element, length,
                       [&](int64_t i) { return registers[i]; });
  b.storeRun(run, address, length, element, widestAccess);
}

void loadLdsRun(LaneBuilder &b, MutableArrayRef<Pick> picks, Type element,
                Value address, ArrayRef<int64_t> registers) {
  Value run = b.loadRun(address, std::ssize(registers), element, widestAccess);
  for (auto [i, reg] : llvm::enumerate(registers))
    picks[reg] = {run, static_cast<int64_t>(i)};
}

static void forEachRun(LaneBuilder &b, Value buffer, LdsType type, Value tile,
                       function_ref<void(Value, ArrayRef<int64_t>)> access) {
  // This orders the access after those of the wave's other lanes. It also keeps
  // LLVM from moving loads out of their loop, and back into registers.
  if (type.getPerWave())
    lane::SyncOp::create(b);
  forEachLdsRun(
      b, buffer, placementOf(type), layoutOf(tile),
      [&](Coordinate at) { return at.column < type.getColumns(); }, access);
}

static Values alloc(LaneBuilder &b, LdsAllocOp op, LdsAllocOp::Adaptor) {
  Value global = b.ldsAddress(b.kernel.globalNames.at(op));
  int64_t offset = b.kernel.ldsOffsets.at(op);
  return {offset == 0 ? global : b.offsetBy(global, offset)};
}

static bool isMatrixOperand(Value buffer) {
  auto isRead = [](Operation *user) {
    return isa<LdsMatmulOp, GroupMatmulOp>(user) ||
           (isa<StageOp>(user) &&
            llvm::any_of(user->getUsers(), llvm::IsaPred<LdsMatmulOp>));
  };
  return llvm::any_of(findAllocation(buffer)->getUsers(), isRead);
}

static Values store(LaneBuilder &b, LdsStoreOp op, LdsStoreOp::Adaptor lane) {
  LdsType type = op.getBuffer().getType();
  auto write = [&] {
    forEachRun(b, lane.getBuffer(), type, op.getValue(),
               [&](Value address, ArrayRef<int64_t> registers) {
                 storeLdsRun(b, lane.getValue(), type.getElement(), address,
                             registers);
               });
  };
  const Layout &layout = layoutOf(op.getValue());
  int64_t waves = countWaves(op, b.kernel);
  int64_t copies = ~collect(layout.waves, {-1, -1}) &
                   (static_cast<int64_t>(llvm::PowerOf2Ceil(waves)) - 1);
  Value writes;
  // Of the waves that hold copies, the first writes.
  if (!type.getPerWave() && copies != 0)
    writes = b.equal(b.bitAnd(b.waveId(), copies), 0);
  if (spread(layout.waves, waves - 1).column >= type.getColumns()) {
    Value isWithin =
        b.less(b.laneCoordinate(layout, Axis::Column), type.getColumns());
    writes = writes ? b.bitAnd(writes, isWithin) : isWithin;
  }
  if (writes)
    b.when(writes, write);
  else
    write();
  if (isMatrixOperand(op.getBuffer()))
    lane::PublishOp::create(b);
  return {};
}

/// Loads four matrices at once, if each of their rows of 16 bytes goes to eight
/// lanes. Null otherwise.
static Value loadTransposed(LaneBuilder &b, LdsLoadOp op, Value buffer) {
  constexpr size_t rowLanes = 2, matrixRegisters = 3;
  LdsType type = op.getBuffer().getType();
  const Layout &layout = layoutOf(op);
  Bits address = type.getAddressBits();
  Bits row = findTransposedRow(layout, type.getElement(), b.kernel.target);
  Bits others = layout.registers;
  llvm::erase_if(others, [&](Bit bit) { return llvm::is_contained(row, bit); });
  if (row.empty() || type.getPerWave() || others.size() < matrixRegisters ||
      type.getColumns() != layout.extent(Axis::Column) ||
      ArrayRef(address).take_front(row.size()) != ArrayRef(row))
    return {};
  // A lane gives the address of one row, and gets two rows of each matrix.
  Layout rows{
      row,
      {others[0], layout.lanes[0], layout.lanes[1], others[1], others[2]},
      layout.waves};
  rows.registers.append(others.begin() + matrixRegisters, others.end());
  Bits received(ArrayRef(row).drop_back(layout.lanes.size() - rowLanes));
  received.append(others.begin(), others.begin() + matrixRegisters);
  SmallVector<Pick> picks(layout.registerCount());
  forEachLdsRun(
      b, buffer, placementOf(type), rows, [](Coordinate) { return true; },
      [&](Value start, ArrayRef<int64_t> registers) {
        Value words = lane::LoadTransposedOp::create(b, b.addressOf(start));
        int64_t first = layout.registerOf(rows.coordinateOf(registers.front()));
        for (int64_t index : llvm::seq(std::ssize(registers)))
          picks[first | layout.registerOf(spread(received, index))] = {words,
                                                                       index};
      });
  return b.gather(picks, type.getElement());
}

static Values load(LaneBuilder &b, LdsLoadOp op, LdsLoadOp::Adaptor lane) {
  if (Value tile = loadTransposed(b, op, lane.getBuffer()))
    return {tile};
  LdsType type = op.getBuffer().getType();
  SmallVector<Pick> picks(
      layoutOf(op).registerCount(),
      Pick{b.materialize(laneType(1, type.getElement()), 0)});
  forEachRun(b, lane.getBuffer(), type, op,
             [&](Value address, ArrayRef<int64_t> registers) {
               loadLdsRun(b, picks, type.getElement(), address, registers);
             });
  return {b.gather(picks, type.getElement())};
}

void addLdsPatterns(Distribution &distribution) {
  distribution.add(alloc, store, load);
}

} // namespace mlir::kvq::tile
