// --kvq-divide-work

#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Tile/Transforms/Passes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/PatternMatch.h"

namespace mlir::kvq::tile {
#define GEN_PASS_DEF_DIVIDEWORKPASS
#include "kvq/Dialect/Tile/Transforms/Passes.h.inc"

namespace {
/// Steps `begin` up to `end`.
struct Share {
  Value begin, end;
};

class Divider {
public:
  Divider(ForEachSplitOp op, const Target &target)
      : op(op), b(op.getLoc(), op), step(static_cast<int64_t>(op.getStep())),
        onePerLane(Layout::rowMajor(target.lanes, 1, 1, target.lanes)),
        lanes(target.lanes) {}

  void splitEachSequence(int64_t splits);
  void balanceBatch(int64_t workers);

private:
  Value clampLength(Value length, Value limit);
  Value skippedSteps(Value length);
  Value stepsOf(Value length);
  Value lengthOf(Value sequence);
  Value stepsOfSequencesFrom(Value first);
  Value nextAfter(Value sequence, Value isEmpty);
  Share shareOf(Value worker, int64_t workers, Value steps);
  void runBody(Value sequence, Value length, Share steps);

  ForEachSplitOp op;
  TileBuilder b;
  int64_t step;
  Layout onePerLane;
  int64_t lanes;
};
} // namespace

Value Divider::clampLength(Value length, Value limit) {
  return b.min(b.nonNegative(length), limit);
}

Value Divider::skippedSteps(Value length) {
  if (std::optional<uint64_t> keep = op.getKeep())
    return b.div(b.saturatingSub(length, *keep), step);
  return b.materialize(length.getType(), 0);
}

Value Divider::stepsOf(Value length) {
  Value all = b.ceilDiv(length, step);
  Value steps = b.sub(all, skippedSteps(length));
  // Idle steps before the first stand for the cost of starting.
  if (std::optional<uint64_t> cost = op.getStartCost())
    return b.select(b.equal(steps, 0), steps, b.add(steps, *cost));
  return steps;
}

Value Divider::lengthOf(Value sequence) {
  if (!op.getLengths())
    return op.getMaxLength();
  Value length = ReadOp::create(b, op.getLengths(), b.wideMul(sequence, 4));
  return clampLength(length, op.getMaxLength());
}

/// One sequence in each lane; those past the batch have no steps.
Value Divider::stepsOfSequencesFrom(Value first) {
  Value rows = b.iota(onePerLane, Axis::Row);
  Value sequences = b.add(rows, b.expand(first, onePerLane));
  Value last = b.expand(b.sub(op.getBatch(), 1), onePerLane);
  Value lengths = b.expand(op.getMaxLength(), onePerLane);
  if (op.getLengths()) {
    Value offsets = b.wideMul(b.min(sequences, last), 4);
    lengths = clampLength(b.load(op.getLengths(), b.i64(0), offsets, 4,
                                 onePerLane, b.getI32Type()),
                          lengths);
  }
  Value exists = b.atMost(sequences, last);
  return b.select(exists, stepsOf(lengths), 0);
}

/// Each sequence visited costs a load's latency, so the lanes look past a run
/// of empty ones together.
Value Divider::nextAfter(Value sequence, Value isEmpty) {
  Value next = b.add(sequence, 1);
  if (!op.getSparse())
    return next;
  auto skipEmpty = [&]() -> SmallVector<Value> {
    Value steps = stepsOfSequencesFrom(next);
    return {b.add(next, b.findFirst(b.less(b.expand(b.i32(0), steps), steps)))};
  };
  return b.changeIf(isEmpty, next, skipEmpty).front();
}

/// Shares differ by at most one step, and the empty ones come last.
Share Divider::shareOf(Value worker, int64_t workers, Value steps) {
  Value each = b.div(steps, workers);
  Value extra = b.rem(steps, workers);
  auto start = [&](Value index) {
    index = b.min(index, workers);
    Value whole = b.mul(index, each);
    return b.add(whole, b.min(index, extra));
  };
  return {start(worker), start(b.add(worker, 1))};
}

void Divider::runBody(Value sequence, Value length, Share steps) {
  if (std::optional<uint64_t> cost = op.getStartCost())
    steps = {b.saturatingSub(steps.begin, *cost),
             b.saturatingSub(steps.end, *cost)};
  b.when(b.less(steps.begin, steps.end), [&] {
    Value skipped = skippedSteps(length);
    Value begin = b.mul(b.add(steps.begin, skipped), step);
    Value end = b.min(b.mul(b.add(steps.end, skipped), step), length);
    IRRewriter(b).inlineBlockBefore(op.getBody(), &*b.getInsertionPoint(),
                                    {sequence, length, begin, end});
  });
}

void Divider::splitEachSequence(int64_t splits) {
  Value sequence = b.div(op.getWorker(), splits);
  b.when(b.less(sequence, op.getBatch()), [&] {
    // The longest start first, and the short ones fill the gaps at the end.
    if (op.getAscending())
      sequence = b.sub(b.sub(op.getBatch(), 1), sequence);
    Value length = lengthOf(sequence);
    Value split = b.rem(op.getWorker(), splits);
    runBody(sequence, length, shareOf(split, splits, stepsOf(length)));
  });
}

void Divider::balanceBatch(int64_t workers) {
  Value zero = b.i32(0);
  Operation *count = b.loop(
      zero, op.getBatch(), lanes, zero,
      [&](Value first, ValueRange sum) -> SmallVector<Value> {
        return {b.add(sum.front(), b.total(stepsOfSequencesFrom(first)))};
      });
  Share share = shareOf(op.getWorker(), workers, count->getResult(0));

  b.when(b.less(share.begin, share.end), [&] {
    auto [first, stepsBefore] =
        b.locate(share.begin, op.getBatch(), lanes, [&](Value sequence) {
          return stepsOfSequencesFrom(sequence);
        });
    auto isInShare = [&](ValueRange at) { return b.less(at[1], share.end); };
    b.loopWhile({first, stepsBefore}, isInShare, [&](ValueRange at) {
      Value sequence = at[0];
      Value start = at[1];
      Value length = lengthOf(sequence);
      Value stop = b.add(start, stepsOf(length));
      Share within{b.sub(b.max(share.begin, start), start),
                   b.sub(b.min(share.end, stop), start)};
      runBody(sequence, length, within);
      return SmallVector<Value>{nextAfter(sequence, b.equal(start, stop)),
                                stop};
    });
  });
}

namespace {
struct DivideWorkPass : impl::DivideWorkPassBase<DivideWorkPass> {
  void runOnOperation() override {
    const Target *target = targetOf(getOperation());
    if (!target)
      return signalPassFailure();
    getOperation().walk([&](ForEachSplitOp op) {
      Divider divider(op, *target);
      if (IntegerAttr splits = op.getSplitsAttr())
        divider.splitEachSequence(splits.getInt());
      else
        divider.balanceBatch(op.getWorkersAttr().getInt());
      op.erase();
    });
  }
};
} // namespace

} // namespace mlir::kvq::tile
