// --kvq-share-steps
//
// A step's *image* is what the producers leave in its stage.

#include "Slice.h"
#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Tile/Transforms/Passes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::kvq::tile {
#define GEN_PASS_DEF_SHARESTEPSPASS
#include "kvq/Dialect/Tile/Transforms/Passes.h.inc"

/// A claim takes about as long as one step.
static constexpr int64_t stepsOfPiece = 4;
static constexpr int64_t lineBytes = 128;

namespace {
class Sharer {
public:
  Sharer(SharedStepsOp op, scf::ForOp steps, int64_t stepTokens)
      : op(op), steps(steps), stepTokens(stepTokens), b(op.getLoc(), steps) {}

  void run();

private:
  using Replacement = function_ref<void(LdsStoreOp, Value offset)>;
  void repeatSteps(Value begin, Value end, Replacement replace,
                   function_ref<bool(Operation *)> isWanted);
  void save(Value keptTokens);
  void restore(Value end);

  SharedStepsOp op;
  scf::ForOp steps;
  int64_t stepTokens;
  TileBuilder b;
  int64_t imageBytes = 0;
};
} // namespace

/// Those that alone fill a stage's buffer. Floats are copied from the cache.
static SmallVector<LdsStoreOp> listImaged(scf::ForOp steps) {
  return llvm::filter_to_vector(steps.getOps<LdsStoreOp>(), [](LdsStoreOp op) {
    auto stage = op.getBuffer().getDefiningOp<StageOp>();
    return stage && stage->hasOneUse() && !stage.getType().getPerWave() &&
           stage.getIndex().getDefiningOp<EnterStageOp>();
  });
}

static int64_t countBytes(LdsStoreOp store) {
  return llvm::alignTo(store.getBuffer().getType().getBytes(), lineBytes);
}

/// Builds the loop again for other tokens, with a replacement for each imaged
/// store, and with only what the wanted ops need.
void Sharer::repeatSteps(Value begin, Value end, Replacement replace,
                         function_ref<bool(Operation *)> isWanted) {
  auto loop = cast<scf::ForOp>(b.clone(*steps));
  loop.setLowerBound(begin);
  loop.setUpperBound(end);
  // A piece is too short to pay for the registers.
  if (loop->removeAttr(streamingAttrName))
    loop->setAttr(looksAheadAttrName, b.getUnitAttr());
  b.setInsertionPointToStart(loop.getBody());
  Value offset =
      b.wideMul(b.div(loop.getInductionVar(), stepTokens), imageBytes);
  offset = b.add(offset, op.getImages());
  for (LdsStoreOp store : listImaged(loop)) {
    b.setInsertionPoint(store);
    replace(store, offset);
    offset = b.add(offset, countBytes(store));
    store.erase();
  }
  b.setInsertionPointAfter(loop);
  cloneSlice(b, loop, isWanted);
  loop.erase();
}

/// A producer has the same rows of every step, so each of the four claims its
/// pieces apart. It then waits only for waves that are running, and so for no
/// workgroup that the chip has yet to start.
void Sharer::save(Value keptTokens) {
  Value pointer = op.getPointer();
  Value saved = b.add(op.getCounters(), groupWaves * sizeof(int32_t));
  int64_t pieceTokens = stepsOfPiece * stepTokens;
  Value pieces = b.ceilDiv(keptTokens, pieceTokens);
  auto claims =
      scf::WhileOp::create(b, TypeRange{b.getI32Type()}, ValueRange());
  b.createBlock(&claims.getBefore());
  Value piece = ClaimOp::create(b, pointer, op.getCounters());
  scf::ConditionOp::create(b, b.less(piece, pieces), piece);

  Block *body = b.createBlock(&claims.getAfter());
  Value begin =
      b.mul(body->addArgument(b.getI32Type(), b.getLoc()), pieceTokens);
  repeatSteps(
      begin, b.min(b.add(begin, pieceTokens), keptTokens),
      [&](LdsStoreOp store, Value offset) {
        SaveImageOp::create(b, store.getValue(), pointer, offset,
                            store.getBuffer().getType());
      },
      llvm::IsaPred<SaveImageOp>);
  SignalOp::create(b, pointer, saved);
  scf::YieldOp::create(b);
  b.setInsertionPointAfter(claims);
  AwaitSignalsOp::create(b, pointer, saved, b.mul(pieces, groupWaves));
}

void Sharer::restore(Value end) {
  repeatSteps(
      steps.getLowerBound(), end,
      [&](LdsStoreOp store, Value offset) {
        Value stage = store.getBuffer().getDefiningOp<StageOp>().getIndex();
        RestoreImageOp::create(b, op.getPointer(), offset, store.getBuffer(),
                               stage.getDefiningOp<EnterStageOp>().getRing());
      },
      hasOwnEffect);
}

void Sharer::run() {
  imageBytes = llvm::sum_of(llvm::map_range(listImaged(steps), countBytes));
  if (imageBytes == 0)
    return;
  Value fit = b.min(b.div(op.getBytes(), imageBytes),
                    b.toI64(b.div(op.getTokens(), stepTokens)));
  Value kept = b.mul(b.resize(fit, b.getI32Type()), stepTokens);
  Value begin = steps.getLowerBound();
  Value end = steps.getUpperBound();
  Value middle = b.min(b.max(kept, begin), end);
  b.when(b.less(begin, middle), [&] {
    save(kept);
    restore(middle);
  });
  steps.setLowerBound(middle);
  // A loop that loads ahead makes its first loads even if it has no steps.
  b.when(b.less(middle, end), [&] {
    steps->moveBefore(b.getInsertionBlock(), b.getInsertionPoint());
  });
}

static LogicalResult shareSteps(SharedStepsOp op) {
  scf::ForOp steps;
  for (Operation *later = op; later && !steps; later = later->getNextNode())
    steps = dyn_cast<scf::ForOp>(later);
  std::optional<APInt> tokens = steps ? steps.getConstantStep() : std::nullopt;
  if (!isProducer(op) || !tokens || !tokens->isStrictlyPositive() ||
      !steps.getInductionVar().getType().isInteger(32) ||
      steps.getNumResults() != 0)
    return op.emitOpError("expected the producers' loop over steps to follow, "
                          "from --kvq-specialize-waves");
  Sharer(op, steps, tokens->getSExtValue()).run();
  op.erase();
  return success();
}

namespace {
struct ShareStepsPass : impl::ShareStepsPassBase<ShareStepsPass> {
  void runOnOperation() override {
    SmallVector<SharedStepsOp> ops;
    getOperation().walk([&](SharedStepsOp op) { ops.push_back(op); });
    for (SharedStepsOp op : ops)
      if (failed(shareSteps(op)))
        return signalPassFailure();
  }
};
} // namespace

} // namespace mlir::kvq::tile
