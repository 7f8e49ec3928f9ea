// --kvq-insert-barriers

#include "kvq/Dialect/Tile/IR/Tile.h"
#include "kvq/Dialect/Tile/Transforms/Passes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::kvq::tile {
#define GEN_PASS_DEF_INSERTBARRIERSPASS
#include "kvq/Dialect/Tile/Transforms/Passes.h.inc"

namespace {
/// The slots of LDS that some wave may have read, and written.
struct Accesses {
  bool conflictsWith(const Accesses &later) const {
    auto meet = [](const auto &some, const auto &others) {
      return llvm::any_of(some, [&](uint64_t x) { return others.contains(x); });
    };
    return meet(written, later.read) || meet(written, later.written) ||
           meet(read, later.written);
  }
  void add(const Accesses &more) {
    read.insert_range(more.read);
    written.insert_range(more.written);
  }

  llvm::SmallDenseSet<uint64_t> read, written;
};
} // namespace

/// Those of `op`, and those within it that no barrier in it must come before. A
/// wave's own buffers need no barrier.
static Accesses findFirstAccesses(Operation &op) {
  Accesses accesses;
  for (Value operand : op.getOperands())
    if (auto type = dyn_cast<LdsType>(operand.getType());
        type && !type.getPerWave())
      (isa<LdsStoreOp, CopyToLdsOp, PairTableOp, RingOp>(op) ? accesses.written
                                                             : accesses.read)
          .insert(findAllocation(operand).getSlot().value_or(0));
  for (Region &region : op.getRegions())
    for (Operation &inner : region.getOps()) {
      if (isa<gpu::BarrierOp, VoteOp>(inner))
        break;
      accesses.add(findFirstAccesses(inner));
    }
  return accesses;
}

/// `pending` has the accesses since the last barrier. Gives those at the end.
static Accesses insertBarriers(Block &block, Accesses pending) {
  for (Operation &op : block) {
    // In a loop, the second round has what one iteration leaves to the next.
    Accesses left;
    for (int round = isa<scf::IfOp>(op) ? 1 : 0; round < 2; ++round)
      for (Region &region : op.getRegions().take_front(
               isa<SpecializeOp>(op) ? 0 : op.getNumRegions()))
        for (Block &inner : region)
          left.add(
              insertBarriers(inner, isa<scf::IfOp>(op) ? Accesses() : left));
    // Before a loop, a barrier is passed once, and by every wave.
    Accesses first = findFirstAccesses(op);
    if (pending.conflictsWith(first)) {
      OpBuilder b(&op);
      gpu::BarrierOp::create(b, op.getLoc());
      pending = {};
    }
    if (isa<gpu::BarrierOp, VoteOp>(op))
      pending = {};
    pending.add(op.getNumRegions() == 0 ? first : left);
  }
  return pending;
}

/// The values that may differ between the waves of a workgroup, apart from what
/// their layouts say.
static DenseSet<Value> findWaveDependent(gpu::GPUFuncOp kernel) {
  DenseSet<Value> dependent;
  SmallVector<Value> found;
  kernel.walk([&](Operation *op) {
    if (auto any = dyn_cast<AnyOp>(op);
        isa<WaveIdOp>(op) || (any && any.getPerWave()))
      found.push_back(op->getResult(0));
  });
  while (!found.empty()) {
    Value value = found.pop_back_val();
    if (!dependent.insert(value).second)
      continue;
    for (Operation *user : value.getUsers()) {
      if (isa<VoteOp>(user))
        continue;
      bool yields = user->hasTrait<OpTrait::IsTerminator>();
      if (yields)
        user = user->getParentOp();
      llvm::append_range(found, user->getResults());
      if (auto loop = dyn_cast<scf::ForOp>(user); loop && yields)
        llvm::append_range(found, loop.getRegionIterArgs());
      else if (user != kernel)
        for (Region &region : user->getRegions())
          llvm::append_range(found, region.getArguments());
    }
  }
  return dependent;
}

/// A barrier that only some waves reach would hang the GPU.
static LogicalResult checkUniformity(gpu::GPUFuncOp kernel) {
  DenseSet<Value> dependent = findWaveDependent(kernel);
  auto isDependent = [&](Value value) { return dependent.contains(value); };
  auto check = [&](Operation *barrier) -> WalkResult {
    auto exchange = dyn_cast<ConvertLayoutOp>(barrier);
    if (!isa<gpu::BarrierOp, VoteOp>(barrier) &&
        !(exchange && crossesWaves(exchange)))
      return WalkResult::advance();
    for (Operation *op = barrier->getParentOp(); op != kernel;
         op = op->getParentOp())
      if (llvm::any_of(op->getOperands(), isDependent) ||
          (isa<scf::WhileOp>(op) &&
           isDependent(cast<scf::WhileOp>(op).getConditionOp().getCondition())))
        return emitError(barrier->getLoc())
               << "expected all waves of a workgroup to reach a barrier, but "
               << "it lies in a " << op->getName()
               << " that depends on kvq_tile.wave_id";
    return WalkResult::advance();
  };
  return failure(kernel.walk(check).wasInterrupted());
}

static LogicalResult insertBarriers(gpu::GPUFuncOp kernel) {
  if (failed(checkAllocated(kernel)))
    return failure();
  for (Block &block : kernel.getBody())
    insertBarriers(block, {});
  return checkUniformity(kernel);
}

namespace {
struct InsertBarriersPass : impl::InsertBarriersPassBase<InsertBarriersPass> {
  void runOnOperation() override {
    for (gpu::GPUFuncOp kernel : getOperation().getOps<gpu::GPUFuncOp>())
      if (failed(insertBarriers(kernel)))
        return signalPassFailure();
  }
};
} // namespace

} // namespace mlir::kvq::tile
