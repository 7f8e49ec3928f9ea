// --kvq-specialize-waves

#include "Slice.h"
#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Tile/Transforms/Passes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::kvq::tile {
#define GEN_PASS_DEF_SPECIALIZEWAVESPASS
#include "kvq/Dialect/Tile/Transforms/Passes.h.inc"

static Value findWritten(Operation *op) {
  if (auto copy = dyn_cast<CopyToLdsOp>(op))
    return copy.getBuffer();
  auto store = dyn_cast<LdsStoreOp>(op);
  return store ? store.getBuffer() : nullptr;
}

static bool hasStages(Value buffer) {
  auto allocation = buffer ? buffer.getDefiningOp<LdsAllocOp>() : nullptr;
  return allocation && allocation.getStages();
}

static bool isForProducers(Operation *op) {
  return isa<AwaitCopiesOp, WarmOp, SharedStepsOp>(op) ||
         hasStages(findWritten(op));
}

static bool isForConsumers(Operation *op) {
  return hasOwnEffect(op) && !isForProducers(op);
}

/// The keys are done with first. With few stages, a ring of their own lets the
/// producers go on that much earlier.
static bool holdsKeys(LdsAllocOp buffer) {
  return llvm::any_of(buffer->getUsers(), [](Operation *user) {
    auto product = dyn_cast<LdsMatmulOp>(user);
    return product && !product.getTransposed();
  });
}

/// Enters the ring before the first use of its buffers in `role`'s step, and
/// leaves it after the last.
static void goRound(Value ring, ArrayRef<LdsAllocOp> buffers, Region &role) {
  SmallVector<OpOperand *> uses;
  for (LdsAllocOp buffer : buffers)
    for (OpOperand &use : buffer->getUses())
      if (role.isAncestor(use.getOwner()->getParentRegion()))
        uses.push_back(&use);
  Block *step =
      uses.front()->getOwner()->getParentOfType<scf::ForOp>().getBody();
  auto users = llvm::map_to_vector(uses, [&](OpOperand *use) {
    return step->findAncestorOpInBlock(*use->getOwner());
  });
  auto [first, last] = std::ranges::minmax(
      users, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  // A wait would also wait for the loads before it.
  while (isa_and_present<LdsLoadOp, StageOp>(first->getPrevNode()))
    first = first->getPrevNode();
  TileBuilder b(first->getLoc(), first);
  Value stage = EnterStageOp::create(b, ring);
  DenseMap<Value, Value> ofStage;
  for (OpOperand *use : uses) {
    Value &one = ofStage[use->get()];
    one = one ? one : StageOp::create(b, use->get(), stage);
    use->set(one);
  }
  b.setInsertionPointAfter(last);
  LeaveStageOp::create(b, ring, llvm::any_of(uses, [](OpOperand *use) {
                         return isa<CopyToLdsOp>(use->getOwner());
                       }));
}

/// The branch that weighs a usual step. The second try tests its result.
static Operation *findFirstTry(scf::ForOp steps) {
  for (scf::IfOp branch : steps.getOps<scf::IfOp>())
    if (auto tried = branch.getCondition().getDefiningOp<scf::IfOp>())
      return tried;
  return nullptr;
}

/// A step's scalars then arrive during its first product, not after it. A
/// second try at the step reads them again, as it has no registers to keep
/// them.
static void loadScalarsFirst(scf::ForOp steps) {
  auto products = steps.getOps<LdsMatmulOp>();
  if (products.empty())
    return;
  Operation *first = *products.begin();
  Operation *firstTry = findFirstTry(steps);
  // A scale for each token, and its bias.
  int64_t spareRegisters = 18;
  steps.walk([&](LdsLoadOp load) {
    Operation *place = steps.getBody()->findAncestorOpInBlock(*load);
    bool isFirstTry = place == load || place == firstTry;
    if (!hasStages(load.getBuffer()) || !hasLayout(load.getType()) ||
        !isFirstTry || !first->isBeforeInBlock(place))
      return;
    int64_t registers =
        llvm::divideCeil(layoutOf(load).registerCount() *
                             load.getType().getElementTypeBitWidth(),
                         32);
    if (registers > spareRegisters)
      return;
    spareRegisters -= registers;
    load->moveBefore(first);
  });
}

/// Whether the groups take the same queries, and share out the output's
/// channels.
static bool sharesQueries(Region &work) {
  auto check = [](LdsMatmulOp product) {
    return WalkResult(failure(spread(layoutOf(product).waves, -1).row != 0));
  };
  return work.walk(check).wasInterrupted();
}

/// Where they are shared, another group may still need the last split's.
static void guardQueries(Region &consumers, bool areShared) {
  consumers.walk([&](LdsStoreOp store) {
    if (store.getBuffer().getType().getPerWave())
      return;
    TileBuilder b(store.getLoc(), store);
    if (areShared)
      GroupBarrierOp::create(b, /*all=*/true);
    b.setInsertionPointAfter(store);
    GroupBarrierOp::create(b, areShared);
  });
}

/// A kernel may have been edited.
static LogicalResult checkBuffer(LdsAllocOp buffer, scf::ForOp steps,
                                 bool areShared) {
  auto isInStep = [&](Operation *user) {
    return user->getParentOfType<scf::ForOp>() == steps;
  };
  // Only shared queries have a barrier that lets any wave read any of them.
  auto takesAsQueries = [&](Operation *user) {
    auto product = dyn_cast<LdsMatmulOp>(user);
    return isa<LdsStoreOp>(user) || (areShared && isa<LdsLoadOp>(user)) ||
           (product && product.getLhs() != buffer);
  };
  bool fits = buffer.getStages()
                  ? steps && buffer->getParentOp() == steps &&
                        llvm::all_of(buffer->getUsers(), isInStep)
                  : buffer.getType().getPerWave() ||
                        llvm::all_of(buffer->getUsers(), takesAsQueries);
  if (fits)
    return success();
  return buffer.emitOpError("expected the queries, or a buffer with stages in "
                            "the one loop over steps");
}

static bool isUsedIn(LdsAllocOp buffer, Region &role) {
  return llvm::any_of(buffer->getUsers(), [&](Operation *user) {
    return role.isAncestor(user->getParentRegion());
  });
}

static LogicalResult specialize(gpu::GPUFuncOp kernel, int64_t registers) {
  auto work = dyn_cast_if_present<ForEachSplitOp>(
      kernel.front().getTerminator()->getPrevNode());
  if (!work)
    return kernel.emitOpError(
        "expected kvq_tile.for_each_split at the end of a "
        "kernel with producers");
  SmallVector<LdsAllocOp> buffers;
  scf::ForOp steps;
  work.walk([&](LdsAllocOp op) {
    buffers.push_back(op);
    steps = op.getStages() ? op->getParentOfType<scf::ForOp>() : steps;
  });
  bool areShared = sharesQueries(work.getRegion());
  llvm::MapVector<std::pair<int, uint64_t>, SmallVector<LdsAllocOp>> rings;
  for (LdsAllocOp buffer : buffers) {
    if (failed(checkBuffer(buffer, steps, areShared)))
      return failure();
    if (std::optional<uint64_t> stages = buffer.getStages())
      rings[{*stages <= 2 && holdsKeys(buffer), *stages}].push_back(buffer);
    buffer->moveBefore(work);
  }

  TileBuilder b(work.getLoc(), work);
  auto roles = SpecializeOp::create(b, registers);
  b.createBlock(&roles.getProducers());
  cloneSlice(b, work, isForProducers);
  b.createBlock(&roles.getConsumers());
  cloneSlice(b, work, isForConsumers);
  work.erase();
  if (roles.getProducers()
          .walk([](LdsMatmulOp) { return WalkResult::interrupt(); })
          .wasInterrupted())
    return kernel.emitOpError(
        "expected buffers with stages to hold nothing that "
        "depends on a product");

  // So many channels leave no registers for scalars to wait in.
  if (!areShared)
    roles.getConsumers().walk(loadScalarsFirst);
  guardQueries(roles.getConsumers(), areShared);
  for (auto &[key, members] : rings) {
    for (Region *role : roles.getRegions())
      if (llvm::none_of(members,
                        [&](LdsAllocOp op) { return isUsedIn(op, *role); }))
        return members.front().emitOpError(
            "expected to be both written and read");
    b.setInsertionPointToStart(&kernel.front());
    auto type = LdsType::get(b.getContext(), 2, key.second, b.getI64Type(), {},
                             /*perWave=*/false, /*swizzled=*/false);
    Value ring = RingOp::create(b, LdsAllocOp::create(b, type));
    for (Region *role : roles.getRegions())
      goRound(ring, members, *role);
  }
  return success();
}

namespace {
struct SpecializeWavesPass
    : impl::SpecializeWavesPassBase<SpecializeWavesPass> {
  void runOnOperation() override {
    for (gpu::GPUFuncOp kernel : getOperation().getOps<gpu::GPUFuncOp>())
      if (auto registers = cast_if_present<IntegerAttr>(
              kernel->removeAttr(producersAttrName));
          registers && failed(specialize(kernel, registers.getInt())))
        return signalPassFailure();
  }
};
} // namespace

} // namespace mlir::kvq::tile
