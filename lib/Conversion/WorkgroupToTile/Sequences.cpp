#include "Sequences.h"

namespace mlir::kvq::wg {

Value clampEndRow(KernelBuilder &b, const Batch &batch, Value row) {
  return b.min(row, b.matching(b.extent(batch.query, 0), row));
}

static Value clampFirstRow(KernelBuilder &b, const Batch &batch, Value row) {
  return clampEndRow(b, batch, b.nonNegative(row));
}

SequenceRows SequenceRows::read(KernelBuilder &b, const Batch &batch,
                                Value sequence) {
  if (!batch.queryStartLoc)
    return {{sequence, b.add(sequence, 1)}, Value(), b.i32(1)};
  Value starts = b.pointer(batch.queryStartLoc, 4);
  Value first = ReadOp::create(b, starts, b.wideMul(sequence, 4));
  Value end = ReadOp::create(b, starts, b.wideMul(b.add(sequence, 1), 4));
  Value count = b.sub(end, first);
  // As unsigned, a negative row lies beyond the query too.
  Value areGood =
      b.bitAnd(b.atMost(first, end), b.atMost(end, b.extent(batch.query, 0)));
  areGood = b.bitAnd(areGood, b.atMost(count, batch.maxQueryLen));
  return {{clampFirstRow(b, batch, first), clampEndRow(b, batch, end)},
          b.isNot(areGood),
          b.select(areGood, count, 0)};
}

SequenceLength SequenceLength::read(KernelBuilder &b, const SweepPlan &plan,
                                    Value sequence, const SequenceRows &rows) {
  Value tokens;
  if (plan.batch.isSparse()) {
    tokens = b.extent(plan.batch.blockTable, 1);
  } else {
    Value lengths = b.pointer(plan.batch.seqLens, 4);
    tokens = ReadOp::create(b, lengths, b.wideMul(sequence, 4));
  }
  Value raw = plan.batch.chunkKey ? b.min(tokens, rows.count) : b.i32(0);
  return {tokens, raw, b.less(plan.maxLength(b), b.sub(tokens, raw))};
}

Value loadQueryStarts(KernelBuilder &b, const Batch &batch, Value indices) {
  return b.load(b.pointer(batch.queryStartLoc, 4), b.i64(0),
                b.wideMul(indices, 4), 4, layoutOf(indices), b.getI32Type());
}

/// The first and the last start would do, were they sure to be in order.
RowRange findOwnedRows(KernelBuilder &b, const Batch &batch) {
  if (!batch.queryStartLoc)
    return {b.i32(0), b.extent(batch.query, 0)};
  int64_t lanes = b.target.lanes;
  Layout layout = Layout::rowMajor(lanes, 1, 1, lanes);
  Value count = b.extent(batch.seqLens, 0);
  auto widen = [&](Value first, ValueRange range) -> SmallVector<Value> {
    Value indices = b.add(b.iota(layout, Axis::Row), b.expand(first, layout));
    Value starts =
        loadQueryStarts(b, batch, b.min(indices, b.expand(count, layout)));
    return {b.min(range[0], clampFirstRow(b, batch, starts)),
            b.max(range[1], clampEndRow(b, batch, starts))};
  };
  Operation *loop = b.loop(
      b.i32(0), b.add(count, 1), lanes,
      {b.expand(b.extent(batch.query, 0), layout), b.expand(b.i32(0), layout)},
      widen);
  return {b.reduceAll(Combiner::Min, loop->getResult(0)),
          b.reduceAll(Combiner::Max, loop->getResult(1))};
}

} // namespace mlir::kvq::wg
