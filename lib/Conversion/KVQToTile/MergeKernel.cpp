// The kernel that merges the parts of each query, over all sweeps. A wave takes
// some channels of one query, and spreads the parts over its remaining lanes.

#include "Segments.h"

#include <numbers>
#include <numeric>

namespace mlir::kvq::tile {

static constexpr int64_t channelsPerLane = widestAccess / 4;
/// A decode has few queries with many parts, so its waves take few channels.
static constexpr int64_t decodeChannels = 32;
static constexpr int64_t mostPartsPerLane = 8;
/// The batch that the number of parts in a step suits best.
static constexpr int64_t typicalBatch = 16;
static constexpr int64_t partsBesidePrefill = 4;
static constexpr int64_t mergesPerWorkgroup = 4;

namespace {
/// The output is `sum / mass`, and both are in units of 2^shift.
struct Merged {
  Value shift, sum, mass;
};

/// A query, and the first of a wave's places in its records.
struct Slice {
  Value row, head, place;
  /// The head's, in base 2. Null without sinks.
  Value sink;
};

/// A query token's parts in one sweep.
struct Parts {
  Value segment, queryToken, exist;
};
} // namespace

/// A step's outputs: a row for each part. A step too short leaves a long chain
/// of loads; one too long, idle lanes.
static Layout chooseOutputs(ArrayRef<AttentionPlan> plans) {
  const AttentionPlan &plan = plans.front();
  int64_t lanes = plan.target->lanes;
  bool hasPrefill = llvm::is_contained(
      llvm::map_range(plans, [](const AttentionPlan &p) { return p.sweep; }),
      Sweep::Long);
  int64_t channels = std::gcd(plan.headDim, hasPrefill ? lanes * channelsPerLane
                                                       : decodeChannels);
  int64_t partsAcrossLanes = lanes * channelsPerLane / channels;
  int64_t wanted = hasPrefill ? partsBesidePrefill
                              : llvm::bit_floor<uint64_t>(
                                    plan.splits + plan.workers / typicalBatch);
  int64_t parts =
      std::clamp(wanted, partsAcrossLanes, mostPartsPerLane * partsAcrossLanes);
  return Layout::rowMajor(parts, channels, channelsPerLane, lanes);
}

/// The shift, and partial sums of the output and the mass.
static SmallVector<Value> startSums(KernelBuilder &b, const Layout &outputs) {
  Layout logits = perRow(outputs);
  return {b.fill(perColumn(logits), initialShift),
          b.fill(outputs.partialSums(), 0), b.fill(logits.partialSums(), 0)};
}

static SmallVector<Value> addParts(KernelBuilder &b, const AttentionPlan &plan,
                                   const Layout &outputs, const Slice &slice,
                                   const Parts &parts, ValueRange sums) {
  const Scratch &scratch = plan.scratch;
  Layout logits = perRow(outputs);
  // They are read early, beside `parts.exist`, and mean nothing without it.
  Value first = scratch.read(b, parts.segment, SegmentField::FirstWorker);
  Value last = scratch.read(b, parts.segment, SegmentField::LastWorker);
  auto addStep = [&](Value start, ValueRange carried) -> SmallVector<Value> {
    Value worker = b.iota(logits, Axis::Row);
    worker = b.add(worker, b.expand(start, logits));
    Value limit = b.expand(last, logits);
    Value exists = b.atMost(worker, limit);
    worker = b.min(worker, limit);
    Value inWorker = b.wideMul(b.mul(parts.queryToken, plan.queryHeads),
                               scratch.recordBytes);
    Value offsets = scratch.workerOffset(b, worker);
    offsets = b.add(offsets, b.expand(inWorker, logits));
    Value isFirst = b.equal(worker, b.expand(first, logits));
    offsets = b.select(
        isFirst, b.expand(scratch.rowOffset(b, slice.row), logits), offsets);
    Value record = b.wideMul(slice.head, scratch.recordBytes);
    auto load = [&](Value base, const Layout &layout) {
      return b.load(b.scratch(), base, offsets, widestAccess, layout,
                    b.getF32Type());
    };
    Value output = load(b.add(record, b.wideMul(slice.place, 4)), outputs);
    Value lse = load(b.add(record, scratch.lseOffset), logits);
    lse = b.select(exists, lse, negativeInfinity);

    auto step = SoftmaxStepOp::create(b, lse.getType(), carried[0].getType(),
                                      carried.drop_front().getTypes(), lse,
                                      carried[0], carried.drop_front());
    Value weights = step.getWeights();
    return {step.getNewShift(),
            AccumulateOp::create(b, step.getNewSums()[0], output,
                                 b.expand(weights, outputs)),
            AccumulateOp::create(b, step.getNewSums()[1], weights,
                                 b.fill(logits, 1))};
  };
  return b.changeIf(parts.exist, sums, [&]() -> SmallVector<Value> {
    Operation *loop =
        b.loop(first, b.add(last, 1), outputs.extent(Axis::Row), sums, addStep);
    loop->setAttr(streamingAttrName, b.getUnitAttr());
    return loop->getResults();
  });
}

static Value readSink(KernelBuilder &b, Value sinks, Value head) {
  Value pointer = b.pointer(sinks, 4);
  Value sink = b.reinterpret(ReadOp::create(b, pointer, b.wideMul(head, 4)),
                             b.getF32Type());
  return b.min(b.mul(sink, std::numbers::log2e),
               std::numeric_limits<float>::max());
}

/// Here, and not in the parts, a sink counts once.
static Merged addSink(KernelBuilder &b, Value sink, const Merged &merged) {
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
  b.store(row, b.pointer(tensor, alignment), offsets, mask, alignment,
          /*columns=*/0, columnBits);
}

/// Puts the channels from a record's `place` on back in their own order.
static void writeOutput(KernelBuilder &b, const AttentionPlan &plan,
                        const Slice &slice, const Merged &merged) {
  Value output = plan.op.getOutput();
  int64_t width = getElementTypeOrSelf(output).getIntOrFloatBitWidth() / 8;
  Value offset = b.offsetOf(output, slice.row, slice.head);
  SmallVector<int32_t> recordBits = plan.recordBits();
  SmallVector<int32_t> channelBits;
  if (recordBits.empty())
    offset = b.add(offset, b.wideMul(slice.place, width));
  else
    channelBits.resize(
        llvm::Log2_64(layoutOf(merged.sum).extent(Axis::Column)));
  for (auto [channelBit, placeBit] : llvm::enumerate(recordBits)) {
    if (placeBit < std::ssize(channelBits)) {
      channelBits[placeBit] = channelBit;
      continue;
    }
    Value isSet = b.bitAnd(b.shiftRight(slice.place, placeBit), 1);
    offset = b.add(offset, b.wideMul(isSet, width << channelBit));
  }
  Value channels =
      b.mul(merged.sum, b.expand(normalizer(b, merged.mass), merged.sum));
  writeResult(b, output, channels, offset, b.materialize(b.getI1Type(), 1),
              b.rowAlignment(output), channelBits);
}

static void writeResults(KernelBuilder &b, const AttentionPlan &plan,
                         const Slice &slice, ValueRange sums) {
  PagedAttentionOp op = plan.op;
  Merged merged{sums[0], b.reduceColumns(Combiner::Sum, sums[1]),
                b.reduceColumns(Combiner::Sum, sums[2])};
  if (slice.sink)
    merged = addSink(b, slice.sink, merged);
  if (!op.getOutput().use_empty())
    writeOutput(b, plan, slice, merged);
  if (!op.getLse() || op.getLse().use_empty())
    return;
  Value natural =
      b.mul(b.add(merged.shift, b.log2(merged.mass)), std::numbers::ln2);
  Value offset = b.offsetOf(op.getLse(), slice.row, slice.head);
  writeResult(b, op.getLse(), natural, offset, b.equal(slice.place, 0), 4, {});
}

/// `index` counts through the query tokens that each sequence may have.
static void mergeOnlySweep(KernelBuilder &b, const AttentionPlan &plan,
                           const Layout &outputs, Value index, Slice slice) {
  Value sequence = b.div(index, plan.queryTokens);
  Value queryToken = b.rem(index, plan.queryTokens);
  b.when(b.less(sequence, countSegments(b, plan)), [&] {
    Value lengths = b.pointer(plan.op.getSeqLens(), 4);
    Value length =
        b.nonNegative(ReadOp::create(b, lengths, b.wideMul(sequence, 4)));
    length = b.min(length, plan.maxLength(b));
    Segment segment = Segment::read(b, plan, sequence, length);
    b.when(b.less(queryToken, segment.count), [&] {
      slice.row = b.add(segment.firstRow, queryToken);
      Parts parts{sequence, queryToken, b.less(b.i32(0), length)};
      writeResults(
          b, plan, slice,
          addParts(b, plan, outputs, slice, parts, startSums(b, outputs)));
    });
  });
}

/// A row's stale owner does no harm, as that segment does not hold the row.
static void mergeSweeps(KernelBuilder &b, ArrayRef<AttentionPlan> plans,
                        const Layout &outputs, const Slice &slice) {
  PagedAttentionOp op = plans.front().op;
  Value hasSegments = b.less(b.i32(0), b.extent(op.getSeqLens(), 0));
  Value isRow = b.less(slice.row, b.extent(op.getQuery(), 0));
  b.when(b.bitAnd(hasSegments, isRow), [&] {
    SmallVector<Parts> found;
    Value isOwned = b.materialize(b.getI1Type(), 0);
    for (const AttentionPlan &plan : plans) {
      Value ownerOffset = plan.scratch.ownerOffset(b, slice.row);
      Value index = ReadOp::create(b, b.scratch(), ownerOffset);
      index = b.min(index, b.sub(countSegments(b, plan), 1));
      Value lengthOffset = plan.scratch.lengthOffset(b, index);
      Value length = ReadOp::create(b, b.scratch(), lengthOffset);
      Segment segment = Segment::read(b, plan, index, length);
      Value queryToken = b.sub(slice.row, segment.firstRow);
      Value owns = b.less(queryToken, segment.count);
      found.push_back(
          {index, queryToken, b.bitAnd(owns, b.less(b.i32(0), length))});
      isOwned = b.bitOr(owns, isOwned);
    }
    SmallVector<Value> sums = startSums(b, outputs);
    for (auto [plan, parts] : llvm::zip(plans, found))
      sums = addParts(b, plan, outputs, slice, parts, sums);
    b.when(isOwned, [&] { writeResults(b, plans.front(), slice, sums); });
  });
}

void buildMergeKernel(const KernelSource &source,
                      ArrayRef<AttentionPlan> plans) {
  const AttentionPlan &plan = plans.front();
  Layout outputs = chooseOutputs(plans);
  int64_t channels = outputs.extent(Axis::Column);
  int64_t slices = plan.headDim / channels;
  bool isOnly = plan.sweep == Sweep::Only;
  Size tokens = isOnly ? boundSegments(plan) : Size{.perRow = 1};
  KernelBuilder b(
      source, "merge", mergesPerWorkgroup,
      (tokens * plan.queryHeads * slices).toCount(source, mergesPerWorkgroup));
  Value wave = WaveIdOp::create(b);
  Value token = b.div(wave, slices * plan.queryHeads);
  Slice slice{token, b.rem(b.div(wave, slices), plan.queryHeads),
              b.mul(b.rem(wave, slices), channels)};
  if (Value sinks = plan.op.getSinks())
    slice.sink = readSink(b, sinks, slice.head);
  if (isOnly)
    mergeOnlySweep(b, plan, outputs, token, slice);
  else
    mergeSweeps(b, plans, outputs, slice);
}

} // namespace mlir::kvq::tile
