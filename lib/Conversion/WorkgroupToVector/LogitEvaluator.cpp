#include "LogitEvaluator.h"

#include "RowEvaluator.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"

namespace mlir::kvq::cpu {

using namespace wg;

Value findQueryColumn(Operation *op) {
  auto transpose = isa<tile::BroadcastOp>(op)
                       ? op->getOperand(0).getDefiningOp<TransposeOp>()
                       : nullptr;
  if (!transpose || shapeOf(transpose.getSource()).columns != 1 ||
      shapeOf(transpose).columns != shapeOf(op->getResult(0)).columns ||
      !getElementTypeOrSelf(transpose.getSource()).isF32())
    return {};
  return transpose.getSource();
}

LogitEvaluator::LogitEvaluator(TaskBuilder &b, const Team &team,
                               const Step &step,
                               const DenseMap<Value, Matrix> &buffers,
                               int64_t queriesPerRegister, Value token,
                               Value query)
    : b(b), team(team), step(step), buffers(buffers), lanes(b.unit.lanes),
      queriesPerRegister(queriesPerRegister), token(token), query(query) {
  Value within =
      b.integers(lanes, [&](int64_t i) { return i % queriesPerRegister; });
  std::tie(rows, heads) = team.locate(b, b.add(within, splatIndex(query)));
}

Value LogitEvaluator::splatIndex(Value index) {
  return b.splat(b.resize(index, b.getI32Type()), lanes);
}

Value LogitEvaluator::tokenPositions() {
  Value within =
      b.integers(lanes, [&](int64_t i) { return i / queriesPerRegister; });
  Value tokens = b.add(within, splatIndex(b.add(step.first, token)));
  if (team.sweep.kind != SweepKind::Raw)
    return tokens;
  Value recent = b.add(tokens, splatIndex(team.split.shift));
  return b.select(b.less(tokens, team.sweep.batch.format().rawFirst), tokens,
                  recent);
}

Value LogitEvaluator::queryPositions() {
  return b.add(rows, splatIndex(team.segment.position));
}

Value LogitEvaluator::loadByQuery(const Matrix &row) {
  return b.shuffle(b.load(b.floats(queriesPerRegister), row.at(b, 0, query)),
                   lanes, [&](int64_t i) { return i % queriesPerRegister; });
}

Value LogitEvaluator::applyRegion(MapLogitsOp op) {
  Block &body = op.getRegion().front();
  Values arguments{evaluate(op.getLogits()),
                   splatIndex(team.segment.sequence),
                   heads,
                   b.add(rows, splatIndex(team.segment.firstRow)),
                   queryPositions(),
                   tokenPositions()};
  llvm::append_range(arguments, op.getCaptures());
  IRMapping vectors;
  vectors.map(body.getArguments(), arguments);
  auto lookUp = [&](ValueRange scalars) {
    return llvm::map_to_vector(
        scalars, [&](Value scalar) { return vectors.lookup(scalar); });
  };
  Value areInside = b.materialize(VectorType::get(lanes, b.getI1Type()), 1);
  for (Operation &inner : body.without_terminator()) {
    Value result;
    if (auto lookup = dyn_cast<kvq::LookupOp>(inner)) {
      auto [element, isInside] =
          gather(b, b.view(vectors.lookup(lookup.getTensor())),
                 lookUp(lookup.getIndices()));
      result = element;
      areInside = b.bitAnd(areInside, isInside);
    } else if (isa<arith::ConstantOp>(inner)) {
      result = b.splat(b.clone(inner)->getResult(0), lanes);
    } else {
      result = b.cloneElementwise(&inner, lookUp(inner.getOperands()), lanes);
    }
    vectors.map(inner.getResult(0), result);
  }
  return b.select(areInside,
                  lookUp(body.getTerminator()->getOperands()).front(), NAN);
}

Value LogitEvaluator::applyMask(Value logits) {
  const Batch &batch = team.sweep.batch;
  Value biases =
      b.shuffle(b.load(b.floats(lanes / queriesPerRegister),
                       b.element(step.biases, token)),
                lanes, [&](int64_t i) { return i / queriesPerRegister; });
  Value isHidden = b.equal(logits, -INFINITY);
  isHidden = b.bitOr(isHidden, b.equal(biases, -INFINITY));
  // A split has only tokens that some row sees.
  if (team.sweep.queryTokens > 1) {
    Value tokens = tokenPositions(), positions = queryPositions();
    Value end = endSeen(b, batch, positions, splatIndex(team.segment.length));
    isHidden = b.bitOr(isHidden, b.isNot(b.signedLess(tokens, end)));
    if (batch.window != 0)
      isHidden =
          b.bitOr(isHidden, b.less(tokens, firstSeen(b, batch, positions)));
  }
  return b.select(b.isNot(isHidden), b.add(logits, biases), -INFINITY);
}

Value LogitEvaluator::evaluate(Value logits) {
  Operation *op = findLister(logits);
  if (auto scores = dyn_cast<ScoresOp>(op); buffers.contains(logits) && scores)
    return b.mul(
        b.load(b.floats(lanes), buffers.at(logits).at(b, token, query)),
        scores.getScale().convertToDouble());
  if (auto mask = dyn_cast<MaskOp>(op))
    return applyMask(evaluate(mask.getLogits()));
  if (auto map = dyn_cast<MapLogitsOp>(op))
    return applyRegion(map);
  if (Value column = findQueryColumn(op); column && buffers.contains(column))
    return loadByQuery(buffers.at(column));
  auto type = VectorType::get(lanes, getElementTypeOrSelf(logits));
  if (SplatElementsAttr splat; matchPattern(logits, m_Constant(&splat)))
    return arith::ConstantOp::create(b, splat.resizeSplat(type));
  if (op->hasTrait<OpTrait::Elementwise>() && op->getNumResults() == 1 &&
      llvm::all_of(op->getOperands(), isTileOfKernel))
    return b.cloneElementwise(
        op,
        llvm::map_to_vector(op->getOperands(),
                            [&](Value operand) { return evaluate(operand); }),
        lanes);
  b.lowering.refuse(op,
                    "elementwise work between a step's scores and its mask");
  return b.zeros(type);
}

} // namespace mlir::kvq::cpu
