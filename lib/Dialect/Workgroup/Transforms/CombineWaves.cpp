#include "CombineWaves.h"

#include "Numerics.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::kvq::wg {

/// The tile of one result for each wave, where they share out the rows.
static TileShape findWavesResults(const Layout &layout) {
  int64_t rows = 1;
  for (Bit bit : layout.waves)
    if (bit.axis == Axis::Row)
      rows = std::max(rows, layout.extent(Axis::Row) >> bit.position);
  return layout.reducedTo(rows, layout.extent(Axis::Column));
}

static bool sharesOutRows(Value tile) {
  return hasLayout(tile.getType()) &&
         findWavesResults(layoutOf(tile)).rows > 1 &&
         spread(layoutOf(tile).waves, -1).column == 0;
}

static Value giveToAll(TileBuilder &b, Value tile) {
  return b.convert(tile, layoutOf(tile).withoutWaves());
}

static Value reduceColumns(TileBuilder &b, const Sweep &sweep,
                           Combiner combiner, Value tile) {
  tile = withoutPadding(b, sweep, tile, 0);
  TileShape own = findWavesResults(layoutOf(tile));
  return b.reduceColumns(
      combiner, giveToAll(b, b.reduce(combiner, tile, own.rows, own.columns)));
}

static Value anyInTeam(TileBuilder &b, const Target &target, Value tile) {
  Value own = AnyOp::create(b, tile, /*per_wave=*/true);
  if (target.votesAtBarrier)
    return VoteOp::create(b, own);
  Layout flags = *findWavesResults(layoutOf(tile)).layout;
  flags = flags.reducedTo(flags.extent(Axis::Row), 1);
  Value all = giveToAll(b, b.expand(b.resize(own, b.getI32Type()), flags));
  return AnyOp::create(b, b.isNot(b.equal(all, 0)));
}

/// The waves' weights meet in one product, so their shift must move together.
static void combine(SoftmaxStepOp op, const Sweep &sweep) {
  TileBuilder b(op.getLoc(), op);
  Value logits = op.getLogits();
  auto below = [&](Value shift) {
    return withoutPadding(b, sweep, b.sub(logits, b.expand(shift, logits)), 0);
  };
  // Positive floats are in the order of their bits, and every chip has a
  // maximum of three integers.
  Value largest = b.materialize(
      tileType(shapeOf(logits), b.getI32Type()),
      llvm::bit_cast<int32_t>(static_cast<float>(op.getLargestLog2())));
  Value overflows = anyInTeam(
      b, *sweep.target,
      arith::CmpIOp::create(b, arith::CmpIPredicate::sgt,
                            b.reinterpret(below(op.getShift()), b.getI32Type()),
                            largest));
  SmallVector<Value> state{op.getShift()};
  llvm::append_range(state, op.getSums());
  state = b.changeIf(overflows, state, [&] {
    Value top = reduceColumns(b, sweep, Combiner::Max, logits);
    Value shift = b.max(op.getShift(), b.sub(top, freshWeightLog2));
    Value factor = b.exp2(b.sub(op.getShift(), shift));
    SmallVector<Value> moved{shift};
    for (Value sum : op.getSums())
      moved.push_back(b.mul(sum, b.expand(factor, sum)));
    return moved;
  });
  state.insert(state.begin(), b.exp2(below(state.front())));
  op->replaceAllUsesWith(state);
  op.erase();
}

void combineWaves(ForEachSplitOp splits, const Sweep &sweep) {
  splits.walk([&](SoftmaxStepOp op) {
    if (sharesOutRows(op.getLogits()))
      combine(op, sweep);
  });
  splits.walk([&](ReduceOp op) {
    TileShape source = shapeOf(op.getSource());
    if (!sharesOutRows(op.getSource()) || shapeOf(op) != perColumn(source))
      return;
    TileBuilder b(op.getLoc(), op);
    op.replaceAllUsesWith(
        reduceColumns(b, sweep, op.getCombiner(), op.getSource()));
    op.erase();
  });
}

} // namespace mlir::kvq::wg
