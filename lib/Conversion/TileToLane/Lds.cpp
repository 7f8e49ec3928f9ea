// Distributes the ops on buffers in LDS.

#include "Distribution.h"

namespace mlir::kvq::tile {

int64_t LdsPlacement::swizzle(int64_t bytes) const {
  int64_t row = isSwizzled ? bytes / swizzledRowBytes % swizzledRows : 0;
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
    int64_t bytes = placement.swizzle(first * placement.width);
    Value &start = starts[bytes & mixed];
    if (!start)
      start = b.offsetBy(
          buffer, b.add(waveBytes, flip(laneBytes, b.i32(bytes & mixed))));
    access(b.offsetBy(start, bytes & ~mixed), registers);
  }
}

void storeToLds(LaneBuilder &b, Value buffer, const LdsPlacement &placement,
                Value tile, function_ref<bool(Coordinate)> isTaken,
                Value source) {
  Type element = getElementTypeOrSelf(tile);
  forEachLdsRun(b, buffer, placement, layoutOf(tile), isTaken,
                [&](Value address, ArrayRef<int64_t> registers) {
                  int64_t length = std::ssize(registers);
                  Value run = b.gather(source, element, length,
                                       [&](int64_t i) { return registers[i]; });
                  b.storeRun(run, address, length, element, widestAccess);
                });
}

/// Null unless the buffer suits one, and its elements are taken all or none.
static std::optional<TransposedRead>
findTransposedRead(const LdsPlacement &placement, Value tile,
                   function_ref<bool(Coordinate)> isTaken,
                   const Target &target) {
  auto read =
      TransposedRead::find(layoutOf(tile), getElementTypeOrSelf(tile), target);
  if (!read ||
      ArrayRef(placement.address).take_front(read->row.size()) !=
          ArrayRef(read->row) ||
      isTaken({}) != isTaken(spread(read->received, -1)))
    return std::nullopt;
  return read;
}

void loadFromLds(LaneBuilder &b, Value buffer, const LdsPlacement &placement,
                 Value tile, function_ref<bool(Coordinate)> isTaken,
                 MutableArrayRef<Pick> picks) {
  const Layout &layout = layoutOf(tile);
  auto read = findTransposedRead(placement, tile, isTaken, b.kernel.target);
  if (!read)
    return forEachLdsRun(b, buffer, placement, layout, isTaken,
                         [&](Value address, ArrayRef<int64_t> registers) {
                           Value run = b.loadRun(address, std::ssize(registers),
                                                 getElementTypeOrSelf(tile),
                                                 widestAccess);
                           for (auto [i, reg] : llvm::enumerate(registers))
                             picks[reg] = {run, static_cast<int64_t>(i)};
                         });
  int64_t length = int64_t{1} << read->row.size();
  auto load = [&](Value address, ArrayRef<int64_t> registers) {
    for (int64_t i = 0; i < std::ssize(registers); i += length) {
      Value words = lane::LoadTransposedOp::create(
          b, laneType(length, getElementTypeOrSelf(tile)),
          b.addressOf(i == 0 ? address
                             : b.offsetBy(address, i * placement.width)));
      int64_t first =
          layout.registerOf(read->addressed.coordinateOf(registers[i]));
      for (int64_t index : llvm::seq(length))
        picks[first | layout.registerOf(spread(read->received, index))] = {
            words, index};
    }
  };
  forEachLdsRun(b, buffer, placement, read->addressed, isTaken, load);
}

/// This orders an access after those of the wave's other lanes. It also keeps
/// LLVM from moving loads out of their loop, and back into registers.
static void syncLanes(LaneBuilder &b, LdsType type) {
  if (type.getPerWave())
    lane::SyncOp::create(b);
}

static auto isWithin(LdsType type) {
  return [type](Coordinate at) { return at.column < type.getColumns(); };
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

Value isFirstHolder(LaneBuilder &b, Operation *op, const Layout &layout) {
  int64_t copies =
      ~collect(layout.waves, {-1, -1}) &
      (static_cast<int64_t>(llvm::PowerOf2Ceil(countWaves(op, b.kernel))) - 1);
  return copies != 0 ? b.equal(b.bitAnd(b.waveId(), copies), 0) : Value();
}

void storeToBuffer(LaneBuilder &b, Operation *op, Value buffer, LdsType type,
                   Value tile, Value source) {
  auto write = [&] {
    syncLanes(b, type);
    storeToLds(b, buffer, placementOf(type), tile, isWithin(type), source);
  };
  const Layout &layout = layoutOf(tile);
  int64_t waves = countWaves(op, b.kernel);
  Value writes = type.getPerWave() ? Value() : isFirstHolder(b, op, layout);
  if (!type.getPerWave() &&
      spread(layout.waves, waves - 1).column >= type.getColumns()) {
    Value exists =
        b.less(b.laneCoordinate(layout, Axis::Column), type.getColumns());
    writes = writes ? b.bitAnd(writes, exists) : exists;
  }
  if (writes)
    b.when(writes, write);
  else
    write();
}

static Values store(LaneBuilder &b, LdsStoreOp op, LdsStoreOp::Adaptor lane) {
  storeToBuffer(b, op, lane.getBuffer(), op.getBuffer().getType(),
                op.getValue(), lane.getValue());
  if (isMatrixOperand(op.getBuffer()))
    lane::PublishOp::create(b);
  return {};
}

static Values load(LaneBuilder &b, LdsLoadOp op, LdsLoadOp::Adaptor lane) {
  LdsType type = op.getBuffer().getType();
  SmallVector<Pick> picks(
      layoutOf(op).registerCount(),
      Pick{b.materialize(laneType(1, type.getElement()), 0)});
  syncLanes(b, type);
  Value start = lane.getBuffer();
  if (Value row = lane.getFirstRow())
    start = b.offsetBy(start, b.mul(row, llvm::PowerOf2Ceil(type.getColumns()) *
                                             byteWidth(type.getElement())));
  loadFromLds(b, start, placementOf(type), op, isWithin(type), picks);
  return {b.gather(picks, type.getElement())};
}

void addLdsPatterns(Distribution &distribution) {
  distribution.add(alloc, store, load);
}

} // namespace mlir::kvq::tile
