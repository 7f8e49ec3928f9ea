// --kvq-interleave-decode

#include "kvq/Dialect/Lane/IR/Lane.h"
#include "kvq/Dialect/Lane/Transforms/Passes.h"

namespace mlir::kvq::lane {
#define GEN_PASS_DEF_INTERLEAVEDECODEPASS
#include "kvq/Dialect/Lane/Transforms/Passes.h.inc"

static void moveToFirstUse(Operation *op) {
  Operation *first = op->getBlock()->getTerminator();
  for (Operation *user : op->getUsers())
    if (user = op->getBlock()->findAncestorOpInBlock(*user);
        user && user->isBeforeInBlock(first))
      first = user;
  op->moveBefore(first);
}

static void interleave(Block *block) {
  if (block->getOps<MmaOp>().empty() || !block->mightHaveTerminator())
    return;
  DenseSet<Value> decoded;
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*block))) {
    if (auto mma = dyn_cast<MmaOp>(op))
      decoded.insert(mma.getLhs());
    if (op.getNumResults() != 1 || !decoded.contains(op.getResult(0)) ||
        op.getNumRegions() != 0 || !isPure(&op))
      continue;
    decoded.insert_range(op.getOperands());
    moveToFirstUse(&op);
  }
}

namespace {
struct InterleaveDecodePass
    : impl::InterleaveDecodePassBase<InterleaveDecodePass> {
  void runOnOperation() override { getOperation().walk(interleave); }
};
} // namespace

} // namespace mlir::kvq::lane
