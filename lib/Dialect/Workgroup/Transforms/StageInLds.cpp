// --kvq-stage-in-lds

#include "CombineWaves.h"
#include "QueryScalars.h"
#include "Staging.h"
#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Workgroup/IR/Sweep.h"
#include "kvq/Dialect/Workgroup/Transforms/Passes.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Transforms/RegionUtils.h"

namespace mlir::kvq::wg {
#define GEN_PASS_DEF_STAGEINLDSPASS
#include "kvq/Dialect/Workgroup/Transforms/Passes.h.inc"

/// All waves fill a table together, so that comes before their work differs.
static void buildPairTables(KernelOp kernel) {
  TileBuilder b(kernel.getLoc(), kernel.getGrid());
  DenseMap<Attribute, Value> byLevels;
  kernel.getGrid()->walk([&](DecodeOp decode) {
    if (decode.getDecoder() != Decoder::PairLut || decode.getTable())
      return;
    Value &table = byLevels[decode.getLevelsAttr()];
    if (!table) {
      LdsType type =
          getPairTableType(b.getContext(), std::ssize(decode.getLevels()));
      table = PairTableOp::create(b, decode.getLevels(),
                                  LdsAllocOp::create(b, type));
    }
    decode.getTableMutable().assign(table);
  });
}

/// Not all waves take a branch, so a tile from outside it is written before it.
static Value stageOnce(ConvertLayoutOp op, Value &buffer) {
  TileBuilder b(op.getLoc(),
                op.getSource().getParentBlock()->findAncestorOpInBlock(*op));
  return buffer = buffer ? buffer : stageForWaves(b, op);
}

/// Once in a split, an exchange in rounds is quick enough, and takes less LDS.
static void moveBetweenWaves(ForEachSplitOp splits) {
  DenseMap<std::pair<Value, Type>, Value> staged;
  splits.walk([&](ConvertLayoutOp op) {
    auto steps = op->getParentOfType<scf::ForOp>();
    if (!steps)
      return;
    if (crossesWaves(op) && steps.isDefinedOutsideOfLoop(op.getSource()))
      return op->moveBefore(steps);
    TileBuilder b(op.getLoc(), op);
    Value buffer;
    // A tile that has just come through LDS is still there.
    if (auto load = op.getSource().getDefiningOp<LdsLoadOp>();
        load && !load.getBuffer().getType().getPerWave() &&
        llvm::count_if(load.getBuffer().getUsers(),
                       llvm::IsaPred<LdsStoreOp>) == 1)
      buffer = load.getBuffer();
    else if (crossesWaves(op))
      buffer = stageOnce(op, staged[{op.getSource(), op.getType()}]);
    if (!buffer)
      return;
    op.replaceAllUsesWith(
        LdsLoadOp::create(b, op.getType(), buffer).getResult());
    op.erase();
  });
}

/// Codes that only change waves leave their registers before the next step's
/// arrive. They are read between the step's two barriers, so that its second
/// keeps them from the next step's. Where registers are too few to load ahead,
/// that is once the weights have left theirs.
static void exchangeCodesEarly(LdsStoreOp store, const Sweep &sweep) {
  Operation *buffer = store.getBuffer().getDefiningOp();
  if (!store.getValue().getDefiningOp<LoadSectionOp>())
    return;
  store->moveAfter(store.getValue().getDefiningOp());
  buffer->moveBefore(store);
  bool awaitsWeights =
      sweep.multipliesAsGroup() && !sweep.schedule.getLoadAhead();
  auto comesBeforeRead = [&](Operation *op) {
    if (auto weights = dyn_cast<LdsStoreOp>(op); awaitsWeights)
      return weights && llvm::any_of(weights.getBuffer().getUsers(),
                                     llvm::IsaPred<GroupMatmulOp>);
    auto load = dyn_cast<LdsLoadOp>(op);
    return isa<VoteOp>(op) ||
           (load && !load.getBuffer().getType().getPerWave());
  };
  Operation *first = store;
  while (first && !comesBeforeRead(first))
    first = first->getNextNode();
  for (Operation *user : llvm::to_vector(buffer->getUsers()))
    if (first && isa<LdsLoadOp>(user) && user != first)
      user->moveAfter(first);
}

/// What the waves exchange apart from the weights needs no barrier of its own,
/// if it is stored before their vote.
static void storeBeforeVote(VoteOp vote) {
  IRRewriter rewriter(vote);
  for (auto store : llvm::to_vector(vote->getBlock()->getOps<LdsStoreOp>())) {
    // This moves no read of LDS, such as the shift's.
    if (store->isBeforeInBlock(vote) ||
        failed(moveValueDefinitions(rewriter, store.getValue(), vote)))
      continue;
    if (Operation *buffer = store.getBuffer().getDefiningOp();
        vote->getBlock() == buffer->getBlock() && vote->isBeforeInBlock(buffer))
      buffer->moveBefore(vote);
    store->moveBefore(vote);
  }
}

/// The queries are the right operands that come from outside a step's loop.
static bool isQueries(Value rhs, Operation *product) {
  auto loop = product->getParentOfType<scf::ForOp>();
  return loop && loop.isDefinedOutsideOfLoop(rhs) && hasLayout(rhs.getType());
}

/// As the waves hold them that prepared them.
static Value findPrepared(Value queries) {
  auto exchange = queries.getDefiningOp<ConvertLayoutOp>();
  return exchange && crossesWaves(exchange) ? exchange.getSource() : queries;
}

/// Neighbouring producers load neighbouring codes, and so decode channels that
/// lie far apart. In this order those share a swizzled row, and so no bank.
static SmallVector<unsigned> orderChannels(Value rows, int64_t channelWaves) {
  int64_t width = getElementTypeOrSelf(rows).getIntOrFloatBitWidth() / 8;
  const Layout &writer = layoutOf(rows);
  int64_t channels = writer.extent(Axis::Column);
  SmallVector<unsigned> ofLanes;
  for (Bit bit :
       ArrayRef(writer.lanes)
           .take_front(llvm::Log2_64(swizzledRowBytes / widestAccess)))
    if (bit.axis == Axis::Column && width << bit.position >= widestAccess &&
        1 << bit.position < channels / channelWaves)
      ofLanes.push_back(bit.position);
  auto order = llvm::filter_to_vector(
      llvm::seq(llvm::Log2_64(channels)), [&](unsigned position) {
        return !llvm::is_contained(ofLanes, position);
      });
  int64_t inRow = std::min(channels, swizzledRowBytes / width);
  order.insert(order.begin() + llvm::Log2_64(inRow) - ofLanes.size(),
               ofLanes.begin(), ofLanes.end());
  return order;
}

/// The queries go to LDS too. In registers they would take a quarter of a
/// lane's, and ptxas 12.8 to 13.0 then overwrites them with the weights.
static void stageOperands(ForEachSplitOp splits, const Sweep &sweep) {
  DenseMap<std::pair<Value, Type>, Value> buffers;
  splits.walk([&](MatmulOp op) {
    if (!findMatrixInstruction(op.getInstruction())->readsLds ||
        !hasLayout(op.getType()))
      return;
    auto transpose = op.getLhs().getDefiningOp<TransposeOp>();
    Value rows = transpose ? transpose.getSource() : op.getLhs();
    bool areValues = llvm::any_of(rows.getUsers(), llvm::IsaPred<TransposeOp>);
    SmallVector<unsigned> channels =
        orderChannels(rows, areValues ? sweep.channelWaves() : 1);
    auto bufferOf = [&](Value tile, Axis inner, int64_t columns,
                        int64_t together) {
      LdsType type =
          getOperandType(shapeOf(tile).rows, columns,
                         getElementTypeOrSelf(tile), inner, together, channels);
      TileBuilder b(tile.getLoc(), tile.getContext());
      b.setInsertionPointAfterValue(tile);
      Value &buffer = buffers[{tile, type}];
      return buffer = buffer ? buffer : store(b, tile, type);
    };
    Value lhs =
        bufferOf(rows, Axis::Column, shapeOf(rows).columns, shapeOf(rows).rows);
    Value rhs = op.getRhs();
    if (int64_t ofWave = sweep.instruction->n(); isQueries(rhs, op))
      rhs = bufferOf(findPrepared(rhs), Axis::Row, ofWave * sweep.queryWaves(),
                     ofWave * groupWaves);
    TileBuilder b(op.getLoc(), op);
    op.replaceAllUsesWith(LdsMatmulOp::create(b, op.getInstruction(), lhs, rhs,
                                              op.getAddend(),
                                              transpose != nullptr)
                              .getResult());
    op.erase();
  });
}

/// The queries and the weights are few, and all waves need all of them.
static void multiplyAsGroup(ForEachSplitOp splits) {
  DenseMap<std::pair<Value, Type>, Value> buffers;
  splits.walk([&](MatmulOp op) {
    if (!hasLayout(op.getType()) || layoutOf(op).waves.empty())
      return;
    Value rhs = findPrepared(op.getRhs());
    const Bits &registers = layoutOf(rhs).registers;
    int64_t columns = op.getColumns().value_or(shapeOf(rhs).columns);
    // Each wave stores all of its queries, or none.
    if (int64_t ofWaves = spread(layoutOf(rhs).waves, -1).column)
      columns = llvm::alignTo(columns, ofWaves & -ofWaves);
    LdsType type = getBlockedType(
        layoutOf(op.getLhs()), columns, getElementTypeOrSelf(rhs),
        registers.empty() ? Axis::Row : registers.front().axis);
    TileBuilder b(op.getLoc(), op.getContext());
    b.setInsertionPointAfterValue(rhs);
    Value &buffer = buffers[{rhs, type}];
    buffer = buffer ? buffer : store(b, rhs, type);
    b.setInsertionPoint(op);
    op.replaceAllUsesWith(GroupMatmulOp::create(b, op.getInstruction(),
                                                op.getLhs(), buffer,
                                                op.getAddend())
                              .getResult());
    Operation *exchange = op.getRhs().getDefiningOp<ConvertLayoutOp>();
    op.erase();
    if (exchange && exchange->use_empty())
      exchange->erase();
  });
}

/// What a step stores comes from the producers.
static void addStages(ForEachSplitOp splits, const Sweep &sweep) {
  splits.walk([&](LdsAllocOp op) {
    if (op->getParentOfType<scf::ForOp>() && !op.getType().getPerWave())
      op.setStages(sweep.schedule.getStages());
  });
}

/// Those that only a rare branch takes are not worth a register where LDS is
/// ample.
static void keepQueriesInLds(ForEachSplitOp splits, const Sweep &sweep) {
  splits.walk([&](MatmulOp product) {
    Value queries = product.getRhs();
    bool isRare = isa<scf::IfOp>(product->getParentOp()) &&
                  sweep.target->maxLdsBytesOnRequest != 0;
    if (!isQueries(queries, product) ||
        !(isRare || sweep.schedule.getQueryInLds()))
      return;
    TileBuilder b(product.getLoc(), product.getContext());
    b.setInsertionPointAfterValue(queries);
    const Layout &layout = layoutOf(queries);
    int64_t columns = layout.extent(Axis::Column);
    if (IntegerAttr used = product.getColumnsAttr())
      columns = std::min(columns, used.getInt());
    Value prepared = findPrepared(queries);
    Value buffer =
        stage(b, prepared, layout, columns, /*perWave=*/prepared == queries);
    b.setInsertionPoint(product);
    product.getRhsMutable().assign(
        LdsLoadOp::create(b, queries.getType(), buffer));
  });
}

/// The codes leave their registers before the next step's arrive.
static void stageFp4Codes(ScaledSumsOp op) {
  Value codes = op.getCodes();
  if (!hasLayout(codes.getType()))
    return;
  TileBuilder b(op.getLoc(), op.getContext());
  b.setInsertionPointAfterValue(codes);
  op.getCodesMutable().assign(stageRows(b, codes, op.getAddressed()));
}

/// A team's values then lie in LDS as they do in memory, by token.
static void convertBeforeTransposing(ConvertLayoutOp op) {
  auto transpose = op.getSource().getDefiningOp<TransposeOp>();
  if (!transpose || !transpose.getSource().getDefiningOp<DecodeOp>())
    return;
  TileBuilder b(op.getLoc(), op);
  op.replaceAllUsesWith(
      b.transpose(b.convert(transpose.getSource(), layoutOf(op).transposed())));
  op.erase();
  if (transpose->use_empty())
    transpose.erase();
}

static void stageSteps(ForEachSplitOp splits) {
  Sweep sweep = Sweep::around(splits);
  if (sweep.sharesOutTokens())
    combineWaves(splits, sweep);
  if (sweep.multipliesAsGroup())
    multiplyAsGroup(splits);
  if (sweep.keepsScalarsInLds())
    splits.walk(keepQueryScalarsInLds);
  if (sweep.stagesSteps() && !sweep.hasProducers())
    splits.walk(convertBeforeTransposing);
  moveBetweenWaves(splits);
  if (sweep.multipliesAsGroup() || sweep.hasProducers())
    splits.walk(keepRareScalarsInLds);
  splits.walk(stageFp4Codes);
  splits.walk(storeBeforeVote);
  if (sweep.sharesOutTokens())
    splits.walk([&](LdsStoreOp store) { exchangeCodesEarly(store, sweep); });
  if (sweep.hasProducers()) {
    stageOperands(splits, sweep);
    addStages(splits, sweep);
  }
  keepQueriesInLds(splits, sweep);
}

namespace {
struct StageInLdsPass : impl::StageInLdsPassBase<StageInLdsPass> {
  void runOnOperation() override {
    for (KernelOp kernel : getOperation().getOps<KernelOp>()) {
      if (failed(expectExpanded(kernel)))
        return signalPassFailure();
      buildPairTables(kernel);
      if (auto splits = dyn_cast<ForEachSplitOp>(kernel.getGrid()))
        stageSteps(splits);
    }
  }
};
} // namespace

} // namespace mlir::kvq::wg
