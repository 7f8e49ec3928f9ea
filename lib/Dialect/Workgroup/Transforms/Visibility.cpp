#include "kvq/Dialect/Workgroup/Transforms/Visibility.h"

namespace mlir::kvq::wg {

Segment Segment::of(TileBuilder &b, Value split) {
  auto op = SegmentOp::create(b, split);
  return {op.getSequence(), op.getFirstRow(), op.getCount(), op.getHorizon(),
          op.getBase()};
}

Value Visibility::horizonOf(Value row) const {
  Value shifted = b.add(row, b.matching(b.add(segment.horizon, 1), row));
  return b.saturatingSub(shifted, b.matching(segment.count, row));
}

int64_t Visibility::countLeading() const {
  return sweep.kind == SweepKind::Raw ? sweep.batch.format().rawFirst : 0;
}

Value Visibility::countBefore(Value position) const {
  if (sweep.readsCache())
    return position;
  Value later = b.saturatingSub(position, b.matching(segment.base, position));
  return countLeading() != 0 ? b.max(later, b.min(position, countLeading()))
                             : later;
}

Value Visibility::positionOf(Value token) const {
  if (sweep.readsCache())
    return token;
  Value later = b.add(token, b.matching(segment.base, token));
  return countLeading() != 0
             ? b.select(b.less(token, countLeading()), token, later)
             : later;
}

Value Visibility::beginOf(Value horizon) const {
  int64_t window = sweep.batch.window;
  return window != 0 ? countBefore(b.saturatingSub(horizon, window))
                     : b.materialize(horizon.getType(), 0);
}

Value Visibility::endOf(Value horizon) const {
  if (sweep.batch.lookahead == 0)
    return countBefore(horizon);
  return countBefore(b.select(b.equal(horizon, 0), horizon,
                              b.add(horizon, sweep.batch.lookahead)));
}

Value Visibility::firstToken() const {
  Value first =
      sweep.batch.window != 0 ? beginOf(horizonOf(b.i32(0))) : Value();
  int64_t raw = sweep.readsCache() ? sweep.batch.format().rawFirst : 0;
  if (raw == 0)
    return first;
  return first ? b.max(first, raw) : b.i32(raw);
}

Value Visibility::differsAt(Value stepStart) const {
  if (sweep.queryTokens == 1)
    return {};
  Value atStart = b.less(stepStart, beginOf(segment.horizon));
  Value atEnd =
      b.less(endOf(horizonOf(b.i32(0))), b.add(stepStart, sweep.stepTokens));
  return b.bitOr(atStart, atEnd);
}

Value Visibility::mask(Value logits, Value stepStart, Value rows) const {
  // A token is its lane's part plus its register's, which is a constant. Their
  // sums would be kept in registers throughout the loop.
  Value token = b.iota(perRow(shapeOf(logits)), Axis::Row);
  int64_t laneBits = spread(sweep.instruction->result.lanes, -1).row;
  Value ofLane = b.expand(b.bitAnd(token, laneBits), logits);
  Value ofRegister = b.expand(b.bitAnd(token, ~laneBits), logits);
  auto inStep = [&](Value bound) {
    bound = b.sub(bound, b.expand(stepStart, bound));
    return b.sub(b.expand(bound, logits), ofLane);
  };
  // A token's margin is how far inside its row's bounds it lies. Its sign goes
  // to an infinity, as a comparison for each logit would spill scalar
  // registers.
  Value horizon = horizonOf(rows);
  Value margin = b.sub(inStep(b.sub(endOf(horizon), 1)), ofRegister);
  if (sweep.batch.window != 0)
    margin = b.bitOr(margin, b.sub(ofRegister, inStep(beginOf(horizon))));
  constexpr int64_t infinity = 0x7f800000;
  Value limit = b.bitOr(b.bitAnd(margin, INT32_MIN), infinity);
  return b.min(logits, arith::BitcastOp::create(b, logits.getType(), limit));
}

Value normalizer(TileBuilder &b, Value mass) {
  Value isEmpty = b.equal(mass, 0);
  return b.select(isEmpty, mass, b.reciprocal(mass));
}

} // namespace mlir::kvq::wg
