// Cuts a cooperative step in two: what a wave does for its team, and then what
// it does for its own queries.

#include "IdleWaves.h"

namespace mlir::kvq::wg {

static bool storesForTeam(Operation *op) {
  auto store = dyn_cast<LdsStoreOp>(op);
  return store && !store.getBuffer().getType().getPerWave();
}

/// The loads count too, so that they can be issued a step early.
static DenseSet<Operation *> findTeamWork(Block *step) {
  DenseSet<Operation *> work;
  for (Operation &op : llvm::reverse(*step)) {
    auto isForTeam = [](Operation *inner) {
      return WalkResult(failure(storesForTeam(inner)));
    };
    if (!work.contains(&op) && !isa<tile::LoadOp>(op) &&
        !op.walk(isForTeam).wasInterrupted())
      continue;
    work.insert(&op);
    op.walk([&](Operation *inner) {
      for (Value operand : inner->getOperands())
        if (Operation *producer = operand.getDefiningOp())
          work.insert(producer);
    });
  }
  return work;
}

static Value findFirstColumn(TileBuilder &b, const Layout &layout) {
  Value wave = WaveIdOp::create(b);
  Value column = b.i32(0);
  for (auto [index, bit] : llvm::enumerate(layout.waves))
    if (bit.axis == Axis::Column)
      column = b.add(column, b.shiftLeft(b.bitAnd(b.shiftRight(wave, index), 1),
                                         bit.position));
  return column;
}

void skipIdleWaves(KernelBuilder &b, scf::ForOp steps, Value queries) {
  SoftmaxStepOp softmax;
  steps.walk([&](SoftmaxStepOp op) { softmax = op; });
  if (!softmax)
    return;
  const Layout &logits = layoutOf(softmax.getLogits());
  DenseSet<Operation *> teamWork = findTeamWork(steps.getBody());
  if (logits.waves.empty() ||
      teamWork.contains(steps.getBody()->findAncestorOpInBlock(*softmax)))
    return;

  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPoint(steps);
  Value hasQueries = b.less(findFirstColumn(b, logits), queries);
  Operation *yield = steps.getBody()->getTerminator();
  SmallVector<Operation *> ownWork;
  for (Operation &op : steps.getBody()->without_terminator())
    if (!teamWork.contains(&op))
      ownWork.push_back(&op);
  b.setInsertionPoint(yield);
  yield->setOperands(b.changeIf(hasQueries, steps.getRegionIterArgs(), [&] {
    for (Operation *op : ownWork)
      op->moveBefore(b.getInsertionBlock(), b.getInsertionPoint());
    return SmallVector<Value>(yield->getOperands());
  }));
  // The last step's readers must finish anyway. Waiting before the decoding
  // lets the back end leave that to the waves that store its result.
  b.setInsertionPointToStart(steps.getBody());
  gpu::BarrierOp::create(b);
}

} // namespace mlir::kvq::wg
