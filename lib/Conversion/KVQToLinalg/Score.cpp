#include "Score.h"

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/IR/IRMapping.h"

#include <cmath>

namespace mlir::kvq {

using Values = ReferenceBuilder::Values;

/// Gives zero for indices outside the tensor, and then clears `allInside`.
static Value lookUp(ReferenceBuilder &b, LookupOp op, const IRMapping &values,
                    Value &allInside) {
  const Value tensor = values.lookup(op.getTensor());
  Value isInside = b.integer(b.builder.getI1Type(), 1);
  Values indices;
  for (const Value index : op.getIndices()) {
    const Value extent = b.extent(tensor, std::ssize(indices));
    // As unsigned, a negative index lies beyond the extent too.
    indices.push_back(b.make<arith::IndexCastUIOp>(b.builder.getIndexType(),
                                                   values.lookup(index)));
    isInside = b.make<arith::AndIOp>(
        isInside, b.make<arith::CmpIOp>(arith::CmpIPredicate::ult,
                                        indices.back(), extent));
  }
  allInside = b.make<arith::AndIOp>(allInside, isInside);
  const Value zero =
      b.make<arith::ConstantOp>(b.builder.getZeroAttr(op.getType()));
  return b.updateIf(isInside, zero, [&]() -> Values {
    return {b.extract(tensor, indices)};
  })[0];
}

Value applyScore(ReferenceBuilder &b, Block &score, Value logit,
                 ValueRange indices, ValueRange captures) {
  Values arguments = {logit};
  for (const Value index : indices)
    arguments.push_back(
        b.make<arith::IndexCastOp>(b.builder.getI32Type(), index));
  llvm::append_range(arguments, captures);
  IRMapping values;
  values.map(score.getArguments(), arguments);

  Value allInside = b.integer(b.builder.getI1Type(), 1);
  for (Operation &op : score.without_terminator()) {
    if (auto lookup = dyn_cast<LookupOp>(op))
      values.map(lookup.getResult(), lookUp(b, lookup, values, allInside));
    else
      b.builder.clone(op, values);
  }
  const Value result = values.lookup(score.getTerminator()->getOperand(0));
  return b.make<arith::SelectOp>(allInside, result, b.f32(NAN));
}

/// `value` at one element, or NaN if a lookup that it needs is outside.
static Value evaluate(ReferenceBuilder &b, Value value, IRMapping &values) {
  SetVector<Operation *> needed;
  auto isUnknown = [&](Operation *op) {
    return !values.contains(op->getResult(0));
  };
  if (Operation *last = value.getDefiningOp())
    std::ignore = getBackwardSlice(last, &needed, [&] {
      BackwardSliceOptions options(isUnknown);
      options.inclusive = options.omitBlockArguments = true;
      return options;
    }());
  Value allInside = b.integer(b.builder.getI1Type(), 1);
  for (Operation *op : needed) {
    if (auto lookup = dyn_cast<LookupOp>(op))
      values.map(lookup.getResult(), lookUp(b, lookup, values, allInside));
    else
      b.builder.clone(*op, values);
  }
  return b.make<arith::SelectOp>(allInside, values.lookup(value), b.f32(NAN));
}

Value mapRows(ReferenceBuilder &b, Block &body, Value token, Value rows,
              ValueRange captures) {
  const Type f32 = b.builder.getF32Type();
  SmallVector<std::pair<Value, Value>> sums;
  auto evaluateAll = [&](Value value) {
    return b.generate(shapeOf(rows), f32, [&](ValueRange at) {
      Values arguments = {b.convertFloat(b.extract(rows, at), f32)};
      for (const Value index : {token, at[0], at[1]})
        arguments.push_back(
            b.make<arith::IndexCastOp>(b.builder.getI32Type(), index));
      llvm::append_range(arguments, captures);
      IRMapping values;
      values.map(body.getArguments(), arguments);
      for (auto [sum, byHead] : sums)
        values.map(sum, b.extract(byHead, {at[0], b.index(0)}));
      return evaluate(b, value, values);
    });
  };
  for (RowSumOp sum : body.getOps<RowSumOp>()) {
    const Value terms = evaluateAll(sum.getTerm());
    sums.emplace_back(sum, b.reduce(Reduction::Sum, terms, shapeOf(rows)[1]));
  }
  return evaluateAll(body.getTerminator()->getOperand(0));
}

} // namespace mlir::kvq
