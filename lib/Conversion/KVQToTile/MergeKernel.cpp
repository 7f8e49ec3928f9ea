// The kernel that merges the parts of each sequence. A wave takes some channels
// of one query head, and spreads the parts over its remaining lanes.

#include "AttentionPlan.h"

#include <numbers>

namespace mlir::kvq::tile {

static constexpr int64_t channelsPerWave = 32;
static constexpr int64_t channelsPerLane = widestAccess / 4;
static constexpr int64_t mostPartsPerLane = 8;
/// The batch that the number of parts in a step suits best.
static constexpr int64_t typicalBatch = 16;
static constexpr int64_t wavesPerWorkgroup = 4;

namespace {
struct Merged {
  Value output, lse;
};
} // namespace

/// Merges the records of the slots `first` to `last`, from `place` on.
static Merged mergeRecords(KernelBuilder &b, const AttentionPlan &plan,
                           Value first, Value last, Value head, Value place) {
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
               Value offsets = plan.recordOffset(b, b.min(slot, limit), head);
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

  Value output = b.reduceColumns(Combiner::Sum, loop->getResult(1));
  Value mass = b.reduceColumns(Combiner::Sum, loop->getResult(2));
  return {b.mul(output, b.expand(b.reciprocal(mass), output)),
          b.mul(b.add(loop->getResult(0), b.log2(mass)), std::numbers::ln2)};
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

void buildMergeKernel(const KernelSource &source, const AttentionPlan &plan) {
  PagedAttentionOp op = plan.op;
  int64_t slices = plan.headDim / channelsPerWave;
  KernelBuilder b(source, "merge", wavesPerWorkgroup,
                  source.count(0, plan.queryHeads * slices, op.getSeqLens(),
                               wavesPerWorkgroup));
  Value wave = WaveIdOp::create(b);
  Value place = b.mul(b.rem(wave, slices), channelsPerWave);
  Value head = b.rem(b.div(wave, slices), plan.queryHeads);
  Value sequence = b.div(wave, slices * plan.queryHeads);

  b.when(b.less(sequence, b.extent(op.getSeqLens(), 0)), [&] {
    Value lengths = b.pointer(op.getSeqLens(), 4);
    Value length = ReadOp::create(b, lengths, b.wideMul(sequence, 4));
    length = arith::MaxSIOp::create(b, length, b.i32(0));
    Value hasParts = b.less(b.i32(0), b.min(length, plan.maxLength(b)));
    // An empty sequence merges slot 0, whatever that holds, and drops it.
    auto rangeEnd = [&](int64_t offset) {
      Value at = b.add(b.wideMul(sequence, AttentionPlan::rangeBytes), offset);
      return b.select(hasParts, ReadOp::create(b, b.scratch(), at), 0);
    };
    Value first = rangeEnd(0);
    Merged merged = mergeRecords(b, plan, first, rangeEnd(4), head, place);

    if (Value output = op.getOutput(); !output.use_empty()) {
      int64_t width = getElementTypeOrSelf(output).getIntOrFloatBitWidth() / 8;
      Value offset = b.offsetOf(output, sequence, head);
      SmallVector<int32_t> channelBits(llvm::Log2_64(channelsPerWave));
      for (auto [channelBit, placeBit] : llvm::enumerate(plan.recordBits())) {
        if (placeBit < std::ssize(channelBits))
          channelBits[placeBit] = channelBit;
        else
          offset = b.add(offset,
                         b.wideMul(b.bitAnd(b.shiftRight(place, placeBit), 1),
                                   width << channelBit));
      }
      Value always = b.materialize(b.getI1Type(), 1);
      writeResult(b, output, b.select(hasParts, merged.output, 0), offset,
                  always, b.rowAlignment(output), channelBits);
    }
    if (Value lse = op.getLse(); lse && !lse.use_empty()) {
      Value offset = b.offsetOf(lse, sequence, head);
      Value isFirstSlice = b.equal(place, 0);
      writeResult(b, lse, b.select(hasParts, merged.lse, negativeInfinity),
                  offset, isFirstSlice, 4, {});
    }
  });
}

} // namespace mlir::kvq::tile
