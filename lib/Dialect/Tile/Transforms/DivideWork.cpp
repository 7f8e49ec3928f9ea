// --kvq-divide-work

#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Tile/Transforms/Passes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/PatternMatch.h"

namespace mlir::kvq::tile {
#define GEN_PASS_DEF_DIVIDEWORKPASS
#include "kvq/Dialect/Tile/Transforms/Passes.h.inc"

/// Fewer splits of a sequence save the merge no time.
static constexpr int64_t mergedAtOnce = 64;

namespace {
/// Steps, or units, from `begin` up to `end`.
struct Share {
  Value begin, end;
};

class Divider {
public:
  Divider(ForEachSplitOp op, const Target &target)
      : op(op), b(op.getLoc(), op), step(static_cast<int64_t>(op.getStep())),
        onePerLane(Layout::rowMajor(target.lanes, 1, 1, target.lanes)),
        lanes(target.lanes), hasOneL2(target.hasOneL2) {}

  void splitEachSequence(int64_t splits);
  void balanceBatch(int64_t workers);

private:
  Value clampLength(Value length, Value limit);
  Value skippedSteps(Value length);
  Value stepsOf(Value length);
  Value lengthOf(Value sequence);
  Value stepsOfSequencesFrom(Value first, Value stride = {});
  Value unitsOf(Value steps, Value piece = {});
  Value countUnits(Value piece = {});
  Value totalOf(Value counts);
  Value countWorthwhileSplits(Value units);
  SmallVector<Value> shareOutStarts(int64_t workers, Value counts, Value units);
  std::pair<Value, Value> locate(Value unit, Value counts, Value piece);
  Value nextAfter(Value sequence, Value isEmpty);
  Share shareOf(Value worker, Value workers, Value steps);
  SmallVector<Value> orElse(ArrayRef<Value> wanted, ArrayRef<Value> other);
  void walk(Value first, Share share);
  void runBody(Value sequence, Value length, Share steps);

  ForEachSplitOp op;
  TileBuilder b;
  int64_t step;
  Layout onePerLane;
  int64_t lanes;
  bool hasOneL2;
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
  return b.sub(b.ceilDiv(length, step), skippedSteps(length));
}

Value Divider::lengthOf(Value sequence) {
  if (!op.getLengths())
    return op.getMaxLength();
  Value length =
      ReadOp::create(b, op.getLengths(), b.wideMul(sequence, op.getStride()));
  return clampLength(length, op.getMaxLength());
}

/// Every `stride`th sequence from `first` on, one in each lane. Those past the
/// batch have no steps.
Value Divider::stepsOfSequencesFrom(Value first, Value stride) {
  Value rows = b.iota(onePerLane, Axis::Row);
  if (stride)
    rows = b.mul(rows, b.expand(stride, onePerLane));
  Value sequences = b.add(rows, b.expand(first, onePerLane));
  Value last = b.expand(b.sub(op.getBatch(), 1), onePerLane);
  Value offsets = b.wideMul(b.min(sequences, last), op.getStride());
  Value lengths = clampLength(
      b.load(op.getLengths(), b.i64(0), offsets, 4, onePerLane, b.getI32Type()),
      b.expand(op.getMaxLength(), onePerLane));
  Value exists = b.atMost(sequences, last);
  return b.select(exists, stepsOf(lengths), 0);
}

/// The units that are shared out are a sequence's steps, after idle ones for
/// the cost of starting it. Or they are its pieces of up to `piece` steps, if
/// that is neither null nor zero.
Value Divider::unitsOf(Value steps, Value piece) {
  if (!op.getStartCost())
    return steps;
  Value units = b.add(steps, *op.getStartCost());
  if (piece) {
    Value longest = b.matching(piece, steps);
    Value pieces = b.add(b.div(b.sub(steps, 1), b.max(longest, 1)), 1);
    units = b.select(b.equal(longest, 0), units, pieces);
  }
  return b.select(b.equal(steps, 0), steps, units);
}

/// For each lane, those of its run of sequences. Without lengths, it is those
/// of each sequence.
Value Divider::countUnits(Value piece) {
  if (!op.getLengths())
    return unitsOf(stepsOf(op.getMaxLength()), piece);
  Value run = b.ceilDiv(op.getBatch(), lanes);
  auto add = [&](Value first, ValueRange sum) -> SmallVector<Value> {
    return {
        b.add(sum.front(), unitsOf(stepsOfSequencesFrom(first, run), piece))};
  };
  Value zeros = b.expand(b.i32(0), onePerLane);
  return b.loop(b.i32(0), run, 1, zeros, add)->getResult(0);
}

Value Divider::totalOf(Value counts) {
  return op.getLengths() ? b.total(counts) : b.mul(op.getBatch(), counts);
}

/// The sequence that has `unit`, and the units before that sequence. It finds
/// the lane's run first, so a large batch takes hardly longer than a small one.
std::pair<Value, Value> Divider::locate(Value unit, Value counts, Value piece) {
  if (!op.getLengths()) {
    Value sequence = b.div(unit, counts);
    return {sequence, b.mul(sequence, counts)};
  }
  auto [lane, beforeRun] =
      b.locate(unit, b.i32(lanes), lanes, [&](Value) { return counts; });
  Value run = b.ceilDiv(op.getBatch(), lanes);
  Value first = b.mul(lane, run);
  auto [later, inRun] =
      b.locate(b.sub(unit, beforeRun), b.sub(run, 1), lanes, [&](Value from) {
        return unitsOf(stepsOfSequencesFrom(b.add(first, from)), piece);
      });
  return {b.add(first, later), b.add(beforeRun, inRun)};
}

/// Each sequence visited costs a load's latency, so the lanes look past a run
/// of empty ones together.
Value Divider::nextAfter(Value sequence, Value isEmpty) {
  Value next = b.add(sequence, 1);
  if (!op.getSparse() || !op.getLengths())
    return next;
  auto skipEmpty = [&]() -> SmallVector<Value> {
    Value steps = stepsOfSequencesFrom(next);
    return {b.add(next, b.findFirst(b.less(b.expand(b.i32(0), steps), steps)))};
  };
  return b.changeIf(isEmpty, next, skipEmpty).front();
}

/// Shares differ by at most one step, and the empty ones come last.
Share Divider::shareOf(Value worker, Value workers, Value steps) {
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
    runBody(sequence, length, shareOf(split, b.i32(splits), stepsOf(length)));
  });
}

/// `wanted` is a sequence and a share from its start. Gives `other` if that is
/// empty.
SmallVector<Value> Divider::orElse(ArrayRef<Value> wanted,
                                   ArrayRef<Value> other) {
  Value isEmpty = b.equal(wanted.back(), 0);
  return llvm::map_to_vector(llvm::zip(wanted, other), [&](auto pair) {
    return b.select(isEmpty, std::get<1>(pair), std::get<0>(pair));
  });
}

/// Visits the sequences that `share` has units of, counted from `first`'s
/// start.
void Divider::walk(Value first, Share share) {
  auto hasUnits = [&](ValueRange at) { return b.less(b.i32(0), at[2]); };
  auto visit = [&](ValueRange at) {
    Value sequence = at[0];
    Value length = lengthOf(sequence);
    Value units = unitsOf(stepsOf(length));
    Share within{at[1], b.min(at[2], units)};
    Value left = b.sub(at[2], within.end);
    if (std::optional<uint64_t> cost = op.getStartCost())
      within = {b.saturatingSub(within.begin, *cost),
                b.saturatingSub(within.end, *cost)};
    runBody(sequence, length, within);
    return SmallVector<Value>{nextAfter(sequence, b.equal(units, 0)), b.i32(0),
                              left};
  };
  if (!op.getAscending() || !hasOneL2) {
    b.loopWhile({first, share.begin, share.end}, hasUnits, visit);
    return;
  }
  // Neighbouring sequences then have the same tokens. If a share ends, and does
  // not start, with the rest of its first one, all workers read those tokens
  // at about the same time, and find them in L2.
  Value rest = b.min(share.end, unitsOf(stepsOf(lengthOf(first))));
  SmallVector<Value> last{first, share.begin, rest};
  Value later = b.sub(share.end, rest);
  Value next = b.add(first, 1);
  b.loopWhile(orElse({next, b.i32(0), later}, last), hasUnits,
              [&](ValueRange at) {
                SmallVector<Value> after = visit(at);
                last.back() = b.select(b.equal(at[0], first), b.i32(0), rest);
                return orElse(after, last);
              });
}

/// A split's time falls with their number, and the merge's grows with it. The
/// sum is least at about the square root of each sequence's tokens.
Value Divider::countWorthwhileSplits(Value units) {
  auto toFloat = [&](Value count) -> Value {
    return arith::UIToFPOp::create(b, b.getF32Type(), count);
  };
  Value batch = toFloat(op.getBatch());
  Value square = b.mul(
      b.fma(toFloat(units), step, b.mul(batch, mergedAtOnce * mergedAtOnce)),
      batch);
  Value root = b.min(b.mul(square, b.rsqrt(square)), INT32_MAX);
  return arith::FPToUIOp::create(b, b.getI32Type(), root);
}

/// A worker whose share spans two sequences starts twice. So if there are
/// workers enough, each instead takes a piece of one, no longer than a share.
/// Gives that length or zero, the counts, and the worker's share of them.
SmallVector<Value> Divider::shareOutStarts(int64_t workers, Value counts,
                                           Value units) {
  // A prefill's steps take far longer than their merge.
  Value sharers = op.getAscending()
                      ? b.i32(workers)
                      : b.min(countWorthwhileSplits(units), workers);
  Value longest = b.div(b.add(units, b.sub(sharers, 1)), sharers);
  Value countsOfPieces = countUnits(longest);
  Value pieces = totalOf(countsOfPieces);
  Value fit = b.atMost(pieces, workers);
  Share share =
      shareOf(op.getWorker(), b.select(b.isNot(fit), sharers, workers),
              b.select(fit, pieces, units));
  return {b.select(fit, longest, 0),
          b.select(b.matching(fit, counts), countsOfPieces, counts),
          share.begin, share.end};
}

void Divider::balanceBatch(int64_t workers) {
  Value counts = countUnits();
  Value units = totalOf(counts);
  Value piece;
  Share share = shareOf(op.getWorker(), b.i32(workers), units);
  if (std::optional<uint64_t> cost = op.getStartCost()) {
    // The smallest batch has a worker for each step, and no time to lose.
    Value isLarger =
        b.less(b.i32(std::min<int64_t>(workers, mergedAtOnce + *cost)), units);
    SmallVector<Value> cut =
        b.changeIf(isLarger, {b.i32(0), counts, share.begin, share.end},
                   [&] { return shareOutStarts(workers, counts, units); });
    piece = cut[0];
    counts = cut[1];
    share = {cut[2], cut[3]};
  }
  b.when(b.less(share.begin, share.end), [&] {
    auto [first, unitsBefore] = locate(share.begin, counts, piece);
    SmallVector<Value> own{b.sub(share.begin, unitsBefore),
                           b.sub(share.end, unitsBefore)};
    auto toSteps = [&]() -> SmallVector<Value> {
      Value steps = stepsOf(lengthOf(first));
      auto [begin, end] = shareOf(own[0], unitsOf(steps, piece), steps);
      return {b.add(begin, *op.getStartCost()), b.add(end, *op.getStartCost())};
    };
    if (piece)
      own = b.changeIf(b.less(b.i32(0), piece), own, toSteps);
    walk(first, {own[0], own[1]});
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
