// Combines the records that a query's splits have left.

#include "Plan.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <numbers>

namespace mlir::kvq::cpu {

static int64_t countChannels(wg::MergeOp merge) {
  auto batch = merge.getBatch().getDefiningOp<wg::BatchOp>();
  return batch.getCache().getType().getChannels(Side::Value);
}

/// LLVM would round to bf16 an element at a time.
static Value roundToBfloat(TaskBuilder &b, Value floats) {
  Value bits = b.reinterpret(floats, b.getI32Type());
  Value toEven = b.add(b.bitAnd(b.shiftRight(bits, 16), 1), 0x7FFF);
  constexpr int64_t quietBit = 1 << 22;
  bits = b.select(b.equal(floats, floats), b.add(bits, toEven),
                  b.bitOr(bits, quietBit));
  return b.resize(b.shiftRight(bits, 16), b.getI16Type());
}

static void writeResults(TaskBuilder &b, wg::MergeOp merge, Value row,
                         Value head, Value output, Value lse) {
  if (merge.getOutput()) {
    const View &tensor = b.view(merge.getOutput());
    output = tensor.element.isBF16() ? roundToBfloat(b, output)
                                     : b.narrow(output, tensor.element);
    b.store(output, tensor.at(b, {row, head}));
  }
  if (merge.getLse())
    b.store(lse, b.view(merge.getLse()).at(b, {row, head}));
}

void clearRow(TaskBuilder &b, wg::MergeOp merge, Value row, Value head) {
  Value output = b.zeros(b.floats(countChannels(merge)));
  writeResults(b, merge, row, head, output, b.f32(-INFINITY));
}

void mergeRow(TaskBuilder &b, wg::MergeOp merge, const Plan &plan,
              const Segment &segment, Value row, Value head) {
  const int64_t channels = countChannels(merge);
  auto outputOf = [&](Value split) {
    Value first = b.add(segment.firstRecord, b.mul(split, segment.rows));
    return plan.outputOf(b.add(first, row), head);
  };
  auto lseOf = [&](Value output) {
    return b.mul(b.load(b.getF32Type(), plan.logMassOf(output)),
                 std::numbers::ln2);
  };
  Value sink = merge.getSinks() ? b.load(b.getF32Type(),
                                         b.view(merge.getSinks()).at(b, head))
                                : b.f32(-INFINITY);
  // From a finite start, the difference to an empty split's -inf is no NaN.
  Value largest = b.max(sink, std::numeric_limits<float>::lowest());
  largest = b.accumulate(0, segment.splits, 1, largest,
                         [&](Value split, ValueRange before) -> Values {
                           return {b.max(before[0], lseOf(outputOf(split)))};
                         })[0];

  Value total = b.decay(b.sub(sink, largest));
  total = b.select(b.equal(segment.isBad, 0), total, NAN);
  Values sums = b.accumulate(
      0, segment.splits, 1, {total, b.zeros(b.floats(channels))},
      [&](Value split, ValueRange before) -> Values {
        Value record = outputOf(split);
        Value weight = b.decay(b.sub(lseOf(record), largest));
        Value output = b.load(b.floats(channels), record);
        return {b.add(before[0], weight),
                b.fma(output, b.splat(weight, channels), before[1])};
      });
  total = sums[0];
  Value share = b.select(b.equal(total, 0), total, b.div(b.f32(1), total));
  Value output = b.mul(sums[1], b.splat(share, channels));
  Value lse = b.add(largest, math::LogOp::create(b, total));
  writeResults(b, merge, b.add(segment.firstRow, row), head, output, lse);
}

} // namespace mlir::kvq::cpu
