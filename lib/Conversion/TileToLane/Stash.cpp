// Distributes the ops that keep a lane's registers in LDS. The threads' pieces
// lie side by side, so that no access meets another in a bank.

#include "Distribution.h"

namespace mlir::kvq::tile {

/// The right operand of the smallest matrix instruction.
static constexpr int64_t pieceElements = 4;
static constexpr int64_t pieceBytes = 2 * pieceElements;

/// The first register of each piece that is kept.
static SmallVector<int64_t> listPieces(StashOp op) {
  const Layout &layout = layoutOf(op.getValue());
  auto columns = static_cast<int64_t>(op.getColumns().value_or(INT32_MAX));
  SmallVector<int64_t> pieces;
  for (int64_t reg = 0; reg < layout.registerCount(); reg += pieceElements)
    if (layout.coordinateOf(reg).column < columns)
      pieces.push_back(reg);
  return pieces;
}

static int64_t pieceLength(StashOp op) {
  return std::min(pieceElements, layoutOf(op.getValue()).registerCount());
}

int64_t stashBytes(StashOp op) {
  return std::ssize(listPieces(op)) * pieceBytes;
}

static Value addressOf(LaneBuilder &b, Value own, size_t piece) {
  return b.offsetBy(own, piece * pieceBytes * b.kernel.threads);
}

static Values stash(LaneBuilder &b, StashOp op, StashOp::Adaptor lane) {
  Value start = b.ldsAddress(b.kernel.globalNames.at(op));
  Value own = b.offsetBy(start, b.mul(b.threadId(), pieceBytes));
  Type element = getElementTypeOrSelf(op.getValue());
  for (auto [index, first] : llvm::enumerate(listPieces(op))) {
    Value piece = b.gather(lane.getValue(), element, pieceLength(op),
                           [first](int64_t i) { return first + i; });
    b.storeRun(piece, addressOf(b, own, index), pieceLength(op), element,
               pieceBytes);
  }
  return {own};
}

static Values recall(LaneBuilder &b, RecallOp op, RecallOp::Adaptor lane) {
  auto source = op.getStash().getDefiningOp<StashOp>();
  Type element = getElementTypeOrSelf(op.getType());
  SmallVector<Pick> picks(layoutOf(op).registerCount(),
                          Pick{b.materialize(laneType(1, element), 0)});
  // Or LLVM would move the loads out of their loop, and back into registers.
  lane::SyncOp::create(b);
  for (auto [index, first] : llvm::enumerate(listPieces(source))) {
    Value piece = b.loadRun(addressOf(b, lane.getStash(), index),
                            pieceLength(source), element, pieceBytes);
    for (int64_t i : llvm::seq(pieceLength(source)))
      picks[first + i] = {piece, i};
  }
  return {b.gather(picks, element)};
}

void addStashPatterns(Distribution &distribution) {
  distribution.add(stash, recall);
}

} // namespace mlir::kvq::tile
