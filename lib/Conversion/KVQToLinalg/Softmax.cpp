#include "Softmax.h"

#include "Attention.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>
#include <limits>

namespace mlir::kvq {

using Values = ReferenceBuilder::Values;

Value filledF32(ReferenceBuilder &b, ArrayRef<int64_t> shape, float value) {
  const Value scalar = b.f32(value);
  return b.fill(scalar,
                b.empty(RankedTensorType::get(shape, scalar.getType())));
}

Value expOfDifference(ReferenceBuilder &b, Value lhs, Value rhs) {
  return b.make<math::ExpOp>(b.make<arith::SubFOp>(lhs, rhs));
}

Value multiplyAdd(ReferenceBuilder &b, Value x, Value y, Value addend) {
  return b.make<arith::AddFOp>(b.make<arith::MulFOp>(x, y), addend);
}

Value zeroIfEqual(ReferenceBuilder &b, Value tested, float constant,
                  Value otherwise) {
  const Value isEqual =
      b.make<arith::CmpFOp>(arith::CmpFPredicate::OEQ, tested, b.f32(constant));
  return b.make<arith::SelectOp>(isEqual, b.f32(0), otherwise);
}

Values startSoftmax(ReferenceBuilder &b, ArrayRef<int64_t> output) {
  const int64_t heads = output[0];
  // A finite start keeps exp(maximum - new maximum) from being NaN.
  return {filledF32(b, heads, std::numeric_limits<float>::lowest()),
          filledF32(b, heads, 0), filledF32(b, output, 0)};
}

Values addEach(ReferenceBuilder &b, Span tokens, ValueRange start,
               AddToken add) {
  return b.repeat(
      tokens.first, tokens.end, start,
      [&](Value token, ValueRange sums) { return add(token, Softmax(sums)); });
}

Values addRuns(ReferenceBuilder &b, Span tokens, ValueRange start,
               function_ref<Values(Span run, ValueRange)> add) {
  constexpr int64_t runTokens = 1 << 14;
  const Value runs = b.withConstant<arith::DivSIOp>(
      b.withConstant<arith::AddIOp>(
          b.make<arith::SubIOp>(tokens.end, tokens.first), runTokens - 1),
      runTokens);
  return b.repeat(runs, start, [&](Value index, ValueRange state) -> Values {
    const Softmax before(state);
    const Value first = b.make<arith::AddIOp>(
        tokens.first, b.withConstant<arith::MulIOp>(index, runTokens));
    const Value end = b.make<arith::MinSIOp>(
        tokens.end, b.withConstant<arith::AddIOp>(first, runTokens));
    const Softmax run(add(
        {first, end}, {before.maximum, filledF32(b, shapeOf(before.total), 0),
                       filledF32(b, shapeOf(before.weighted), 0)}));

    const Value decay =
        b.map({before.maximum, run.maximum}, b.empty(run.maximum.getType()),
              [&](ValueRange x) { return expOfDifference(b, x[0], x[1]); });
    auto addRun = [&](ValueRange x) {
      return multiplyAdd(b, x[2], x[0], x[1]);
    };
    const SmallVector<AffineExpr> rows = {b.loop(0), b.loop(1)};
    return {b.map(run.maximum, before.maximum,
                  [&](ValueRange x) {
                    return b.make<arith::MaxNumFOp>(x[0], x[1]);
                  }),
            b.map({decay, run.total}, before.total, addRun),
            b.generic({decay, run.weighted}, before.weighted,
                      {{b.loop(0)}, rows, rows}, addRun)};
  });
}

Values addTokens(ReferenceBuilder &b, Span tokens, ValueRange start,
                 AddToken add) {
  return addRuns(b, tokens, start, [&](Span run, ValueRange before) {
    return addEach(b, run, before, add);
  });
}

Values addSink(ReferenceBuilder &b, const Softmax &softmax, Value sinks) {
  if (!sinks)
    return {softmax.maximum, softmax.total, softmax.weighted};
  const Value maximum =
      b.map({softmax.maximum, sinks}, b.empty(softmax.maximum.getType()),
            [&](ValueRange x) { return b.make<arith::MaxNumFOp>(x[0], x[1]); });
  const Value decay =
      b.map({softmax.maximum, maximum}, b.empty(maximum.getType()),
            [&](ValueRange x) { return expOfDifference(b, x[0], x[1]); });
  return {maximum,
          b.map({decay, sinks, maximum}, softmax.total,
                [&](ValueRange x) {
                  return multiplyAdd(b, x[3], x[0],
                                     expOfDifference(b, x[1], x[2]));
                }),
          b.generic(
              decay, softmax.weighted, {{b.loop(0)}, {b.loop(0), b.loop(1)}},
              [&](ValueRange x) { return b.make<arith::MulFOp>(x[0], x[1]); })};
}

/// FlashAttention marks an empty part with +inf, and kvq with -inf.
static Value readPartLse(ReferenceBuilder &b, Value lse) {
  const Value isEmpty =
      b.make<arith::CmpFOp>(arith::CmpFPredicate::OEQ, lse, b.f32(INFINITY));
  return b.make<arith::SelectOp>(isEmpty, b.f32(-INFINITY), lse);
}

Values lower(ReferenceBuilder &b, MergeAttentionOp op,
             MergeAttentionOp::Adaptor operands) {
  // A part's share, with that of the larger part as 1.
  auto weigh = [&](Value lse, Value otherLse) {
    const Value maximum = b.make<arith::MaximumFOp>(lse, otherLse);
    return zeroIfEqual(b, lse, -INFINITY, expOfDifference(b, lse, maximum));
  };
  auto totalWeight = [&](Value lhsLse, Value rhsLse) {
    const Value lhs = weigh(lhsLse, rhsLse);
    return b.make<arith::AddFOp>(lhs, weigh(rhsLse, lhsLse));
  };
  auto contribute = [&](Value element, Value lse, Value otherLse) {
    element = b.convertFloat(element, b.builder.getF32Type());
    const Value weight = weigh(lse, otherLse);
    const Value share =
        b.make<arith::DivFOp>(weight, totalWeight(lse, otherLse));
    return zeroIfEqual(b, lse, -INFINITY,
                       b.make<arith::MulFOp>(share, element));
  };

  const SmallVector<AffineExpr> rows = {b.loop(0), b.loop(1), b.loop(2)};
  const ArrayRef<AffineExpr> heads = ArrayRef(rows).drop_back();
  const Value output = b.generic(
      {operands.getLhs(), operands.getLhsLse(), operands.getRhs(),
       operands.getRhsLse()},
      b.empty(op.getOutput().getType(), operands.getLhs()),
      {rows, heads, rows, heads, rows}, [&](ValueRange x) {
        const Value lhsLse = readPartLse(b, x[1]);
        const Value rhsLse = readPartLse(b, x[3]);
        const Value lhs = contribute(x[0], lhsLse, rhsLse);
        const Value rhs = contribute(x[2], rhsLse, lhsLse);
        return b.convertFloat(b.make<arith::AddFOp>(lhs, rhs), x[4].getType());
      });
  const Value lse = b.map(
      {operands.getLhsLse(), operands.getRhsLse()},
      b.empty(op.getLse().getType(), operands.getLhs()), [&](ValueRange x) {
        const Value lhs = readPartLse(b, x[0]);
        const Value rhs = readPartLse(b, x[1]);
        const Value maximum = b.make<arith::MaximumFOp>(lhs, rhs);
        return b.make<arith::AddFOp>(
            maximum, b.make<math::LogOp>(totalWeight(lhs, rhs)));
      });
  return {output, lse};
}

} // namespace mlir::kvq
