#include "MergeResults.h"

#include "kvq/Dialect/Workgroup/Transforms/Visibility.h"

#include <numbers>

namespace mlir::kvq::wg {

Merged addSink(KernelBuilder &b, Value sink, const Merged &merged) {
  sink = b.mul(b.matching(sink, merged.shift), std::numbers::log2e);
  // Unlike a minimum, this keeps a NaN.
  Value largest =
      b.materialize(sink.getType(), std::numeric_limits<float>::max());
  sink = b.select(b.less(largest, sink), largest, sink);
  Value shift = b.max(merged.shift, sink);
  Value factor = b.exp2(b.sub(merged.shift, shift));
  Value sum = b.mul(merged.sum, b.expand(factor, merged.sum));
  return {shift, sum, b.fma(merged.mass, factor, b.exp2(b.sub(sink, shift)))};
}

SliceResults blankResults(KernelBuilder &b, const Layout &output, Value isBad) {
  auto nanOr = [&](double padding, const Layout &layout) {
    return b.expand(b.select(isBad, b.f32(NAN), padding), layout);
  };
  return {nanOr(0, output), nanOr(negativeInfinity, perRow(output))};
}

static void writeResult(KernelBuilder &b, Value tensor, Value row, Value offset,
                        Value wanted, int64_t alignment,
                        ArrayRef<int32_t> columnBits) {
  Layout single = perRow(layoutOf(row));
  row = b.narrow(row, getElementTypeOrSelf(tensor));
  Value offsets = b.expand(offset, single);
  Value mask = b.expand(wanted, single);
  b.store(row, b.pointer(tensor, alignment), offsets, mask, alignment,
          /*columns=*/0, columnBits);
}

/// Puts the channels from a record's `place` on back in their own order.
static void writeOutput(KernelBuilder &b, const SweepPlan &plan, Value output,
                        const Slice &slice, Value channels) {
  int64_t width = getElementTypeOrSelf(output).getIntOrFloatBitWidth() / 8;
  Value offset = b.offsetOf(output, slice.row, slice.head);
  SmallVector<int32_t> recordBits = plan.recordBits();
  SmallVector<int32_t> channelBits;
  if (recordBits.empty())
    offset = b.add(offset, b.wideMul(slice.place, width));
  else
    channelBits.resize(llvm::Log2_64(layoutOf(channels).extent(Axis::Column)));
  for (auto [channelBit, placeBit] : llvm::enumerate(recordBits)) {
    if (placeBit < std::ssize(channelBits)) {
      channelBits[placeBit] = channelBit;
      continue;
    }
    Value isSet = b.bitAnd(b.shiftRight(slice.place, placeBit), 1);
    offset = b.add(offset, b.wideMul(isSet, width << channelBit));
  }
  writeResult(b, output, channels, offset, b.materialize(b.getI1Type(), 1),
              b.rowAlignment(output), channelBits);
}

void writeResults(KernelBuilder &b, MergeOp op, const SweepPlan &plan,
                  const Slice &slice, const SliceResults &results) {
  if (op.getOutput())
    writeOutput(b, plan, op.getOutput(), slice, results.output);
  if (op.getLse())
    writeResult(b, op.getLse(), results.lse,
                b.offsetOf(op.getLse(), slice.row, slice.head),
                b.equal(slice.place, 0), 4, {});
}

} // namespace mlir::kvq::wg
