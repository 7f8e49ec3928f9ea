// The kernel that merges the splits of each query, over all sweeps. A wave
// takes some channels of one query, and spreads the splits over its remaining
// lanes.

#include "MergeResults.h"
#include "Segments.h"

#include <cmath>
#include <numbers>
#include <numeric>

namespace mlir::kvq::wg {

static constexpr int64_t channelsPerLane = widestAccess / 4;
/// With many splits for each query, a wave takes few channels and many splits.
static constexpr int64_t manySplits = 8;
static constexpr int64_t fewChannels = 16;
static constexpr int64_t mostSplitsPerLane = 8;
/// Otherwise it takes all the channels that it can, and these splits at once.
static constexpr int64_t splitsOfDecode = 4;
static constexpr int64_t splitsOfPrefill = 2;
static constexpr int64_t mergesPerWorkgroup = 4;
/// For each workgroup of the sweep. Every batch pays for starting these waves,
/// which only a small one uses.
static constexpr int64_t narrowWavesPerUnit = 16;
/// One pass of those waves takes as long as this many splits of a wide merge.
static constexpr int64_t splitsPerNarrowPass = 10;

namespace {
/// A query token's splits in one sweep.
struct Splits {
  Value segment, queryToken, exist;
};
} // namespace

/// A step's outputs: a row for each split. A step too short leaves a long chain
/// of loads; one too long, idle lanes.
static Layout chooseOutputs(const SweepPlan &plan, bool hasManySplits) {
  int64_t lanes = plan.target->lanes;
  int64_t channels =
      std::gcd(plan.valueChannels(),
               hasManySplits ? fewChannels : lanes * channelsPerLane);
  int64_t splitsAcrossLanes = lanes * channelsPerLane / channels;
  // Two in each lane give every sweep's sums the same layout.
  int64_t splits =
      std::max(plan.cutsSequences() ? splitsOfPrefill : splitsOfDecode,
               (hasManySplits ? mostSplitsPerLane : 2) * splitsAcrossLanes);
  return Layout::rowMajor(splits, channels, channelsPerLane, lanes);
}

static int64_t countSlices(const SweepPlan &plan, bool hasManySplits) {
  return plan.valueChannels() /
         chooseOutputs(plan, hasManySplits).extent(Axis::Column);
}

/// The shift, and partial sums of the output and the mass. A mass that starts
/// as NaN makes both results NaN.
static SmallVector<Value> startSums(KernelBuilder &b, const Layout &outputs,
                                    Value isBad = {}) {
  Layout logits = perRow(outputs);
  Value mass = isBad ? b.select(isBad, b.f32(NAN), 0) : b.f32(0);
  return {b.fill(perColumn(logits), initialShift),
          b.fill(outputs.partialSums(), 0),
          b.expand(mass, logits.partialSums())};
}

static SmallVector<Value> addSplits(KernelBuilder &b, const SweepPlan &plan,
                                    const Layout &outputs, const Slice &slice,
                                    const Splits &splits, ValueRange sums) {
  const Scratch &scratch = plan.scratch;
  Layout logits = perRow(outputs);
  // They mean nothing without `splits.exist`.
  Value first = scratch.read(b, splits.segment, SegmentField::FirstWorker);
  Value last = scratch.read(b, splits.segment, SegmentField::LastWorker);
  auto addStep = [&](Value start, ValueRange carried) -> SmallVector<Value> {
    Value worker = b.iota(logits, Axis::Row);
    worker = b.add(worker, b.expand(start, logits));
    Value limit = b.expand(last, logits);
    Value exists = b.atMost(worker, limit);
    worker = b.min(worker, limit);
    Value inWorker = b.wideMul(b.mul(splits.queryToken, plan.queryHeads),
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
  // Under a branch, the reads of the bounds would wait for `splits.exist`.
  Value end = b.select(splits.exist, b.add(last, 1), first);
  return b.loop(first, end, outputs.extent(Axis::Row), sums, addStep)
      ->getResults();
}

/// Null without sinks.
static Value readSink(KernelBuilder &b, Value sinks, Value head) {
  if (!sinks)
    return {};
  Value pointer = b.pointer(sinks, 4);
  return b.reinterpret(ReadOp::create(b, pointer, b.wideMul(head, 4)),
                       b.getF32Type());
}

static SliceResults finish(KernelBuilder &b, ValueRange sums, Value sink) {
  Merged merged{sums[0], b.reduceColumns(Combiner::Sum, sums[1]),
                b.reduceColumns(Combiner::Sum, sums[2])};
  if (sink)
    merged = addSink(b, sink, merged);
  return {b.mul(merged.sum, b.expand(normalizer(b, merged.mass), merged.sum)),
          b.mul(b.add(merged.shift, b.log2(merged.mass)), std::numbers::ln2)};
}

/// `index` counts through the query tokens that each sequence may have. With
/// `query_start_loc`, one more sequence stands for the padding rows.
static void mergeOnlySweep(KernelBuilder &b, MergeOp op, const SweepPlan &plan,
                           const Layout &outputs, Value index, Slice slice) {
  const Batch &batch = plan.batch;
  Value sequence = b.div(index, plan.queryTokens);
  Value queryToken = b.rem(index, plan.queryTokens);
  auto writeBlanks = [&](RowRange rows, bool areBad) {
    SliceResults blank = blankResults(b, perColumn(outputs),
                                      b.materialize(b.getI1Type(), areBad));
    b.loop(b.add(rows.first, queryToken), rows.end, plan.queryTokens, {},
           [&](Value row, ValueRange) {
             writeResults(b, op, plan, {row, slice.head, slice.place}, blank);
             return SmallVector<Value>();
           });
  };
  Value sink = readSink(b, op.getSinks(), slice.head);
  b.when(b.less(sequence, countSegments(b, plan)), [&] {
    SequenceRows rows = SequenceRows::read(b, batch, sequence);
    SequenceLength length = SequenceLength::read(b, plan, sequence, rows);
    Value hasSplits =
        b.bitAnd(b.less(b.i32(0), length.tokens), b.isNot(length.isBad));
    Value isOpen = b.less(queryToken, rows.count);
    if (plan.finishesRows()) {
      Value hasOne =
          b.equal(plan.scratch.read(b, sequence, SegmentField::FirstWorker),
                  plan.scratch.read(b, sequence, SegmentField::LastWorker));
      isOpen = b.bitAnd(isOpen, b.isNot(b.bitAnd(hasSplits, hasOne)));
    }
    b.when(isOpen, [&] {
      slice.row = b.add(rows.range.first, queryToken);
      SmallVector<Value> sums =
          addSplits(b, plan, outputs, slice, {sequence, queryToken, hasSplits},
                    startSums(b, outputs, length.isBad));
      writeResults(b, op, plan, slice, finish(b, sums, sink));
    });
    if (!rows.areBad)
      return;
    b.reportIf(rows.areBad, Fault::QueryRows, [&] { return sequence; });
    b.when(rows.areBad, [&] { writeBlanks(rows.range, /*areBad=*/true); });
  });
  if (!batch.queryStartLoc)
    return;
  b.when(b.equal(sequence, countSegments(b, plan)), [&] {
    RowRange owned = findOwnedRows(b, batch);
    writeBlanks({b.i32(0), owned.first}, /*areBad=*/false);
    writeBlanks({owned.end, b.extent(batch.query, 0)}, /*areBad=*/false);
  });
}

/// A row's stale owner does no harm, as that segment does not hold the row.
static std::pair<Splits, Value> findSplits(KernelBuilder &b,
                                           const SweepPlan &plan, Value row) {
  Value index =
      ReadOp::create(b, b.scratch(), plan.scratch.ownerOffset(b, row));
  index = b.min(index, b.saturatingSub(countSegments(b, plan), 1));
  Value length = plan.scratch.read(b, index, SegmentField::Length);
  Segment segment = readSegment(b, plan, index, length);
  Value queryToken = b.sub(row, segment.firstRow);
  Value holdsRow = b.bitAnd(b.less(queryToken, segment.count),
                            b.less(index, countSegments(b, plan)));
  return {{index, queryToken, b.bitAnd(holdsRow, b.less(b.i32(0), length))},
          holdsRow};
}

static void mergeSweeps(KernelBuilder &b, MergeOp op, ArrayRef<SweepPlan> plans,
                        bool hasManySplits, const Slice &slice) {
  Layout outputs = chooseOutputs(plans.front(), hasManySplits);
  const Batch &batch = plans.front().batch;
  Value sink = readSink(b, op.getSinks(), slice.head);
  b.when(b.less(slice.row, b.extent(batch.query, 0)), [&] {
    SmallVector<Splits> found;
    Value hasCache = b.materialize(b.getI1Type(), 0);
    Value hasChunk = b.materialize(b.getI1Type(), !batch.chunkKey);
    for (const SweepPlan &plan : plans) {
      auto [splits, holdsRow] = findSplits(b, plan, slice.row);
      found.push_back(splits);
      Value &has = plan.kind == SweepKind::Chunk ? hasChunk : hasCache;
      has = b.bitOr(holdsRow, has);
    }
    SmallVector<Value> sums = startSums(b, outputs);
    for (auto [plan, splits] : llvm::zip(plans, found))
      sums = addSplits(b, plan, chooseOutputs(plan, hasManySplits), slice,
                       splits, sums);
    SliceResults merged = finish(b, sums, sink);
    Value isLeftOut = b.isNot(b.bitAnd(hasCache, hasChunk));
    SmallVector<Value> results =
        b.changeIf(isLeftOut, {merged.output, merged.lse}, [&] {
          RowRange owned = findOwnedRows(b, batch);
          Value isOwned = b.bitAnd(b.atMost(owned.first, slice.row),
                                   b.less(slice.row, owned.end));
          SliceResults blank = blankResults(b, perColumn(outputs), isOwned);
          return SmallVector<Value>{blank.output, blank.lse};
        });
    writeResults(b, op, plans.front(), slice, {results[0], results[1]});
  });
}

/// Slices are numbered through the channels, the heads and then the tokens.
static Slice findSlice(KernelBuilder &b, const SweepPlan &plan, Value index,
                       bool hasManySplits) {
  int64_t slices = countSlices(plan, hasManySplits);
  return {b.div(index, slices * plan.queryHeads),
          b.rem(b.div(index, slices), plan.queryHeads),
          b.mul(b.rem(index, slices), plan.valueChannels() / slices)};
}

/// A prefill may have finished most rows. So the grid is only as large as the
/// chip holds at once, and a wave looks at many of its rows together.
static void mergeUnfinished(KernelBuilder &b, MergeOp op,
                            ArrayRef<SweepPlan> plans, int64_t rowsAtOnce) {
  const SweepPlan &plan = plans.front();
  Slice slice = findSlice(b, plan, WaveIdOp::create(b),
                          /*hasManySplits=*/false);
  Value count = b.extent(plan.batch.query, 0);
  constexpr int64_t turns = 128;
  Layout layout = Layout::rowMajor(turns, 1, 1, b.target.lanes);
  auto mergeFrom = [&](Value first, ValueRange) -> SmallVector<Value> {
    Value turn = b.iota(layout, Axis::Row);
    Value rows = b.add(b.mul(turn, rowsAtOnce), b.expand(first, layout));
    Value last = b.expand(b.sub(count, 1), layout);
    Value finished =
        b.load(b.scratch(), b.i64(0),
               plans.back().scratch.finishedOffset(b, b.min(rows, last)), 4,
               layout, b.getI32Type());
    Value isOpen = b.bitAnd(b.equal(finished, 0), b.atMost(rows, last));
    b.loopWhile(
        b.findFirst(isOpen),
        [&](ValueRange at) { return b.less(at[0], turns); },
        [&](ValueRange at) -> SmallVector<Value> {
          Value row = b.add(b.mul(at[0], rowsAtOnce), first);
          mergeSweeps(b, op, plans, /*hasManySplits=*/false,
                      {row, slice.head, slice.place});
          return {b.findFirst(
              b.bitAnd(isOpen, b.less(b.expand(at[0], layout), turn)))};
        });
    return {};
  };
  b.loop(slice.row, count, turns * rowsAtOnce, {}, mergeFrom);
}

static void mergeSlice(KernelBuilder &b, MergeOp op, ArrayRef<SweepPlan> plans,
                       Value index, bool hasManySplits) {
  const SweepPlan &plan = plans.front();
  Slice slice = findSlice(b, plan, index, hasManySplits);
  if (plan.kind == SweepKind::Only)
    mergeOnlySweep(b, op, plan, chooseOutputs(plan, hasManySplits), slice.row,
                   slice);
  else
    mergeSweeps(b, op, plans, hasManySplits, slice);
}

/// The most sequences for which narrow slices pay. A fixed grid gives a batch
/// of n sequences workers / n splits for each, and the narrow passes grow with
/// n.
static int64_t findSmallBatch(const SweepPlan &plan, int64_t narrowWaves) {
  int64_t slices = countSlices(plan, /*hasManySplits=*/true) * plan.queryHeads *
                   plan.queryTokens;
  auto breakEven = static_cast<int64_t>(
      std::sqrt(plan.workers * narrowWaves / (splitsPerNarrowPass * slices)));
  return std::min(plan.workers / manySplits, std::max<int64_t>(breakEven, 1));
}

/// Workgroups for an SM. Without such a budget, ptxas may save registers by
/// loading the outputs only once their logits have arrived.
static int64_t countResident(ArrayRef<SweepPlan> plans) {
  // Narrow slices take three times the registers of wide ones.
  size_t load = plans.size() * (plans.back().marksFinishedRows() ? 1 : 3);
  return load <= 3 ? 7 : 5;
}

void expandGrid(KernelBuilder &b, MergeOp op) {
  SmallVector<SweepPlan, 1> plans = SweepPlan::list(op.getBatch());
  const SweepPlan &plan = plans.front();
  auto setGrid = [&](Size slices) {
    b.setGrid(
        mergesPerWorkgroup,
        (slices * plan.queryHeads).toCount(plan.batch, mergesPerWorkgroup));
  };
  bool isOnly = plan.kind == SweepKind::Only;
  if (b.target.isa == Isa::NVPTX)
    b.setResident(countResident(plans));
  int64_t wide = countSlices(plan, /*hasManySplits=*/false);
  int64_t narrow = countSlices(plan, /*hasManySplits=*/true);
  if (plans.back().marksFinishedRows()) {
    // It leaves room for the next kernel to start. And with a multiple of a
    // workgroup's waves, none is left over to repeat a row.
    int64_t rows = mergesPerWorkgroup *
                   std::max<int64_t>(1, b.target.computeUnits *
                                            (countResident(plans) - 1) /
                                            (wide * plan.queryHeads));
    setGrid(Size{rows * wide});
    return mergeUnfinished(b, op, plans, rows);
  }
  Value wave = WaveIdOp::create(b);
  Size padding{plan.batch.queryStartLoc ? plan.queryTokens : 0};
  Size tokens = isOnly ? boundSegments(plan) + padding : Size{.perRow = 1};
  int64_t narrowWaves = narrowWavesPerUnit * plan.schedule.getWorkgroups();
  int64_t smallBatch = findSmallBatch(plan, narrowWaves);
  if (smallBatch == 0) {
    bool hasMany = plan.schedule.getSplits() >= manySplits;
    setGrid(tokens * (hasMany ? narrow : wide));
    return mergeSlice(b, op, plans, wave, hasMany);
  }
  int64_t fewTokens = smallBatch * plan.queryTokens + tokens.constant;
  int64_t extra = std::min<int64_t>(
      fewTokens * narrow, llvm::divideCeil(narrowWaves, plan.queryHeads));
  setGrid(tokens * wide + Size{extra});
  Value count = tokens.evaluate(b, plan.batch);
  Value isSmall = b.atMost(count, fewTokens);
  int64_t stride = extra * plan.queryHeads;
  b.when(b.bitAnd(isSmall, b.less(wave, stride)), [&] {
    b.loop(wave,
           b.mul(b.resize(count, wave.getType()), narrow * plan.queryHeads),
           stride, {}, [&](Value index, ValueRange) {
             mergeSlice(b, op, plans, index, /*hasManySplits=*/true);
             return SmallVector<Value>();
           });
  });
  b.when(b.isNot(isSmall),
         [&] { mergeSlice(b, op, plans, wave, /*hasManySplits=*/false); });
}

} // namespace mlir::kvq::wg
