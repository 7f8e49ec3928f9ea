// A lane scores a quarter of a team's queries, so each number that it keeps for
// them takes many registers. Reading them again in each step takes few loads.

#include "QueryScalars.h"

#include "Staging.h"

#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace mlir::kvq::wg {

static bool isConstant(Value tile) {
  Operation *op = tile.getDefiningOp();
  return op && (isa<arith::ConstantOp>(op) ||
                (isa<arith::MulFOp, TransposeOp>(op) &&
                 llvm::all_of(op->getOperands(), isConstant)));
}

static bool isPerQuery(Value tile) {
  return hasLayout(tile.getType()) && shapeOf(tile).rows == 1 &&
         getElementTypeOrSelf(tile).isF32() &&
         (layoutOf(tile).waves.empty() ||
          spread(layoutOf(tile).waves, -1).column != 0) &&
         !isConstant(tile);
}

static Value keep(TileBuilder &b, Value scalars) {
  const Layout &layout = layoutOf(scalars);
  return stage(b, scalars, layout, layout.extent(Axis::Column),
               /*perWave=*/true);
}

static Value loadBefore(Operation *user, Value buffer, Type type) {
  TileBuilder b(user->getLoc(), user);
  return LdsLoadOp::create(b, type, buffer);
}

static void reloadInvariants(scf::ForOp steps, Block &users) {
  DenseMap<Value, Value> buffers;
  for (Operation &user : users)
    for (OpOperand &use : user.getOpOperands()) {
      auto repeated = use.get().getDefiningOp<BroadcastOp>();
      Value scalars = repeated ? repeated.getSource() : Value();
      if (!scalars || !steps.isDefinedOutsideOfLoop(scalars) ||
          !isPerQuery(scalars))
        continue;
      TileBuilder b(user.getLoc(), steps);
      Value &buffer = buffers[scalars];
      buffer = buffer ? buffer : keep(b, scalars);
      b.setInsertionPoint(&user);
      use.set(
          b.expand(loadBefore(&user, buffer, scalars.getType()), use.get()));
    }
}

void keepRareScalarsInLds(scf::ForOp steps) {
  for (scf::IfOp branch : steps.getOps<scf::IfOp>())
    reloadInvariants(steps, *branch.thenBlock());
}

/// For what only a rare branch changes.
static void reloadCarried(scf::ForOp steps, BlockArgument carried) {
  OpOperand *yielded = steps.getTiedLoopYieldedValue(carried);
  auto change = yielded->get().getDefiningOp<scf::IfOp>();
  if (!change || !isPerQuery(carried))
    return;
  unsigned index = cast<OpResult>(yielded->get()).getResultNumber();
  if (change.elseYield().getOperand(index) != carried)
    return;
  TileBuilder b(steps.getLoc(), steps);
  Value first = steps.getTiedLoopInit(carried)->get();
  Value buffer = keep(b, first);
  b.setInsertionPoint(change.thenYield());
  LdsStoreOp::create(b, change.thenYield().getOperand(index), buffer);
  for (OpOperand &use : llvm::make_early_inc_range(carried.getUses()))
    if (use.getOwner() != change.elseYield())
      use.set(loadBefore(use.getOwner(), buffer, first.getType()));
  Value changed = yielded->get();
  yielded->set(carried);
  changed.replaceAllUsesWith(
      loadBefore(change->getNextNode(), buffer, first.getType()));
  steps.getTiedLoopResult(carried).replaceAllUsesWith(
      loadBefore(steps->getNextNode(), buffer, first.getType()));
}

void keepQueryScalarsInLds(scf::ForOp steps) {
  reloadInvariants(steps, *steps.getBody());
  for (BlockArgument carried : steps.getRegionIterArgs())
    reloadCarried(steps, carried);
  // This drops what the loop now carries for nothing.
  RewritePatternSet patterns(steps.getContext());
  scf::ForOp::getCanonicalizationPatterns(patterns, steps.getContext());
  (void)applyOpPatternsGreedily(
      {steps}, std::move(patterns),
      GreedyRewriteConfig().setStrictness(
          GreedyRewriteStrictness::ExistingAndNewOps));
}

} // namespace mlir::kvq::wg
