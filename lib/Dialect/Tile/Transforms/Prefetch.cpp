// --kvq-prefetch

#include "kvq/Dialect/Tile/IR/Tile.h"
#include "kvq/Dialect/Tile/Transforms/Passes.h"
#include "kvq/Support/ArithBuilder.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/RegionUtils.h"

namespace mlir::kvq::tile {
#define GEN_PASS_DEF_PREFETCHPASS
#include "kvq/Dialect/Tile/Transforms/Passes.h.inc"

using OpSet = llvm::SmallPtrSet<Operation *, 32>;

/// Adds the ops of the loop that `op` needs, and `op`. Fails when they cannot
/// run early.
static bool collectSlice(Operation *op, scf::ForOp loop, OpSet &slice) {
  if (!slice.insert(op).second)
    return true;
  return op->getNumRegions() == 0 &&
         !isa<LdsLoadOp, ReadRowsOp, LdsMatmulOp, GroupMatmulOp, EnterStageOp>(
             op) &&
         llvm::all_of(op->getOperands(), [&](Value operand) {
           if (loop.isDefinedOutsideOfLoop(operand) ||
               operand == loop.getInductionVar())
             return true;
           Operation *producer = operand.getDefiningOp();
           return producer && collectSlice(producer, loop, slice);
         });
}

/// The last product of the scores or, where only some waves multiply, the
/// last op before their barrier. A wait for copies would wait for loads too.
static Operation *findEndOfDecoding(Block *step) {
  Operation *barrier = nullptr;
  Operation *product = nullptr;
  for (Operation &op : *step) {
    if (product && isa<SoftmaxStepOp, AnyOp>(op))
      break;
    if (isa<MatmulOp, GroupMatmulOp, ScaledMatmulOp>(op))
      product = &op;
    if (isa<gpu::BarrierOp>(op))
      barrier = &op;
  }
  if (product || !barrier)
    return product;
  Operation *before = barrier->getPrevNode();
  return before && !isa<AwaitCopiesOp>(before) ? before : barrier;
}

/// The op by which `op`'s result changes lanes at once. Null if it does not.
static Operation *findExchange(Operation *op) {
  if (!op->hasOneUse())
    return nullptr;
  Operation *user = *op->user_begin();
  if (isa<TransposeOp>(user))
    return findExchange(user);
  auto exchange = dyn_cast<ConvertLayoutOp>(user);
  return exchange && layoutOf(exchange).lanes !=
                         layoutOf(exchange.getSource()).lanes
             ? user
             : nullptr;
}

/// By then the first load's old value, and the larger tile decoded from it, are
/// dead, so the new ones find free registers. The loads stay together because
/// they share cache lines.
static void moveAfterDecoding(ValueRange loads, scf::ForOp loop) {
  Operation *end = findEndOfDecoding(loop.getBody());
  if (!end)
    return;
  for (bool trailing : {true, false})
    for (Value value : llvm::reverse(loads))
      if (auto load = value.getDefiningOp<LoadOp>();
          load && load->hasOneUse() && load.getTrailing() == trailing)
        load->moveAfter(end);
  // Codes that change lanes leave their registers first, or the new ones would
  // have to wait in others and be copied.
  for (Value old : loop.getRegionIterArgs().take_back(loads.size()))
    for (Operation *user : old.getUsers())
      if (isa<ConvertLayoutOp>(user) && user->getBlock() == loop.getBody() &&
          end->isBeforeInBlock(user))
        user->moveAfter(end);
  // So do codes that are decoded before they change lanes.
  for (auto [value, old] :
       llvm::zip(loads, loop.getRegionIterArgs().take_back(loads.size())))
    for (Operation *user : old.getUsers())
      if (Operation *exchange = findExchange(user);
          exchange && isa<DecodeOp>(user) && value.hasOneUse() &&
          value.getDefiningOp<LoadOp>() &&
          exchange->getBlock() == loop.getBody() &&
          end->isBeforeInBlock(exchange))
        value.getDefiningOp()->moveAfter(exchange);
}

/// A producer has few registers, and a load waits until its last value's are
/// free. A large one waits until the decoded tile's are free too.
static void moveAfterHandOver(ValueRange loads, scf::ForOp loop) {
  Block *body = loop.getBody();
  for (auto [value, old] :
       llvm::zip(loads, loop.getRegionIterArgs().take_back(loads.size()))) {
    auto load = value.getDefiningOp<LoadOp>();
    // Scalars take few.
    if (!load || !load->hasOneUse() || !hasLayout(load.getType()) ||
        layoutOf(load).columnRun() == 1)
      continue;
    Operation *last = load;
    for (Operation *user : old.getUsers())
      if (user = body->findAncestorOpInBlock(*user);
          last->isBeforeInBlock(user))
        last = user;
    constexpr int64_t bitsOfEightRegisters = 256;
    bool isLarge = layoutOf(load).registerCount() *
                       load.getType().getElementTypeBitWidth() >
                   bitsOfEightRegisters;
    while (last && isLarge && !isa<LeaveStageOp>(last) &&
           !isa_and_present<DecodeOp>(last->getNextNode()))
      last = last->getNextNode();
    if (last)
      load->moveAfter(last);
  }
}

/// The new value can then take the old one's register.
static void moveAfterLastUse(ValueRange reads, scf::ForOp loop) {
  for (auto [value, old] :
       llvm::zip(reads, loop.getRegionIterArgs().take_back(reads.size())))
    if (auto read = value.getDefiningOp<ReadOp>(); read && read->hasOneUse())
      for (Operation *user : old.getUsers())
        if (user->getBlock() == read->getBlock() && read->isBeforeInBlock(user))
          read->moveAfter(user);
}

/// Whether `op` loads scalars, or codes that a step first hands to other waves.
/// Two groups have no registers for a column that only their softmax needs.
static bool isNeededAtOnce(Operation *op) {
  auto load = dyn_cast<LoadOp>(op);
  if (!load || !hasLayout(load.getType()))
    return false;
  const Layout &layout = layoutOf(load);
  if (layout.extent(Axis::Column) == 1)
    return 1 << layout.waves.size() <= groupWaves;
  return layout.columnRun() == 1 ||
         llvm::any_of(load->getUsers(), llvm::IsaPred<LdsStoreOp>);
}

/// Producers with too few registers to load ahead hold only the codes that they
/// are decoding.
static void loadLast(Value codes, Operation *user) {
  Operation *op = codes.getDefiningOp();
  if (!isa_and_present<LoadOp, RealignOp, KeepRowsOp>(op) || !op->hasOneUse() ||
      op->getBlock() != user->getBlock())
    return;
  op->moveBefore(user);
  for (Value operand : op->getOperands())
    loadLast(operand, op);
}

/// With no registers to spare for a whole step, loads take those that the
/// scores have left.
static void moveToLastProduct(ValueRange loads, scf::ForOp loop) {
  Operation *last = llvm::to_vector(loop.getOps<GroupMatmulOp>()).back();
  for (Value load : loads)
    load.getDefiningOp()->moveBefore(last);
}

static SmallVector<Operation *> listInOrder(scf::ForOp loop, const OpSet &ops) {
  SmallVector<Operation *> list;
  for (Operation &op : *loop.getBody())
    if (ops.contains(&op))
      list.push_back(&op);
  return list;
}

static IRMapping cloneForStep(OpBuilder &b, scf::ForOp loop,
                              ArrayRef<Operation *> slice, Value step) {
  IRMapping mapping;
  mapping.map(loop.getInductionVar(), step);
  for (Operation *op : slice)
    b.clone(*op, mapping);
  return mapping;
}

/// The step after this one, and whether there is one. The last repeats itself.
static std::pair<Value, Value> findNextStep(ArithBuilder &b, scf::ForOp loop) {
  Value next = b.add(loop.getInductionVar(), loop.getStep());
  Value exists = b.less(next, loop.getUpperBound());
  return {b.select(exists, next, loop.getInductionVar()), exists};
}

static void eraseDead(ArrayRef<Operation *> slice) {
  for (Operation *op : llvm::reverse(slice))
    if (isOpTriviallyDead(op))
      op->erase();
}

/// A barrier that only waited for the readers of a copy's buffer is then of no
/// use, if the next follows with no access to LDS between.
static void eraseRepeatedBarriers(Block *step) {
  Operation *unused = nullptr;
  for (Operation &op : *step) {
    if (isa<gpu::BarrierOp>(op)) {
      if (unused)
        unused->erase();
      unused = &op;
    } else if (!isa<AwaitCopiesOp, LdsAllocOp, LoadOp, GatherOp, ReadOp>(op) &&
               !isMemoryEffectFree(&op)) {
      unused = nullptr;
    }
  }
}

/// The copy starts behind the step's last barrier, which would wait for it. By
/// then no wave reads the other stage.
static void copyOneStepEarly(scf::ForOp loop, CopyToLdsOp copy) {
  auto buffer = copy.getBuffer().getDefiningOp<LdsAllocOp>();
  auto barriers = llvm::to_vector(loop.getOps<gpu::BarrierOp>());
  OpSet needed;
  if (!buffer || buffer.getStages() != 2 || barriers.empty() ||
      buffer->getBlock() != loop.getBody() || !collectSlice(copy, loop, needed))
    return;
  needed.erase(copy);
  needed.erase(buffer);
  buffer->moveBefore(loop);
  SmallVector<Operation *> slice = listInOrder(loop, needed);
  ArithBuilder b(loop.getLoc(), loop);
  auto stageOf = [&](Value step) -> Value {
    return StageOp::create(b, buffer, b.rem(b.div(step, loop.getStep()), 2));
  };
  b.setInsertionPointToStart(loop.getBody());
  Value own = stageOf(loop.getInductionVar());
  buffer.getResult().replaceAllUsesExcept(own, own.getDefiningOp());
  auto copyFor = [&](Value step, Value exists) {
    IRMapping mapping = cloneForStep(b, loop, slice, step);
    mapping.map(own, stageOf(step));
    b.when(exists, [&] { b.clone(*copy, mapping); });
  };

  b.setInsertionPoint(loop);
  // The last split may still have readers.
  if (loop->getBlock()->getOps<StageOp>().empty())
    gpu::BarrierOp::create(b);
  copyFor(loop.getLowerBound(),
          b.less(loop.getLowerBound(), loop.getUpperBound()));
  b.setInsertionPointAfter(barriers.back());
  auto [next, exists] = findNextStep(b, loop);
  copyFor(next, exists);
  copy.erase();
  eraseDead(slice);
  eraseRepeatedBarriers(loop.getBody());
}

/// Moves later reads up to the end of the scores, when the keys' registers are
/// free, so that the next copy can start there. Gives the last read.
static Operation *readEarly(scf::ForOp loop, ArrayRef<ReadRowsOp> reads) {
  Operation *end = findEndOfDecoding(loop.getBody());
  Operation *last = reads.front();
  for (ReadRowsOp read : reads) {
    if ((!end || end->isBeforeInBlock(read)) && read != last &&
        loop.isDefinedOutsideOfLoop(read.getShifts()))
      read->moveAfter(end && last->isBeforeInBlock(end) ? end : last);
    last = last->isBeforeInBlock(read) ? read : last;
  }
  return last;
}

/// One buffer is enough, as the next rows are asked for only when these have
/// gone to registers.
static void copyOneStepEarly(scf::ForOp loop, CopyRowsOp copy) {
  auto buffer = copy.getBuffer().getDefiningOp<LdsAllocOp>();
  auto reads =
      llvm::filter_to_vector(loop.getOps<ReadRowsOp>(), [&](ReadRowsOp read) {
        return read.getBuffer() == copy.getBuffer();
      });
  OpSet needed;
  if (!buffer || reads.empty() ||
      !buffer->getResult(0).hasNUses(reads.size() + 1) ||
      !collectSlice(copy, loop, needed))
    return;
  needed.erase(copy);
  if (needed.erase(buffer))
    buffer->moveBefore(loop);
  SmallVector<Operation *> slice = listInOrder(loop, needed);
  ArithBuilder b(loop.getLoc(), loop);
  IRMapping first = cloneForStep(b, loop, slice, loop.getLowerBound());
  b.clone(*copy, first);
  b.setInsertionPointAfter(readEarly(loop, reads));
  auto [next, exists] = findNextStep(b, loop);
  IRMapping ahead = cloneForStep(b, loop, slice, next);
  b.when(exists, [&] { b.clone(*copy, ahead); });
  copy.erase();
  eraseDead(slice);
}

/// Makes the loop carry the result of each wanted access from the step before.
static scf::ForOp
runOneStepEarly(scf::ForOp loop, function_ref<bool(Operation *)> isWanted,
                function_ref<void(ValueRange, scf::ForOp)> place) {
  SmallVector<Value> accessed;
  OpSet needed;
  for (Operation &op : *loop.getBody())
    if (OpSet slice; isWanted(&op) && collectSlice(&op, loop, slice)) {
      accessed.push_back(op.getResult(0));
      needed.insert_range(slice);
    }
  if (accessed.empty())
    return loop;
  SmallVector<Operation *> slice = listInOrder(loop, needed);

  ArithBuilder b(loop.getLoc(), loop);
  auto accessAt = [&](Value step) {
    IRMapping mapping = cloneForStep(b, loop, slice, step);
    return llvm::map_to_vector(
        accessed, [&](Value value) { return mapping.lookup(value); });
  };
  SmallVector<Value> first = accessAt(loop.getLowerBound());
  b.setInsertionPointToStart(loop.getBody());
  SmallVector<Value> ahead = accessAt(findNextStep(b, loop).first);

  IRRewriter rewriter(loop);
  auto longer = cast<scf::ForOp>(*loop.replaceWithAdditionalYields(
      rewriter, first, /*replaceInitOperandUsesInLoop=*/false,
      [&](OpBuilder &, Location, ArrayRef<BlockArgument> carried) {
        for (auto [value, argument] : llvm::zip(accessed, carried))
          value.replaceAllUsesWith(argument);
        return ahead;
      }));
  place(ahead, longer);
  eraseDead(slice);
  return longer;
}

/// As far as the global memory goes that its loads read.
static bool onlyReads(scf::ForOp loop) {
  auto check = [](Operation *op) {
    auto effects = getEffectsRecursively(op);
    bool isHarmless =
        isa<WarmOp, SaveImageOp, gpu::BarrierOp>(op) ||
        op->hasTrait<OpTrait::HasRecursiveMemoryEffects>() ||
        (effects && llvm::all_of(*effects, [](const auto &instance) {
           return isa<MemoryEffects::Read>(instance.getEffect()) ||
                  instance.getResource() == LdsResource::get();
         }));
    return WalkResult(success(isHarmless));
  };
  return !loop.getBody()->walk(check).wasInterrupted();
}

namespace {
struct PrefetchPass : impl::PrefetchPassBase<PrefetchPass> {
  void runOnOperation() override {
    getOperation().walk([](scf::ForOp loop) {
      bool streams = loop->hasAttr(streamingAttrName);
      if (!(streams || loop->hasAttr(looksAheadAttrName)) || !onlyReads(loop))
        return;
      loop->removeAttr(streams ? streamingAttrName : looksAheadAttrName);
      for (CopyToLdsOp copy : llvm::to_vector(loop.getOps<CopyToLdsOp>()))
        if (!isProducer(copy))
          copyOneStepEarly(loop, copy);
      for (CopyRowsOp copy : llvm::to_vector(loop.getOps<CopyRowsOp>()))
        copyOneStepEarly(loop, copy);
      if (streams)
        loop = runOneStepEarly(loop, llvm::IsaPred<LoadOp>,
                               isProducer(loop) ? moveAfterHandOver
                                                : moveAfterDecoding);
      else if (isProducer(loop))
        for (DecodeOp decode : loop.getOps<DecodeOp>())
          loadLast(decode.getCodes(), decode);
      else if (!loop.getOps<GroupMatmulOp>().empty())
        loop = runOneStepEarly(loop, isNeededAtOnce, moveToLastProduct);
      runOneStepEarly(loop, llvm::IsaPred<ReadOp, GatherOp>, moveAfterLastUse);
    });
  }
};
} // namespace

} // namespace mlir::kvq::tile
