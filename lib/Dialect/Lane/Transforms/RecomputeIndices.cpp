// --kvq-recompute-indices

#include "kvq/Dialect/Lane/IR/Lane.h"
#include "kvq/Dialect/Lane/Transforms/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::kvq::lane {
#define GEN_PASS_DEF_RECOMPUTEINDICESPASS
#include "kvq/Dialect/Lane/Transforms/Passes.h.inc"

static bool isThreadId(Value value) {
  auto cast = value.getDefiningOp<arith::IndexCastUIOp>();
  return cast && cast.getType().isInteger(32) &&
         cast.getIn().getDefiningOp<gpu::ThreadIdOp>();
}

/// The integers that follow from the thread's number, and from nothing else
/// that differs between lanes for all that is known here: loaded words do.
static DenseSet<Value> findIndices(gpu::GPUFuncOp kernel) {
  DenseSet<Value> indices;
  kernel.walk([&](Operation *op) {
    if (op->getNumResults() != 1 || op->getNumRegions() != 0 || !isPure(op))
      return;
    Value result = op->getResult(0);
    auto isIndex = [&](Value operand) { return indices.contains(operand); };
    if (isThreadId(result) || (getElementTypeOrSelf(result).isInteger() &&
                               llvm::any_of(op->getOperands(), isIndex)))
      indices.insert(result);
  });
  return indices;
}

namespace {
/// Neighbouring ops, which get their own copy of each index that they use.
class Stretch {
public:
  Stretch(Block::iterator begin, Block::iterator end, DenseSet<Value> &indices)
      : ops(llvm::make_pointer_range(llvm::make_range(begin, end))),
        indices(indices) {}

  void recompute();

private:
  Value copy(OpBuilder &b, Value value);

  SmallVector<Operation *> ops;
  DenseSet<Value> &indices;
  IRMapping copies;
};
} // namespace

Value Stretch::copy(OpBuilder &b, Value value) {
  if (!indices.contains(value) || copies.contains(value))
    return copies.lookupOrDefault(value);
  Operation *op = value.getDefiningOp();
  for (Value operand : op->getOperands())
    copy(b, operand);
  Value result = b.clone(*op, copies)->getResult(0);
  indices.insert(result);
  return result;
}

void Stretch::recompute() {
  OpBuilder b(ops.front());
  Location loc = ops.front()->getLoc();
  Value thread =
      PinOp::create(b, loc,
                    arith::IndexCastUIOp::create(
                        b, loc, b.getI32Type(),
                        gpu::ThreadIdOp::create(b, loc, gpu::Dimension::x)));
  indices.insert(thread);
  DenseSet<Value> own;
  for (Value index : indices)
    if (isThreadId(index) || index.getDefiningOp<PinOp>())
      copies.map(index, thread);
  for (Operation *top : ops) {
    b.setInsertionPoint(top);
    top->walk([&](Operation *op) {
      for (OpOperand &use : op->getOpOperands())
        if (!own.contains(use.get()))
          use.set(copy(b, use.get()));
      for (Value result : op->getResults())
        if (!isThreadId(result))
          own.insert(result);
    });
  }
}

static bool isStepLoop(scf::ForOp loop) {
  auto find = [&](Operation *op) {
    return WalkResult(failure(isa<MmaOp, LdsMmaOp, PublishOp>(op) &&
                              op->getParentOfType<scf::ForOp>() == loop));
  };
  return loop.walk(find).wasInterrupted();
}

/// A producers' loop that loads its own step's codes, and not the next one's.
static bool isShortOfRegisters(scf::ForOp loop) {
  auto isWide = [](Type type) {
    auto words = dyn_cast<VectorType>(type);
    return words && words.getNumElements() >= 4;
  };
  return !loop.getOps<PublishOp>().empty() && loop.getOps<LdsMmaOp>().empty() &&
         loop.getOps<CopyOp>().empty() &&
         llvm::none_of(loop.getResultTypes(), isWide);
}

/// Those that few steps take: a mask's, and where consumers score periods.
static SmallVector<Block *> findRareBranches(scf::ForOp loop) {
  SmallVector<Block *> found;
  loop.walk([&](scf::IfOp branch) {
    if (branch.getNumResults() != 0
            ? isPure(branch)
            : !branch.thenBlock()->getOps<MmaOp>().empty())
      found.push_back(branch.thenBlock());
  });
  return found;
}

namespace {
struct RecomputeIndicesPass
    : impl::RecomputeIndicesPassBase<RecomputeIndicesPass> {
  void runOnOperation() override {
    for (auto kernel : getOperation().getOps<gpu::GPUFuncOp>()) {
      SmallVector<scf::ForOp> loops;
      kernel.walk([&](scf::ForOp loop) {
        if (isStepLoop(loop))
          loops.push_back(loop);
      });
      DenseSet<Value> indices = findIndices(kernel);
      for (scf::ForOp loop : loops) {
        Block *block = loop->getBlock();
        Block::iterator after = std::next(loop->getIterator());
        Stretch before(block->begin(), after, indices);
        Stretch(after, block->end(), indices).recompute();
        before.recompute();
        // The search for the next sequence.
        if (auto walk = loop->getParentOfType<scf::WhileOp>()) {
          Block *body = walk.getAfterBody();
          Operation *split = body->findAncestorOpInBlock(*loop);
          if (split && split != loop)
            Stretch(std::next(split->getIterator()), body->end(), indices)
                .recompute();
        }
        if (isShortOfRegisters(loop))
          Stretch(loop.getBody()->begin(), loop.getBody()->end(), indices)
              .recompute();
        for (Block *branch : findRareBranches(loop))
          Stretch(branch->begin(), branch->end(), indices).recompute();
      }
    }
  }
};
} // namespace

} // namespace mlir::kvq::lane
