// Attention as split-KV flash attention: a kernel for each sweep, and a merge.

#include "TurningMean.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/IRMapping.h"

#include <numbers>

namespace mlir::kvq::wg {

/// Above this soft cap, tanh's usual formula would cost a logit over 1e-4.
static constexpr double largestUsualCap = 256;

static Value describeBatch(KernelOutliner &b, PagedAttentionOp op) {
  Batch batch(op);
  auto tensors = llvm::map_to_vector(
      ArrayRef<Value>{batch.query, batch.cache, batch.blockTable, batch.seqLens,
                      batch.queryStartLoc, batch.chunkKey, batch.chunkValue,
                      batch.ropeTable, batch.rawCache, batch.rawSlots},
      [&](Value ofOp) { return b.tensor(ofOp); });
  return BatchOp::create(
      b, tensors[0], tensors[1], tensors[2], tensors[3], tensors[4], tensors[5],
      tensors[6], tensors[7], tensors[8], tensors[9], op.getMaxQueryLenAttr(),
      op.getWindowAttr(),
      batch.lookahead != 0 ? b.getI64IntegerAttr(batch.lookahead) : nullptr,
      batch.lowering, batch.schedules);
}

/// The operands from which `merge` makes the op's results.
static std::array<Value, 3> describeResults(KernelOutliner &b,
                                            PagedAttentionOp op) {
  auto ifUsed = [&](Value result) {
    return result && !result.use_empty() ? b.tensor(result) : Value();
  };
  return {b.tensor(op.getSinks()), ifUsed(op.getOutput()), ifUsed(op.getLse())};
}

namespace {
/// The body of a sweep's `for_each_split`.
class SweepOutliner {
public:
  SweepOutliner(KernelOutliner &b, PagedAttentionOp op, const Sweep &sweep)
      : b(b), op(op), sweep(sweep),
        parameters(op, sweep.readsCache() ? ValueRange(op.getParameters())
                                          : ValueRange()) {}

  void attend(ForEachSplitOp splits);

private:
  /// If not, a constant that is added to them all moves only their mass.
  bool mapsLogits() { return op.getSoftCapAttr() || op.getScore(); }
  /// The side that stores a part of the keys.
  Side sideOf(size_t part) { return sweep.origin(Side::Key, part).first; }
  SmallVector<Value> loadQueries();
  SmallVector<Value> prepareQueries(SmallVector<Value> parts);
  Value restoreOutput(FinishOp finish);
  Value applyScale(Value tile, Side side, const RowPart &part);
  Value loadCodes(Value tokens, Side side, size_t part);
  MapLogitsOp mapLogits(Value logits, Value tokens, ValueRange captures = {});
  Value applySoftCap(Value logits, Value tokens, double cap);
  Value addStep(Value state, Value tokens, ValueRange queryParts);

  KernelOutliner &b;
  PagedAttentionOp op;
  const Sweep &sweep;
  /// Raw tokens have none.
  Parameters parameters;
  Value queries;
  /// A column with each query's logit for the keys' mean. Null for no mean.
  Value meanLogits;
};
} // namespace

/// Attention is linear in the keys and in the values. So their scale and their
/// rotation move to the queries and the output, which are far fewer.
Value SweepOutliner::applyScale(Value tile, Side side, const RowPart &part) {
  Value scale = parameters.scale(side);
  return scale ? b.mul(tile, b.loadParameter(scale, queries, part, tile))
               : tile;
}

Value SweepOutliner::loadCodes(Value tokens, Side side, size_t part) {
  RowPart whole = sweep.parts(side)[part];
  Value centroids = whole.encoding.learnsLevels()
                        ? parameters.centroids(sweep.origin(side, part).first)
                        : Value();
  return b.loadCodes(sweep.source(side, part), tokens, whole, side, part,
                     b.loadCentroids(centroids, tokens));
}

/// One tile for each stored part of the keys.
SmallVector<Value> SweepOutliner::loadQueries() {
  SmallVector<Value> tiles;
  for (auto [index, part] : llvm::enumerate(sweep.parts(Side::Key))) {
    RowPart inQuery = part;
    if (sweep.batch.format().isLatent && sideOf(index) == Side::Key)
      inQuery.firstChannel += sweep.valueChannels();
    if (sweep.source(Side::Key, index) != sweep.batch.ropeTable)
      tiles.push_back(b.loadRows(op.getQuery(), queries, inQuery));
  }
  return tiles;
}

/// Takes each part of the queries as it was loaded, and sets `meanLogits`.
SmallVector<Value> SweepOutliner::prepareQueries(SmallVector<Value> parts) {
  for (auto [index, query] : llvm::enumerate(parts)) {
    RowPart part = sweep.parts(Side::Key)[index];
    Side side = sideOf(index);
    if (Value mean = parameters.mean(side)) {
      Value terms = b.mul(query, b.loadParameter(mean, queries, part, query));
      Value logits = b.mul(
          b.reduceRows(Combiner::Sum, b.clearPadding(terms, part.channels)),
          op.getSoftmaxScale());
      meanLogits = meanLogits ? b.add(meanLogits, logits) : logits;
    }
    query = b.transform(applyScale(query, side, part), parameters.matrix(side),
                        queries, /*inverse=*/false);
    if (op.rotates(side))
      query = b.rotate(query, part, /*inverse=*/false, /*exact=*/false);
  }
  if (parameters.ropeTable())
    parts.push_back(foldMeanIntoQueries(b, op, queries));
  return parts;
}

/// The merge is linear too, so each split may be rotated back on its own.
Value SweepOutliner::restoreOutput(FinishOp finish) {
  RowPart values = sweep.parts(Side::Value).front();
  Value output = finish.getMean();
  if (op.rotates(Side::Value))
    output = b.rotate(output, values, /*inverse=*/true, /*exact=*/false);
  output =
      applyScale(b.transform(output, parameters.matrix(Side::Value), queries,
                             /*inverse=*/true),
                 Side::Value, values);
  Value mean = parameters.mean(Side::Value);
  if (!mean)
    return output;
  Value seesNothing = b.expand(b.equal(finish.getLogMass(), -INFINITY), output);
  return b.select(
      seesNothing, output,
      b.add(output, b.loadParameter(mean, queries, values, output)));
}

MapLogitsOp SweepOutliner::mapLogits(Value logits, Value tokens,
                                     ValueRange captures) {
  return MapLogitsOp::create(b, logits, tokens, queries,
                             llvm::map_to_vector(captures, [&](Value each) {
                               return b.tensor(each);
                             }));
}

Value SweepOutliner::applySoftCap(Value logits, Value tokens, double cap) {
  // Beyond these caps no logit changes, but the constants would leave f32.
  cap = std::clamp(cap, 0x1p-30, 0x1p100);
  MapLogitsOp map = mapLogits(logits, tokens);
  OpBuilder::InsertionGuard guard(b);
  Block *body = b.createBlock(&map.getRegion());
  Value logit = body->addArgument(b.getF32Type(), b.getLoc());
  while (body->getNumArguments() <
         static_cast<unsigned>(ScoreArgument::FirstCapture))
    body->addArgument(b.getI32Type(), b.getLoc());
  Value tanh =
      math::TanhOp::create(b, b.mul(logit, 1 / cap),
                           cap <= largestUsualCap ? arith::FastMathFlags::afn
                                                  : arith::FastMathFlags::none);
  YieldOp::create(b, b.mul(tanh, cap));
  return map;
}

Value SweepOutliner::addStep(Value state, Value tokens, ValueRange queryParts) {
  auto order = llvm::to_vector(llvm::seq(queryParts.size()));
  // A latent comes first. Its codes then leave their registers before the next
  // step's loads, and the RoPE part's product can add to its scores.
  if (sweep.batch.format().isLatent)
    std::ranges::rotate(order, order.end() - 1);
  auto keys = llvm::map_to_vector(order, [&](size_t part) {
    bool isShared = sweep.decodesLatentOnce() && sideOf(part) == Side::Value;
    return isShared ? Value() : loadCodes(tokens, Side::Key, part);
  });
  Value values = loadCodes(tokens, Side::Value, 0);
  Type type = tileType({sweep.stepTokens, sweep.tileQueries()}, b.getF32Type());
  Value logits;
  for (auto [key, part] : llvm::zip_equal(keys, order)) {
    Value scores =
        ScoresOp::create(b, type, key ? key : values, queryParts[part],
                         b.getF64FloatAttr(op.getSoftmaxScale()));
    logits = logits ? b.add(logits, scores) : scores;
  }
  if (meanLogits && mapsLogits())
    logits = b.add(logits, b.expand(b.transpose(meanLogits), logits));
  if (std::optional<APFloat> cap = op.getSoftCap())
    logits = applySoftCap(logits, tokens, cap->convertToDouble());
  if (Block *score = op.getScore()) {
    MapLogitsOp map = mapLogits(logits, tokens, op.getCaptures());
    IRMapping copies;
    score->getParent()->cloneInto(&map.getRegion(), copies);
    logits = map;
  }
  return AttendOp::create(b, state, MaskOp::create(b, logits, tokens, queries),
                          values);
}

void SweepOutliner::attend(ForEachSplitOp splits) {
  Value split = splits.getSplit();
  queries =
      QueriesOp::create(b, b.getType<RowsType>(sweep.tileQueries()), split);
  // The check waits for the block table. Plain queries load meanwhile, but a
  // fused map's many tiles would not fit in the registers.
  SmallVector<Value> queryParts;
  if (!MapRowsOp::fusedInto(op.getQuery()))
    queryParts = loadQueries();
  Value hasBadPage =
      sweep.kind != SweepKind::Chunk ? CheckPagesOp::create(b, split) : Value();
  queryParts = prepareQueries(queryParts.empty() ? loadQueries() : queryParts);

  Value empty = StartSoftmaxOp::create(b, hasBadPage);
  Operation *loop =
      b.loop(splits.getBegin(), splits.getEnd(), sweep.stepTokens, empty,
             [&](Value first, ValueRange state) -> SmallVector<Value> {
               Value tokens = TokensOp::create(
                   b, b.getType<RowsType>(sweep.stepTokens), split, first);
               return {addStep(state.front(), tokens, queryParts)};
             });

  RowPart values = sweep.parts(Side::Value).front();
  TileShape shape(sweep.tileQueries(), paddedChannels(values.channels));
  auto finish = FinishOp::create(b, tileType(shape, b.getF32Type()),
                                 tileType(perRow(shape), b.getF32Type()),
                                 loop->getResult(0));
  Value output = restoreOutput(finish);
  Value logMass = finish.getLogMass();
  if (meanLogits && !mapsLogits())
    logMass = b.fma(meanLogits, std::numbers::log2e, logMass);
  auto [sinks, result, lse] =
      sweep.finishesRows() ? describeResults(b, op) : std::array<Value, 3>();
  WritePartialOp::create(b, output, logMass, queries, sinks, result, lse);
}

void outlineSweep(PagedAttentionOp op, const Sweep &sweep,
                  SymbolTable &kernels) {
  KernelOutliner b(op, sweep.name(), kernels);
  auto splits = ForEachSplitOp::create(b, sweep.name(), describeBatch(b, op));
  b.createBlock(&splits.getRegion(), {},
                {b.getType<SplitType>(), b.getI32Type(), b.getI32Type()},
                SmallVector<Location>(3, op.getLoc()));
  SweepOutliner(b, op, sweep).attend(splits);
}

LogicalResult outlineAttention(PagedAttentionOp op, SymbolTable &kernels) {
  auto sweeps = Sweep::list(op);
  if (failed(sweeps))
    return failure();
  if (sweeps->front().kind != SweepKind::Only) {
    KernelOutliner b(op, "segments", kernels);
    SegmentsOp::create(b, describeBatch(b, op));
  }
  for (const Sweep &sweep : inLaunchOrder(*sweeps))
    outlineSweep(op, sweep, kernels);
  KernelOutliner b(op, "merge", kernels);
  Value batch = describeBatch(b, op);
  auto [sinks, output, lse] = describeResults(b, op);
  MergeOp::create(b, batch, sinks, output, lse);
  return success();
}

} // namespace mlir::kvq::wg
