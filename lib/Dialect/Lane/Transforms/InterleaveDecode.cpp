// --kvq-interleave-decode

#include "kvq/Dialect/Lane/IR/Lane.h"
#include "kvq/Dialect/Lane/Transforms/Passes.h"
#include "kvq/Dialect/Tile/IR/Tile.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/SetVector.h"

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

static void interleaveWithProducts(Block *block) {
  DenseSet<Value> decoded;
  // Decoded rows may pass through LDS on their way, a few at a time.
  bool transposes = !block->getOps<LoadTransposedOp>().empty() &&
                    block->getOps<LdsMmaOp>().empty();
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*block))) {
    if (auto mma = dyn_cast<MmaOp>(op))
      decoded.insert(mma.getLhs());
    if (auto store = dyn_cast<LLVM::StoreOp>(op); store && transposes)
      decoded.insert(store.getValue());
    if (op.getNumResults() != 1 || !decoded.contains(op.getResult(0)) ||
        op.getNumRegions() != 0 || !isPure(&op))
      continue;
    decoded.insert_range(op.getOperands());
    moveToFirstUse(&op);
  }
}

/// Only a pair table is indexed by a dot product, and nothing writes it later.
static bool canMove(Operation *op) {
  auto load = dyn_cast<LLVM::LoadOp>(op);
  auto address = load ? load.getAddr().getDefiningOp<LLVM::GEPOp>() : nullptr;
  return address ? llvm::any_of(address.getDynamicIndices(),
                                [](Value index) {
                                  return index.getDefiningOp<ByteDotOp>();
                                })
                 : op->getNumRegions() == 0 && isPure(op);
}

/// Moves to just before `point` what only the ops from there on need of
/// `values`.
static void sink(ValueRange values, Operation *point) {
  Block *block = point->getBlock();
  DenseSet<Value> needed(llvm::from_range, values);
  Operation *next = nullptr;
  for (Operation *op = point->getPrevNode(); op; op = next) {
    next = op->getPrevNode();
    auto isLater = [&](Operation *user) {
      return !block->findAncestorOpInBlock(*user)->isBeforeInBlock(point);
    };
    if (op->getNumResults() != 1 || !needed.contains(op->getResult(0)) ||
        !canMove(op) || !llvm::all_of(op->getUsers(), isLater))
      continue;
    needed.insert_range(op->getOperands());
    op->moveBefore(point);
    point = op;
  }
}

/// A producer's table reads overlap within a batch of its stores, which its
/// registers limit.
static size_t countBatch(Block *step, size_t stores) {
  constexpr uint32_t fewRegisters = 88;
  constexpr size_t mostAtOnce = 8;
  for (Operation *op = step->getParentOp(); !isa<gpu::GPUModuleOp>(op);
       op = op->getParentOp())
    for (SetRegistersOp set : op->getBlock()->getOps<SetRegistersOp>())
      if (set.getAfter() <= fewRegisters)
        return mostAtOnce / 4;
  return stores <= mostAtOnce ? mostAtOnce : mostAtOnce / 2;
}

static void interleaveWithStores(Block *step) {
  SmallVector<LLVM::StoreOp> stores;
  PublishOp unneeded;
  for (Operation &op : llvm::make_early_inc_range(*step)) {
    if (auto store = dyn_cast<LLVM::StoreOp>(op);
        store && isa<VectorType>(store.getValue().getType()))
      stores.push_back(store);
    if (isa<ArriveOp>(op))
      unneeded = {};
    auto publish = dyn_cast<PublishOp>(op);
    if (!publish)
      continue;
    if (Operation *earlier = std::exchange(unneeded, publish))
      earlier->erase();
    size_t storesInBatch = countBatch(step, stores.size());
    for (size_t end = llvm::alignDown(stores.size(), storesInBatch);
         end > storesInBatch; end -= storesInBatch) {
      Operation *first = stores[end - storesInBatch - 1]->getNextNode();
      SmallVector<Value> operands;
      for (Operation *user = first; user != stores[end - 1];
           user = user->getNextNode())
        llvm::append_range(operands, user->getOperands());
      sink(operands, first);
    }
    stores.clear();
  }
  // Nothing in a loop reads what it saves for other workgroups.
  if (unneeded && unneeded.getGlobal())
    unneeded->moveAfter(step->getParentOp());
  // Packing the next step's scalars would wait for their loads.
  sink(step->getTerminator()->getOperands(), step->getTerminator());
}

/// Moves `load` and the arithmetic on it to just before `point`, unless
/// something needs it earlier.
static bool delay(Operation *load, Operation *point) {
  llvm::SmallSetVector<Operation *, 16> moved;
  moved.insert(load);
  for (Operation *op = load->getNextNode(); op != point;
       op = op->getNextNode()) {
    auto usesMoved = [&](Operation *inner) {
      return WalkResult(
          failure(llvm::any_of(inner->getOperands(), [&](Value operand) {
            return moved.contains(operand.getDefiningOp());
          })));
    };
    if (!op->walk(usesMoved).wasInterrupted())
      continue;
    if (op->getNumRegions() != 0 || !isPure(op))
      return false;
    moved.insert(op);
  }
  for (Operation *op : moved)
    op->moveBefore(point);
  return true;
}

static void delayAll(ArrayRef<Operation *> loads, Operation *point) {
  OpBuilder b(point);
  // Without this, ptxas moves them on to their first use.
  if (llvm::count_if(loads,
                     [&](Operation *load) { return delay(load, point); }) != 0)
    SyncOp::create(b, point->getLoc());
}

/// Halfway through a run of a group's products, the codes that they have used
/// up leave registers for the loads that only later ones need. A long run has
/// the fewest to spare, so some of its loads wait longer if L2 has been warmed.
static void loadAmongProducts(Block *step) {
  if (step->getOps<LdsMmaOp>().empty())
    return;
  constexpr size_t longRun = 8;
  bool isWarmed = step->walk([](WarmOp) { return WalkResult::interrupt(); })
                      .wasInterrupted();
  SmallVector<Operation *> loads;
  SmallVector<Operation *> products;
  for (Operation &op : *step) {
    auto load = dyn_cast<LLVM::LoadOp>(op);
    if (load && products.empty() &&
        load.getAddr().getType().getAddressSpace() == tile::globalAddressSpace)
      loads.push_back(load);
    if (isa<LdsMmaOp>(op))
      products.push_back(&op);
    if (!isa<gpu::BarrierOp, VoteOp, scf::YieldOp>(op))
      continue;
    if (size_t count = products.size(); count > 2) {
      size_t late = isWarmed && count >= longRun ? 3 * loads.size() / 8 : 0;
      delayAll(ArrayRef(loads).drop_back(late), products[count / 2]);
      delayAll(ArrayRef(loads).take_back(late), products[3 * count / 4]);
    }
    loads.clear();
    products.clear();
  }
}

static void interleave(Block *block) {
  if (!block->mightHaveTerminator())
    return;
  if (!block->getOps<MmaOp>().empty())
    interleaveWithProducts(block);
  // A group's product waits for its end, and only then frees its operand.
  auto products = llvm::to_vector(block->getOps<LdsMmaOp>());
  for (LdsMmaOp product : llvm::reverse(products))
    if (product.getBlocks())
      sink(product.getRhs(), product);
  loadAmongProducts(block);
  if (llvm::any_of(*block,
                   [](Operation &op) {
                     auto publish = dyn_cast<PublishOp>(op);
                     return isa<ArriveOp>(op) ||
                            (publish && publish.getGlobal());
                   }) &&
      isa<scf::ForOp>(block->getParentOp()))
    interleaveWithStores(block);
}

namespace {
struct InterleaveDecodePass
    : impl::InterleaveDecodePassBase<InterleaveDecodePass> {
  void runOnOperation() override { getOperation().walk(interleave); }
};
} // namespace

} // namespace mlir::kvq::lane
