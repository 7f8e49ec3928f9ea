// Moves a tile from one layout to another, by the cheapest means that can.

#include "Distribution.h"

namespace mlir::kvq::tile {

/// Larger tiles go through LDS in rounds, to leave room for the pair table.
static constexpr int64_t preferredBytesPerLane = 32;

namespace {
/// How a tile lies in LDS on its way from one layout to the other.
struct Staging {
  /// The tile's bits in the order of the address's bits.
  Bits address;
  /// Bits that both sides keep in registers; each value is a round of its own.
  Bits rounds;
  int64_t width = 0;

  int64_t bytes() const { return width << address.size(); }
  int64_t runLength(const Layout &side) const {
    return std::min<int64_t>(int64_t{1} << side.leadingInRegisters(address),
                             llvm::bit_floor<uint64_t>(widestAccess / width));
  }
};
} // namespace

/// `leader` gets wide accesses. The reader's lanes come next, so that its
/// accesses meet in no bank.
static Staging stageFor(const Layout &leader, const Layout &from,
                        const Layout &to, int64_t width) {
  Staging staging{.width = width};
  auto append = [&](ArrayRef<Bit> bits) {
    for (Bit bit : bits)
      if (bit.axis != Axis::None && !llvm::is_contained(staging.address, bit))
        staging.address.push_back(bit);
  };
  append(ArrayRef(leader.registers)
             .take_front(llvm::Log2_64(widestAccess / width)));
  append(to.lanes);
  append(from.lanes);
  size_t needed = staging.address.size();
  append(to.registers);
  while (staging.bytes() > preferredBytesPerLane << to.lanes.size() &&
         staging.address.size() > needed)
    staging.rounds.insert(staging.rounds.begin(),
                          staging.address.pop_back_val());
  return staging;
}

static Staging chooseStaging(ConvertLayoutOp op) {
  const Layout &from = layoutOf(op.getSource());
  const Layout &to = layoutOf(op);
  int64_t width = byteWidth(op.getType().getElementType());
  auto accesses = [&](const Staging &staging) {
    return from.registerCount() / staging.runLength(from) +
           to.registerCount() / staging.runLength(to);
  };
  Staging wideWrites = stageFor(from, from, to, width);
  Staging wideReads = stageFor(to, from, to, width);
  return accesses(wideReads) < accesses(wideWrites) ? wideReads : wideWrites;
}

static bool staysInLanes(ConvertLayoutOp op) {
  return layoutOf(op.getSource()).lanes == layoutOf(op).lanes;
}

static bool isLaneTransposition(ConvertLayoutOp op, const Target &target) {
  auto startsWith = [](const Layout &layout, const Layout &start) {
    return layout.lanes == start.lanes &&
           ArrayRef(layout.registers).take_front(1) ==
               ArrayRef(start.registers);
  };
  return target.transposition && op.getType().getElementTypeBitWidth() == 16 &&
         startsWith(layoutOf(op.getSource()), target.transposition->from) &&
         startsWith(layoutOf(op), target.transposition->to);
}

int64_t exchangeBytes(ConvertLayoutOp op, const Target &target) {
  if (staysInLanes(op) || isLaneTransposition(op, target))
    return 0;
  return chooseStaging(op).bytes();
}

/// Calls `access` with the address and the registers of each run of a round.
static void forEachRun(LaneBuilder &b, const Staging &staging,
                       const Layout &side, int64_t round,
                       function_ref<void(Value, ArrayRef<int64_t>)> access) {
  Value waveBytes = b.mul(b.waveId(), b.kernel.exchangeBytes);
  Value laneBytes = b.laneSum(side, [&](Bit bit) {
    return staging.width * collect(staging.address, spread(bit, 1));
  });
  Value start = b.offsetBy(b.ldsAddress(b.kernel.exchangeName),
                           b.add(waveBytes, laneBytes));

  std::map<int64_t, int64_t> registerAt;
  for (int64_t reg : llvm::seq(side.registerCount()))
    if (Coordinate at = side.coordinateOf(reg);
        collect(staging.rounds, at) == round)
      registerAt[collect(staging.address, at)] = reg;
  int64_t length = staging.runLength(side);
  for (int64_t first : llvm::make_first_range(registerAt))
    if (first % length == 0)
      access(b.offsetBy(start, first * staging.width),
             llvm::map_to_vector(llvm::seq(first, first + length),
                                 [&](int64_t i) { return registerAt.at(i); }));
}

static Value convertThroughLds(LaneBuilder &b, ConvertLayoutOp op,
                               Value source) {
  Staging staging = chooseStaging(op);
  Type element = op.getType().getElementType();
  SmallVector<Pick> picks(layoutOf(op).registerCount());
  auto write = [&](Value address, ArrayRef<int64_t> registers) {
    int64_t length = std::ssize(registers);
    Value run = b.gather(source, element, length,
                         [&](int64_t i) { return registers[i]; });
    b.storeRun(run, address, length, element, widestAccess);
  };
  auto read = [&](Value address, ArrayRef<int64_t> registers) {
    Value run =
        b.loadRun(address, std::ssize(registers), element, widestAccess);
    for (auto [i, reg] : llvm::enumerate(registers))
      picks[reg] = {run, static_cast<int64_t>(i)};
  };
  for (int64_t round : llvm::seq(int64_t{1} << staging.rounds.size())) {
    lane::SyncOp::create(b);
    forEachRun(b, staging, layoutOf(op.getSource()), round, write);
    lane::SyncOp::create(b);
    forEachRun(b, staging, layoutOf(op), round, read);
  }
  return b.gather(picks, element);
}

static Values convertLayout(LaneBuilder &b, ConvertLayoutOp op,
                            ConvertLayoutOp::Adaptor lane) {
  const Layout &from = layoutOf(op.getSource());
  const Layout &to = layoutOf(op);
  if (staysInLanes(op))
    return {
        b.broadcast(lane.getSource(), from, to, op.getType().getElementType())};
  if (!isLaneTransposition(op, b.kernel.target))
    return {convertThroughLds(b, op, lane.getSource())};

  Values words;
  for (int64_t reg = 0; reg < to.registerCount(); reg += 2)
    words.push_back(lane::TransposeOp::create(
        b, b.extract(lane.getSource(),
                     from.registerOf(to.coordinateOf(reg)) / 2)));
  return {b.vectorOf(words)};
}

void addConvertLayoutPattern(Distribution &distribution) {
  distribution.add(convertLayout);
}

} // namespace mlir::kvq::tile
