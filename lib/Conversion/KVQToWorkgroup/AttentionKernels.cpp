// Attention as split-KV flash attention: a kernel for each sweep, and a merge.

#include "KernelOutliner.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::kvq::wg {

/// Above this soft cap, tanh's usual formula would cost a logit over 1e-4.
static constexpr double largestUsualCap = 256;

static Value describeBatch(KernelOutliner &b, PagedAttentionOp op) {
  Batch batch(op);
  auto tensors = llvm::map_to_vector(
      ArrayRef<Value>{batch.query, batch.cache, batch.blockTable, batch.seqLens,
                      batch.queryStartLoc, batch.chunkKey, batch.chunkValue},
      [&](Value ofOp) { return b.tensor(ofOp); });
  return BatchOp::create(
      b, tensors[0], tensors[1], tensors[2], tensors[3], tensors[4], tensors[5],
      tensors[6], op.getMaxQueryLenAttr(), op.getWindowAttr(),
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
      : b(b), op(op), sweep(sweep) {}

  void attend(ForEachSplitOp splits);

private:
  bool readsCache() const { return sweep.kind != SweepKind::Chunk; }
  Value applyScale(Value tile, Side side, const RowPart &part);
  Value loadCodes(Value tokens, Side side, size_t part);
  MapLogitsOp mapLogits(Value logits, Value tokens, ValueRange captures = {});
  Value applySoftCap(Value logits, Value tokens, double cap);
  Value addStep(Value state, Value tokens, ValueRange queryParts);

  KernelOutliner &b;
  PagedAttentionOp op;
  const Sweep &sweep;
  Value queries;
};
} // namespace

/// Attention is linear in the keys and in the values. So their scale and their
/// rotation move to the queries and the output, which are far fewer.
Value SweepOutliner::applyScale(Value tile, Side side, const RowPart &part) {
  Value scale = op.getCache().getType().findScale(side, op.getParameters());
  if (!scale || !readsCache())
    return tile;
  return b.mul(tile, b.loadScale(scale, queries, part, tile));
}

Value SweepOutliner::loadCodes(Value tokens, Side side, size_t part) {
  return b.loadCodes(readsCache() ? op.getCache() : sweep.batch.chunk(side),
                     tokens, sweep.parts(side)[part], side, part);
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
  auto keys =
      llvm::map_to_vector(llvm::seq(queryParts.size()), [&](size_t part) {
        return loadCodes(tokens, Side::Key, part);
      });
  Value values = loadCodes(tokens, Side::Value, 0);
  Type type = tileType({sweep.stepTokens, sweep.tileQueries()}, b.getF32Type());
  Value logits;
  for (auto [key, query] : llvm::zip_equal(keys, queryParts)) {
    Value scores = ScoresOp::create(b, type, key, query,
                                    b.getF64FloatAttr(op.getSoftmaxScale()));
    logits = logits ? b.add(logits, scores) : scores;
  }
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
  SmallVector<RowPart, 1> keyParts = sweep.parts(Side::Key);
  auto queryParts = llvm::map_to_vector(keyParts, [&](const RowPart &part) {
    return b.loadRows(op.getQuery(), queries, part);
  });
  Value hasBadPage = readsCache() ? CheckPagesOp::create(b, split) : Value();
  for (auto [query, part] : llvm::zip_equal(queryParts, keyParts)) {
    query = applyScale(query, Side::Key, part);
    if (op.rotates(Side::Key))
      query = b.rotate(query, part, /*inverse=*/false, /*exact=*/false);
  }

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
  // The merge is linear too, so each split may be rotated back on its own.
  Value output = finish.getMean();
  if (op.rotates(Side::Value))
    output = b.rotate(output, values, /*inverse=*/true, /*exact=*/false);
  output = applyScale(output, Side::Value, values);
  auto [sinks, result, lse] =
      sweep.finishesRows() ? describeResults(b, op) : std::array<Value, 3>();
  WritePartialOp::create(b, output, finish.getLogMass(), queries, sinks, result,
                         lse);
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
  for (const Sweep &sweep : *sweeps)
    outlineSweep(op, sweep, kernels);
  KernelOutliner b(op, "merge", kernels);
  Value batch = describeBatch(b, op);
  auto [sinks, output, lse] = describeResults(b, op);
  MergeOp::create(b, batch, sinks, output, lse);
  return success();
}

} // namespace mlir::kvq::wg
