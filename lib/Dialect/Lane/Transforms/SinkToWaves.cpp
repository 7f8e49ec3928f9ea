// --kvq-sink-to-waves

#include "kvq/Dialect/Lane/IR/Lane.h"
#include "kvq/Dialect/Lane/Transforms/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::kvq::lane {
#define GEN_PASS_DEF_SINKTOWAVESPASS
#include "kvq/Dialect/Lane/Transforms/Passes.h.inc"

static bool isSameInWave(Value value) {
  Operation *op = value.getDefiningOp();
  return op && (isa<UniformOp>(op) ||
                (isa_and_present<arith::ArithDialect>(op->getDialect()) &&
                 llvm::all_of(op->getOperands(), isSameInWave)));
}

static bool isWaveBranch(scf::IfOp branch) {
  return branch && branch.getElseRegion().empty() &&
         isSameInWave(branch.getCondition());
}

/// Takes in the ops before it that only it uses, and the earlier branches of
/// the same waves. No access to memory passes another.
static void grow(scf::IfOp branch) {
  Block *body = branch.thenBlock();
  auto isInside = [&](Operation *user) {
    return branch->isProperAncestor(user);
  };
  bool passesAccess = false;
  Operation *next = branch->getPrevNode();
  while (Operation *op = next) {
    next = op->getPrevNode();
    bool isAccess = !isMemoryEffectFree(op);
    if (auto earlier = dyn_cast<scf::IfOp>(op);
        !passesAccess && isWaveBranch(earlier) &&
        earlier.getCondition() == branch.getCondition()) {
      earlier.thenYield().erase();
      body->getOperations().splice(body->begin(),
                                   earlier.thenBlock()->getOperations());
      earlier.erase();
    } else if (!op->use_empty() && llvm::all_of(op->getUsers(), isInside) &&
               (!isAccess ||
                (!passesAccess && hasSingleEffect<MemoryEffects::Read>(op)))) {
      op->moveBefore(&body->front());
    } else {
      passesAccess |= isAccess;
    }
  }
}

namespace {
struct SinkToWavesPass : impl::SinkToWavesPassBase<SinkToWavesPass> {
  void runOnOperation() override {
    getOperation().walk([](scf::ForOp loop) {
      for (Operation *op = &loop.getBody()->back(); op; op = op->getPrevNode())
        if (auto branch = dyn_cast<scf::IfOp>(op); isWaveBranch(branch))
          grow(branch);
    });
  }
};
} // namespace

} // namespace mlir::kvq::lane
