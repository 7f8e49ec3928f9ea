#include "Visibility.h"

namespace mlir::kvq::tile {

QuerySpan QuerySpan::read(KernelBuilder &b, const AttentionPlan &plan,
                          Value sequence) {
  Value starts = plan.op.getQueryStartLoc();
  if (!starts)
    return {sequence, b.i32(1)};
  Value pointer = b.pointer(starts, 4);
  Value rows = b.extent(plan.op.getQuery(), 0);
  auto readStart = [&](int64_t index) {
    Value offset = b.wideMul(b.add(sequence, index), 4);
    return b.min(b.nonNegative(ReadOp::create(b, pointer, offset)), rows);
  };
  Value first = readStart(0);
  return {first, b.min(b.saturatingSub(readStart(1), first), plan.queryTokens)};
}

Visibility::Visibility(KernelBuilder &b, const AttentionPlan &plan,
                       const QuerySpan &span, Value length)
    : b(b), plan(plan), span(span), length(length) {
  if (plan.op.getWindow())
    first = beginOf(endOf(b.i32(0)));
}

Value Visibility::endOf(Value queryToken) const {
  Value shifted = b.add(queryToken, b.matching(b.add(length, 1), queryToken));
  return b.saturatingSub(shifted, b.matching(span.count, queryToken));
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
  Value atStart = b.less(stepStart, beginOf(length));
  Value atEnd = b.less(endOf(b.i32(0)), stepEnd);
  auto masked = [&]() -> SmallVector<Value> {
    Value end = endOf(queryTokens);
    Value begin = beginOf(end);
    Value fromBegin =
        b.expand(b.sub(b.expand(stepStart, begin), begin), logits);
    fromBegin = b.add(fromBegin, b.iota(layoutOf(logits), Axis::Row));
    // A token before the beginning wraps around, and so lies past the end.
    Value isSeen = b.less(fromBegin, b.expand(b.sub(end, begin), logits));
    return {b.select(isSeen, logits, negativeInfinity)};
  };
  return b.changeIf(b.bitOr(atStart, atEnd), logits, masked).front();
}

} // namespace mlir::kvq::tile
