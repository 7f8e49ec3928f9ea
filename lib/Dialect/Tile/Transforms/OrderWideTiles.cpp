// --kvq-order-wide-tiles

#include "kvq/Dialect/Tile/IR/Tile.h"
#include "kvq/Dialect/Tile/Transforms/Passes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::kvq::tile {
#define GEN_PASS_DEF_ORDERWIDETILESPASS
#include "kvq/Dialect/Tile/Transforms/Passes.h.inc"

static bool makesWideTile(Operation *op) {
  return op->getNumResults() == 1 && hasLayout(op->getResult(0).getType()) &&
         isWide(layoutOf(op->getResult(0)).registerCount(), op);
}

static void moveToFirstUse(Operation *op) {
  Operation *first = op->getBlock()->getTerminator();
  for (Operation *user : op->getUsers())
    if (user = op->getBlock()->findAncestorOpInBlock(*user);
        user->isBeforeInBlock(first))
      first = user;
  op->moveBefore(first);
}

static void order(Block *split) {
  auto loads = llvm::filter_to_vector(split->getOps<LoadOp>(), makesWideTile);
  if (loads.size() < 2)
    return;
  // The queries still arrive while the pages are checked.
  loads.erase(loads.begin());
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*split)))
    if (op.getNumRegions() == 0 && isPure(&op) && makesWideTile(&op))
      moveToFirstUse(&op);
  for (LoadOp load : loads) {
    moveToFirstUse(load);
    load.setTrailing(true);
  }
}

namespace {
struct OrderWideTilesPass : impl::OrderWideTilesPassBase<OrderWideTilesPass> {
  void runOnOperation() override {
    // LLVM's scheduler for CDNA finds a better order by itself.
    if (const Target *target = targetOf(getOperation());
        !target || target->isa != Isa::NVPTX)
      return;
    SetVector<Block *> splits;
    getOperation().walk([&](Operation *op) {
      if (isa<MatmulOp, LdsMatmulOp, GroupMatmulOp>(op))
        if (auto steps = op->getParentOfType<scf::ForOp>())
          splits.insert(steps->getBlock());
    });
    llvm::for_each(splits, order);
  }
};
} // namespace

} // namespace mlir::kvq::tile
