#include "Visibility.h"

namespace mlir::kvq::tile {

Visibility::Visibility(KernelBuilder &b, const AttentionPlan &plan,
                       const Segment &segment)
    : b(b), plan(plan), segment(segment) {
  if (plan.op.getWindow())
    first = beginOf(endOf(b.i32(0)));
}

Value Visibility::endOf(Value queryToken) const {
  Value shifted =
      b.add(queryToken, b.matching(b.add(segment.horizon, 1), queryToken));
  return b.saturatingSub(shifted, b.matching(segment.count, queryToken));
}

Value Visibility::beginOf(Value end) const {
  std::optional<uint64_t> window = plan.op.getWindow();
  return window ? b.saturatingSub(end, *window)
                : b.materialize(end.getType(), 0);
}

Value Visibility::mask(Value logits, Value stepStart, Value queryTokens) const {
  if (plan.queryTokens == 1)
    return logits;
  // Only the steps at the two ends differ between query tokens.
  Value stepEnd = b.add(stepStart, plan.stepTokens);
  Value atStart = b.less(stepStart, beginOf(segment.horizon));
  Value atEnd = b.less(endOf(b.i32(0)), stepEnd);
  auto masked = [&]() -> SmallVector<Value> {
    // Any term of both a token and a query would be hoisted, into a register
    // for each logit.
    Value token = b.iota(perRow(layoutOf(logits)), Axis::Row);
    token = b.expand(b.add(token, b.expand(stepStart, token)), logits);
    Value end = endOf(queryTokens);
    Value seen = b.select(b.less(token, b.expand(end, logits)), logits,
                          negativeInfinity);
    if (!first)
      return {seen};
    return {b.select(b.atMost(b.expand(beginOf(end), logits), token), seen,
                     negativeInfinity)};
  };
  return b.changeIf(b.bitOr(atStart, atEnd), logits, masked).front();
}

} // namespace mlir::kvq::tile
