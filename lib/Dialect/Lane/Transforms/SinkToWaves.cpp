// --kvq-sink-to-waves

#include "kvq/Dialect/Lane/IR/Lane.h"
#include "kvq/Dialect/Lane/Transforms/Passes.h"
#include "kvq/Dialect/Tile/IR/Tile.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/UB/IR/UBOps.h"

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

template <typename Access>
static bool isGlobal(Operation *op) {
  auto access = dyn_cast<Access>(op);
  return access && access.getAddr().getType().getAddressSpace() ==
                       tile::globalAddressSpace;
}

static void join(scf::IfOp earlier, scf::IfOp branch) {
  Block *body = branch.thenBlock();
  earlier.thenYield().erase();
  body->getOperations().splice(body->begin(),
                               earlier.thenBlock()->getOperations());
  earlier.erase();
}

/// Takes in the ops before it that only it uses, and the earlier branches of
/// the same waves. No access to memory passes another, unless `readsMayWait`.
static void grow(scf::IfOp branch, bool readsMayWait = false) {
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
      join(earlier, branch);
    } else if (!op->use_empty() && llvm::all_of(op->getUsers(), isInside) &&
               (!isAccess || (readsMayWait && isGlobal<LLVM::LoadOp>(op)) ||
                (!passesAccess && hasSingleEffect<MemoryEffects::Read>(op)))) {
      op->moveBefore(&body->front());
    } else {
      passesAccess |= isAccess;
    }
  }
}

static bool isUsedOnlyIf(Value value, Value condition) {
  return !value.use_empty() &&
         llvm::all_of(value.getUsers(), [&](Operation *user) {
           auto branch = user->getParentOfType<scf::IfOp>();
           return branch && branch.getCondition() == condition &&
                  branch.getThenRegion().isAncestor(user->getParentRegion());
         });
}

/// What a step loads for the next, if only the waves with `condition` use it.
static SmallVector<OpOperand *> findCarriedFor(scf::ForOp loop,
                                               Value condition) {
  SmallVector<OpOperand *> carried;
  for (BlockArgument early : loop.getRegionIterArgs()) {
    OpOperand *next = loop.getTiedLoopYieldedValue(early);
    Operation *source = next->get().getDefiningOp();
    if (source && source->getParentOp() == loop && !isa<scf::IfOp>(source) &&
        isUsedOnlyIf(early, condition) &&
        loop.getTiedLoopResult(early).use_empty())
      carried.push_back(next);
  }
  return carried;
}

/// Fails if `value` may change with the step.
static bool hoist(Value value, scf::ForOp loop) {
  if (loop.isDefinedOutsideOfLoop(value))
    return true;
  Operation *op = value.getDefiningOp();
  if (!op || op->getNumRegions() != 0 || !isMemoryEffectFree(op) ||
      !llvm::all_of(op->getOperands(),
                    [&](Value operand) { return hoist(operand, loop); }))
    return false;
  op->moveBefore(loop);
  return true;
}

/// Leaves those values undefined in the other waves. The new branch comes after
/// `earlier`, and takes it in if nothing lies between. Null if no value is for
/// these waves.
static scf::IfOp sinkCarried(scf::ForOp loop, Value condition,
                             scf::IfOp earlier) {
  SmallVector<OpOperand *> carried = findCarriedFor(loop, condition);
  if (carried.empty() || !hoist(condition, loop))
    return nullptr;
  Operation *last = earlier;
  for (OpOperand *next : carried)
    if (!last || last->isBeforeInBlock(next->get().getDefiningOp()))
      last = next->get().getDefiningOp();
  auto values = llvm::map_to_vector(carried, std::mem_fn(&OpOperand::get));
  bool joins = last == earlier;
  if (joins)
    llvm::append_range(values, earlier.thenYield().getOperands());

  OpBuilder b(loop);
  auto unset = llvm::map_to_vector(values, [&](Value value) -> Value {
    return ub::PoisonOp::create(b, value.getLoc(), value.getType());
  });
  b.setInsertionPointAfter(last);
  auto yield = [](ValueRange results) {
    return [results](OpBuilder &inner, Location loc) {
      scf::YieldOp::create(inner, loc, results);
    };
  };
  auto branch = scf::IfOp::create(b, last->getLoc(), condition, yield(values),
                                  yield(unset));
  for (auto [next, result] : llvm::zip(carried, branch.getResults()))
    next->set(result);
  auto findStore = [](Operation *op) {
    return WalkResult(failure(isGlobal<LLVM::StoreOp>(op)));
  };
  grow(branch, /*readsMayWait=*/!loop.walk(findStore).wasInterrupted());
  if (joins) {
    earlier.replaceAllUsesWith(branch.getResults().drop_front(carried.size()));
    join(earlier, branch);
  }
  return branch;
}

static void sinkToWaves(scf::ForOp loop) {
  SetVector<Value> conditions;
  for (Operation *op = &loop.getBody()->back(); op; op = op->getPrevNode())
    if (auto branch = dyn_cast<scf::IfOp>(op); isWaveBranch(branch)) {
      grow(branch);
      conditions.insert(branch.getCondition());
    }
  // The codes come first, and then the table entries that lead to them. A wait
  // for the codes may also wait for any entry that was asked for since.
  for (Value condition : conditions)
    for (scf::IfOp last = sinkCarried(loop, condition, nullptr); last;)
      last = sinkCarried(loop, condition, last);
}

namespace {
struct SinkToWavesPass : impl::SinkToWavesPassBase<SinkToWavesPass> {
  void runOnOperation() override { getOperation().walk(sinkToWaves); }
};
} // namespace

} // namespace mlir::kvq::lane
