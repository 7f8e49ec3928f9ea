#include "Periods.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::kvq::wg {

/// Whether the step before `first`, if there was one, lay in another span.
static Value entersSpan(TileBuilder &b, Value first, int64_t span) {
  scf::ForOp steps = scf::getForInductionVarOwner(first);
  if (!steps)
    return b.materialize(b.getI1Type(), 1);
  return b.bitOr(b.equal(first, steps.getLowerBound()),
                 b.less(b.rem(first, span), steps.getStep()));
}

Value scorePeriods(
    TileBuilder &b, const Sweep &sweep, LoadCodesOp rope,
    function_ref<Value(Value, const MatrixInstruction &)> score) {
  const MatrixInstruction &instruction =
      sweep.hasProducers() ? *sweep.target->matrixInstructions.front()
                           : *sweep.instruction;
  // A group's product has other periods in each wave, and all read them all.
  bool isShared = sweep.multipliesAsGroup();
  int64_t periods = instruction.m() * (isShared ? sweep.channelWaves() : 1);
  int64_t queries = sweep.tileQueries();
  Value first = rope.getRows().getDefiningOp<TokensOp>().getFirst();

  auto splits = rope->getParentOfType<ForEachSplitOp>();
  auto early = OpBuilder::atBlockBegin(splits.getBody());
  Value kept = LdsAllocOp::create(
      early, b.getLoc(),
      LdsType::get(b.getContext(), periods,
                   queries / llvm::PowerOf2Ceil(sweep.queryWaves()),
                   b.getF32Type(), {}, /*perWave=*/!isShared,
                   /*swizzled=*/false));
  // At the start of a step, the fewest registers are in use.
  OpBuilder::InsertPoint scoring = b.saveInsertionPoint();
  b.setInsertionPointAfterValue(rope.getRows());
  b.when(entersSpan(b, first, periods * ropePeriod), [&] {
    TileShape shape(periods, paddedChannels(findPart(rope).channels));
    Value rows = LoadPeriodsOp::create(b, tileType(shape, b.getF16Type()),
                                       rope.getTensor(), rope.getRows());
    LdsStoreOp::create(b, score(rows, instruction), kept);
    if (isShared)
      gpu::BarrierOp::create(b);
  });
  // Behind a group's product, the read would wait for those of the others.
  if (!sweep.hasProducers())
    b.restoreInsertionPoint(scoring);
  TileShape ofStep(llvm::divideCeil(sweep.stepTokens, ropePeriod), queries);
  Value scores = LdsLoadOp::create(b, tileType(ofStep, b.getF32Type()), kept,
                                   b.rem(b.div(first, ropePeriod), periods));
  b.restoreInsertionPoint(scoring);
  return b.expand(scores, TileShape(sweep.stepTokens, queries));
}

} // namespace mlir::kvq::wg
