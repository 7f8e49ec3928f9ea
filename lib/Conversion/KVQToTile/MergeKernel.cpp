// The kernel that merges the parts of each sequence. A wave takes some channels
// of one query head, and spreads the parts over its remaining lanes.

#include "Visibility.h"

#include <numbers>

namespace mlir::kvq::tile {

static constexpr int64_t channelsPerWave = 32;
static constexpr int64_t channelsPerLane = widestAccess / 4;
static constexpr int64_t mostPartsPerLane = 8;
/// The batch that the number of parts in a step suits best.
static constexpr int64_t typicalBatch = 16;
static constexpr int64_t wavesPerWorkgroup = 4;

namespace {
/// The output is `sum / mass`, and both are in units of 2^shift.
struct Merged {
  Value shift, sum, mass;
};
} // namespace

/// Merges the records of the slots `first` to `last`, from `place` on.
static Merged mergeRecords(KernelBuilder &b, const AttentionPlan &plan,
                           Value first, Value last, Value record, Value place) {
  // A step too short leaves a long chain of loads; one too long, idle lanes.
  int64_t partsAcrossLanes = b.target.lanes * channelsPerLane / channelsPerWave;
  int64_t parts = std::clamp<int64_t>(
      llvm::bit_floor<uint64_t>(plan.splits + plan.workers / typicalBatch),
      partsAcrossLanes, mostPartsPerLane * partsAcrossLanes);
  Layout outputs =
      Layout::rowMajor(parts, channelsPerWave, channelsPerLane, b.target.lanes);
  Layout logits = perRow(outputs);
  SmallVector<Value> initial{b.fill(perColumn(logits), initialShift),
                             b.fill(outputs.partialSums(), 0),
                             b.fill(logits.partialSums(), 0)};
  Operation *loop =
      b.loop(first, b.add(last, 1), parts, initial,
             [&](Value start, ValueRange carried) -> SmallVector<Value> {
               Value slot = b.iota(logits, Axis::Row);
               slot = b.add(slot, b.expand(start, logits));
               Value limit = b.expand(last, logits);
               Value offsets = plan.recordOffset(b, b.min(slot, limit), record);
               auto load = [&](Value base, const Layout &layout) {
                 return b.load(b.scratch(), base, offsets, widestAccess, layout,
                               b.getF32Type());
               };
               Value output = load(b.wideMul(place, 4), outputs);
               Value lse = load(b.i64(plan.lseOffset()), logits);
               lse = b.select(b.atMost(slot, limit), lse, negativeInfinity);

               auto step =
                   SoftmaxStepOp::create(b, lse.getType(), carried[0].getType(),
                                         carried.drop_front().getTypes(), lse,
                                         carried[0], carried.drop_front());
               Value weights = step.getWeights();
               return {step.getNewShift(),
                       AccumulateOp::create(b, step.getNewSums()[0], output,
                                            b.expand(weights, outputs)),
                       AccumulateOp::create(b, step.getNewSums()[1], weights,
                                            b.fill(logits, 1))};
             });
  loop->setAttr(streamingAttrName, b.getUnitAttr());

  Value sum = b.reduceColumns(Combiner::Sum, loop->getResult(1));
  return {loop->getResult(0), sum,
          b.reduceColumns(Combiner::Sum, loop->getResult(2))};
}

static Merged mergeSequence(KernelBuilder &b, const AttentionPlan &plan,
                            Value sequence, Value record, Value place) {
  Value lengths = b.pointer(plan.op.getSeqLens(), 4);
  Value length =
      b.nonNegative(ReadOp::create(b, lengths, b.wideMul(sequence, 4)));
  length = b.min(length, plan.maxLength(b));
  Value hasParts = b.less(b.i32(0), length);
  // An empty sequence merges slot 0, whatever that holds, and drops it.
  auto rangeEnd = [&](int64_t offset) {
    Value at = b.add(b.wideMul(sequence, AttentionPlan::rangeBytes), offset);
    return b.select(hasParts, ReadOp::create(b, b.scratch(), at), 0);
  };
  Value first = rangeEnd(0);
  Merged merged = mergeRecords(b, plan, first, rangeEnd(4), record, place);
  return {b.select(hasParts, merged.shift, initialShift),
          b.select(hasParts, merged.sum, 0),
          b.select(hasParts, merged.mass, 0)};
}

/// Here, and not in the parts, a sink counts once.
static Merged addSink(KernelBuilder &b, Value sinks, Value head,
                      const Merged &merged) {
  Value pointer = b.pointer(sinks, 4);
  Value sink = b.reinterpret(ReadOp::create(b, pointer, b.wideMul(head, 4)),
                             b.getF32Type());
  sink = b.min(b.mul(sink, std::numbers::log2e),
               std::numeric_limits<float>::max());
  sink = b.expand(sink, merged.shift);
  Value shift = b.max(merged.shift, sink);
  Value factor = b.exp2(b.sub(merged.shift, shift));
  Value sum = b.mul(merged.sum, b.expand(factor, merged.sum));
  return {shift, sum, b.fma(merged.mass, factor, b.exp2(b.sub(sink, shift)))};
}

static void writeResult(KernelBuilder &b, Value tensor, Value row, Value offset,
                        Value wanted, int64_t alignment,
                        ArrayRef<int32_t> columnBits) {
  Layout single = perRow(layoutOf(row));
  row = b.resize(row, getElementTypeOrSelf(tensor));
  Value offsets = b.expand(offset, single);
  Value mask = b.expand(wanted, single);
  StoreOp::create(b, row, b.pointer(tensor, alignment), offsets, mask,
                  alignment, b.getDenseI32ArrayAttr(columnBits));
}

/// Puts the channels from a record's `place` on back in their own order.
static void writeOutput(KernelBuilder &b, const AttentionPlan &plan, Value row,
                        Value head, Value place, const Merged &merged) {
  Value output = plan.op.getOutput();
  int64_t width = getElementTypeOrSelf(output).getIntOrFloatBitWidth() / 8;
  Value offset = b.offsetOf(output, row, head);
  SmallVector<int32_t> channelBits(llvm::Log2_64(channelsPerWave));
  for (auto [channelBit, placeBit] : llvm::enumerate(plan.recordBits())) {
    if (placeBit < std::ssize(channelBits)) {
      channelBits[placeBit] = channelBit;
      continue;
    }
    Value isSet = b.bitAnd(b.shiftRight(place, placeBit), 1);
    offset = b.add(offset, b.wideMul(isSet, width << channelBit));
  }
  Value channels =
      b.mul(merged.sum, b.expand(normalizer(b, merged.mass), merged.sum));
  writeResult(b, output, channels, offset, b.materialize(b.getI1Type(), 1),
              b.rowAlignment(output), channelBits);
}

static void writeLse(KernelBuilder &b, Value lse, Value row, Value head,
                     Value place, const Merged &merged) {
  Value natural =
      b.mul(b.add(merged.shift, b.log2(merged.mass)), std::numbers::ln2);
  Value offset = b.offsetOf(lse, row, head);
  writeResult(b, lse, natural, offset, b.equal(place, 0), 4, {});
}

void buildMergeKernel(const KernelSource &source, const AttentionPlan &plan) {
  PagedAttentionOp op = plan.op;
  int64_t slices = plan.headDim / channelsPerWave;
  int64_t records = plan.recordsPerSlot();
  KernelBuilder b(
      source, "merge", wavesPerWorkgroup,
      source.count(0, records * slices, op.getSeqLens(), wavesPerWorkgroup));
  Value wave = WaveIdOp::create(b);
  Value place = b.mul(b.rem(wave, slices), channelsPerWave);
  Value record = b.rem(b.div(wave, slices), records);
  Value sequence = b.div(wave, slices * records);
  Value head = b.rem(record, plan.queryHeads);
  Value queryToken = b.div(record, plan.queryHeads);

  b.when(b.less(sequence, b.extent(op.getSeqLens(), 0)), [&] {
    QuerySpan span = QuerySpan::read(b, plan, sequence);
    b.when(b.less(queryToken, span.count), [&] {
      Merged merged = mergeSequence(b, plan, sequence, record, place);
      if (op.getSinks())
        merged = addSink(b, op.getSinks(), head, merged);
      Value row = b.add(span.first, queryToken);
      if (!op.getOutput().use_empty())
        writeOutput(b, plan, row, head, place, merged);
      if (op.getLse() && !op.getLse().use_empty())
        writeLse(b, op.getLse(), row, head, place, merged);
    });
  });
}

} // namespace mlir::kvq::tile
