// Moves a tile from one layout to another, by the cheapest means that can.

#include "Distribution.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::kvq::tile {

/// Larger tiles change lanes in rounds, to leave room for the pair table.
static constexpr int64_t exchangedBytesPerLane = 32;

namespace {
/// How a tile lies in LDS on its way from one layout to the other.
struct Staging : LdsPlacement {
  int64_t bytes() const { return width << address.size(); }

  /// Bits that both sides keep in registers; each value is a round of its own.
  Bits rounds;
};
} // namespace

/// `leading` are the bits of one access. The reader's lanes come next, so that
/// its accesses meet in no bank.
static Staging stageFor(ArrayRef<Bit> leading, const Layout &from,
                        const Layout &to, int64_t width, int64_t mostBytes) {
  Staging staging{{.width = width}};
  auto append = [&](ArrayRef<Bit> bits) {
    for (Bit bit : bits)
      if (bit.axis != Axis::None && !llvm::is_contained(from.waves, bit) &&
          !llvm::is_contained(staging.address, bit))
        staging.address.push_back(bit);
  };
  append(leading);
  append(to.lanes);
  append(from.lanes);
  append(to.waves);
  size_t needed = staging.address.size();
  append(to.registers);
  while (staging.bytes() > mostBytes && staging.address.size() > needed)
    staging.rounds.insert(staging.rounds.begin(),
                          staging.address.pop_back_val());
  return staging;
}

/// How many lanes' accesses of `layout` meet in one bank, at most.
static int64_t countConflicts(const Staging &staging, const Layout &layout) {
  int64_t run = std::max<int64_t>(4, staging.runLength(layout) * staging.width);
  llvm::SmallDenseSet<int64_t> places, banks;
  // So many lanes are served together.
  for (int64_t lane : llvm::seq(swizzledRowBytes / run)) {
    int64_t place = staging.swizzle(
        staging.width * collect(staging.address, spread(layout.lanes, lane)));
    places.insert(place / run);
    banks.insert(place % swizzledRowBytes / run);
  }
  return places.size() / banks.size();
}

static Staging chooseStaging(ConvertLayoutOp op, const Target &target,
                             int64_t mostBytes) {
  const Layout &from = layoutOf(op.getSource());
  const Layout &to = layoutOf(op);
  Type element = op.getType().getElementType();
  int64_t width = byteWidth(element);
  mostBytes = std::min(mostBytes, exchangedBytesPerLane * target.lanes);
  if (auto read = TransposedRead::find(to, element, target);
      read && target.transposesValues && read->suits(from))
    return stageFor(read->orderFor(from, element), from, read->addressed, width,
                    mostBytes);
  auto accesses = [&](const Staging &staging) {
    return from.registerCount() / staging.runLength(from) +
           to.registerCount() / staging.runLength(to);
  };
  auto ledBy = [&](const Layout &leader) {
    return stageFor(ArrayRef(leader.registers)
                        .take_front(llvm::Log2_64(widestAccess / width)),
                    from, to, width, mostBytes);
  };
  Staging wideWrites = ledBy(from);
  Staging wideReads = ledBy(to);
  Staging plain =
      accesses(wideReads) < accesses(wideWrites) ? wideReads : wideWrites;
  // A swizzle may part the writers too, but takes registers that steps lack.
  Staging swizzled = plain;
  swizzled.isSwizzled = true;
  auto conflicts = [&](const Staging &staging) {
    return countConflicts(staging, from) + countConflicts(staging, to);
  };
  return !op->getParentOfType<scf::ForOp>() && !crossesWaves(op) &&
                 conflicts(swizzled) < conflicts(plain)
             ? swizzled
             : plain;
}

static bool staysInLanes(ConvertLayoutOp op) {
  return layoutOf(op.getSource()).threads() == layoutOf(op).threads();
}

static bool isLaneTransposition(ConvertLayoutOp op, const Target &target) {
  auto startsWith = [](const Layout &layout, const Layout &start) {
    return layout.lanes == start.lanes &&
           ArrayRef(layout.registers).take_front(1) ==
               ArrayRef(start.registers);
  };
  return target.transposition &&
         layoutOf(op.getSource()).waves == layoutOf(op).waves &&
         op.getType().getElementTypeBitWidth() == 16 &&
         startsWith(layoutOf(op.getSource()), target.transposition->from) &&
         startsWith(layoutOf(op), target.transposition->to);
}

/// The bit of the lane id that tells copies apart in one layout and shares out
/// their words in the other, if nothing else changes lanes.
static std::optional<unsigned> findCopyBit(ConvertLayoutOp op) {
  Layout copied = layoutOf(op.getSource());
  Layout shared = layoutOf(op);
  if (copied.registerCount() < shared.registerCount())
    std::swap(copied, shared);
  int64_t bits = op.getType().getElementTypeBitWidth();
  auto *copy = llvm::mismatch(copied.lanes, shared.lanes).first;
  if (copy == copied.lanes.end() || *copy != Bit{} ||
      copied.registerCount() != 2 * shared.registerCount() || bits == 24 ||
      bits > 32 || shared.registerCount() * bits < 32)
    return std::nullopt;
  *copy = copied.registers.pop_back_val();
  return copied == shared ? std::optional(copy - copied.lanes.begin())
                          : std::nullopt;
}

static Value convertBetweenCopies(LaneBuilder &b, ConvertLayoutOp op,
                                  Value source, unsigned copyBit) {
  int64_t mask = int64_t{1} << copyBit;
  int64_t count = cast<VectorType>(source.getType()).getDimSize(0);
  if (layoutOf(op).lanes[copyBit] != Bit{})
    return b.select(b.equal(b.bitAnd(b.threadId(), mask), 0),
                    b.slice(source, 0, count / 2),
                    b.slice(source, count / 2, count / 2));
  Value own = b.reinterpret(source, b.getI32Type());
  Values words;
  for (Value holder : {b.bitAnd(b.laneId(), ~mask), b.bitOr(b.laneId(), mask)})
    for (int64_t index : llvm::seq(count))
      words.push_back(lane::FetchOp::create(b, b.extract(own, index), holder));
  return b.reinterpret(b.vectorOf(words), getElementTypeOrSelf(source));
}

int64_t exchangeBytes(ConvertLayoutOp op, const Target &target,
                      int64_t mostBytes) {
  if (staysInLanes(op) || findCopyBit(op) || isLaneTransposition(op, target))
    return 0;
  return chooseStaging(op, target, mostBytes).bytes();
}

static Value convertThroughLds(LaneBuilder &b, ConvertLayoutOp op,
                               ConvertLayoutOp::Adaptor lane) {
  int64_t bytes = op.getBuffer().getType().getBytes();
  Staging staging = chooseStaging(op, b.kernel.target, bytes);
  staging.waveStride = bytes;
  // Each wave writes its own part of the buffer, and may read any.
  LdsPlacement read = staging;
  if (crossesWaves(op)) {
    read.address.resize(llvm::Log2_64(staging.waveStride / staging.width));
    read.address.append(layoutOf(op.getSource()).waves);
    read.waveStride = 0;
  }
  auto await = [&] {
    if (crossesWaves(op))
      awaitTeam(b, op);
    else
      lane::SyncOp::create(b);
  };
  Type element = op.getType().getElementType();
  SmallVector<Pick> picks(layoutOf(op).registerCount());
  for (int64_t round : llvm::seq(int64_t{1} << staging.rounds.size())) {
    auto isInRound = [&](Coordinate at) {
      return collect(staging.rounds, at) == round;
    };
    await();
    storeToLds(b, lane.getBuffer(), staging, op.getSource(), isInRound,
               lane.getSource());
    await();
    loadFromLds(b, lane.getBuffer(), read, op, isInRound, picks);
  }
  // A wave's next exchange may be its own alone.
  if (crossesWaves(op))
    await();
  return b.gather(picks, element);
}

static Values convertLayout(LaneBuilder &b, ConvertLayoutOp op,
                            ConvertLayoutOp::Adaptor lane) {
  const Layout &from = layoutOf(op.getSource());
  const Layout &to = layoutOf(op);
  if (staysInLanes(op))
    return {
        b.broadcast(lane.getSource(), from, to, op.getType().getElementType())};
  if (std::optional<unsigned> copyBit = findCopyBit(op))
    return {convertBetweenCopies(b, op, lane.getSource(), *copyBit)};
  if (!isLaneTransposition(op, b.kernel.target))
    return {convertThroughLds(b, op, lane)};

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
