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
static constexpr int64_t fewSplits = 2;
static constexpr int64_t mostTogether = 4;
/// The workgroups that a compute unit holds. Without such a budget, ptxas may
/// save registers by loading the outputs only once their logits have arrived.
static constexpr int64_t resident = 4;
static constexpr int64_t mergesPerWorkgroup = 4;
static constexpr size_t sumsOfSlice = 3;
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
  int64_t splits = std::max(
      plan.cutsSequences() || plan.finishesRows() ? fewSplits : splitsOfDecode,
      (hasManySplits ? mostSplitsPerLane : 2) * splitsAcrossLanes);
  return Layout::rowMajor(splits, channels, channelsPerLane, lanes);
}

static int64_t countSlices(const SweepPlan &plan, bool hasManySplits) {
  return plan.valueChannels() /
         chooseOutputs(plan, hasManySplits).extent(Axis::Column);
}

/// The neighbouring slices of one row that a wave takes at once. They share the
/// search for their splits, and the wait for their records.
static int64_t countTogether(const SweepPlan &plan, bool hasManySplits) {
  int64_t ofRow = countSlices(plan, hasManySplits) * plan.queryHeads;
  return hasManySplits ? 1 : std::gcd(ofRow, mostTogether);
}

/// The waves that one row takes.
static int64_t countWaves(const SweepPlan &plan, bool hasManySplits) {
  return countSlices(plan, hasManySplits) * plan.queryHeads /
         countTogether(plan, hasManySplits);
}

/// For each slice the shift, and partial sums of the output and the mass. A
/// mass that starts as NaN makes both results NaN.
static SmallVector<Value> startSums(KernelBuilder &b, const Layout &outputs,
                                    size_t slices, Value isBad = {}) {
  Layout logits = perRow(outputs);
  Value mass = isBad ? b.select(isBad, b.f32(NAN), 0) : b.f32(0);
  SmallVector<Value> sums;
  while (sums.size() < slices * sumsOfSlice)
    sums.append({b.fill(perColumn(logits), initialShift),
                 b.fill(outputs.partialSums(), 0),
                 b.expand(mass, logits.partialSums())});
  return sums;
}

static SmallVector<Value> addSplits(KernelBuilder &b, const SweepPlan &plan,
                                    const Layout &outputs,
                                    ArrayRef<Slice> slices,
                                    const Splits &splits, ValueRange sums) {
  const Scratch &scratch = plan.scratch;
  Layout logits = perRow(outputs);
  // They mean nothing without `splits.exist`.
  Value first = scratch.read(b, splits.segment, SegmentField::FirstWorker);
  Value last = scratch.read(b, splits.segment, SegmentField::LastWorker);
  auto addStep = [&](Value start, ValueRange carried) {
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
        isFirst, b.expand(scratch.rowOffset(b, slices.front().row), logits),
        offsets);
    auto load = [&](Value base, const Layout &layout) {
      return b.load(b.scratch(), base, offsets, widestAccess, layout,
                    b.getF32Type());
    };
    // All loads come before the first branch, so they are under way together.
    auto records = llvm::map_to_vector(slices, [&](const Slice &slice) {
      Value record = b.wideMul(slice.head, scratch.recordBytes);
      return SliceResults{
          load(b.add(record, b.wideMul(slice.place, 4)), outputs),
          load(b.add(record, scratch.lseOffset), logits)};
    });
    SmallVector<Value> added;
    for (auto [index, record] : llvm::enumerate(records)) {
      ValueRange own = carried.slice(index * sumsOfSlice, sumsOfSlice);
      Value lse = b.select(exists, record.lse, negativeInfinity);
      auto step = SoftmaxStepOp::create(b, lse.getType(), own[0].getType(),
                                        own.drop_front().getTypes(), lse,
                                        own[0], own.drop_front());
      Value weights = step.getWeights();
      added.append({step.getNewShift(),
                    AccumulateOp::create(b, step.getNewSums()[0], record.output,
                                         b.expand(weights, outputs)),
                    AccumulateOp::create(b, step.getNewSums()[1], weights,
                                         b.fill(logits, 1))});
    }
    return added;
  };
  // Under a branch, the reads of the bounds would wait for `splits.exist`.
  Value end = b.select(splits.exist, b.add(last, 1), first);
  return b.loop(first, end, outputs.extent(Axis::Row), sums, addStep)
      ->getResults();
}

/// One for each slice, which is null without sinks.
static SmallVector<Value> readSinks(KernelBuilder &b, Value sinks,
                                    ArrayRef<Slice> slices) {
  return llvm::map_to_vector(slices, [&](const Slice &slice) -> Value {
    if (!sinks)
      return {};
    Value pointer = b.pointer(sinks, 4);
    return b.reinterpret(ReadOp::create(b, pointer, b.wideMul(slice.head, 4)),
                         b.getF32Type());
  });
}

static SmallVector<Slice> inRow(ArrayRef<Slice> slices, Value row) {
  return llvm::map_to_vector(slices, [&](const Slice &slice) {
    return Slice{row, slice.head, slice.place};
  });
}

static SliceResults finish(KernelBuilder &b, ValueRange sums, size_t slice,
                           Value sink) {
  sums = sums.drop_front(slice * sumsOfSlice);
  Merged merged{sums[0], b.reduceColumns(Combiner::Sum, sums[1]),
                b.reduceColumns(Combiner::Sum, sums[2])};
  if (sink)
    merged = addSink(b, sink, merged);
  return {b.mul(merged.sum, b.expand(normalizer(b, merged.mass), merged.sum)),
          b.mul(b.add(merged.shift, b.log2(merged.mass)), std::numbers::ln2)};
}

/// The slices' row counts through the query tokens that each sequence may have.
/// With `query_start_loc`, one more sequence stands for the padding rows.
static void mergeOnlySweep(KernelBuilder &b, MergeOp op, const SweepPlan &plan,
                           const Layout &outputs, ArrayRef<Slice> slices) {
  const Batch &batch = plan.batch;
  Value index = slices.front().row;
  Value sequence = b.div(index, plan.queryTokens);
  Value queryToken = b.rem(index, plan.queryTokens);
  auto writeBlanks = [&](RowRange rows, bool areBad) {
    SliceResults blank = blankResults(b, perColumn(outputs),
                                      b.materialize(b.getI1Type(), areBad));
    b.loop(b.add(rows.first, queryToken), rows.end, plan.queryTokens, {},
           [&](Value row, ValueRange) {
             for (const Slice &slice : inRow(slices, row))
               writeResults(b, op, plan, slice, blank);
             return SmallVector<Value>();
           });
  };
  SmallVector<Value> sinks = readSinks(b, op.getSinks(), slices);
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
      auto own = inRow(slices, b.add(rows.range.first, queryToken));
      SmallVector<Value> sums =
          addSplits(b, plan, outputs, own, {sequence, queryToken, hasSplits},
                    startSums(b, outputs, own.size(), length.isBad));
      for (auto [number, slice, sink] : llvm::enumerate(own, sinks))
        writeResults(b, op, plan, slice, finish(b, sums, number, sink));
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
                        bool hasManySplits, ArrayRef<Slice> slices) {
  Value row = slices.front().row;
  Layout outputs = chooseOutputs(plans.front(), hasManySplits);
  const Batch &batch = plans.front().batch;
  SmallVector<Value> sinks = readSinks(b, op.getSinks(), slices);
  b.when(b.less(row, b.extent(batch.query, 0)), [&] {
    SmallVector<Splits> found;
    Value hasCache = b.materialize(b.getI1Type(), 0);
    Value hasChunk = b.materialize(b.getI1Type(), !batch.chunkKey);
    for (const SweepPlan &plan : plans) {
      auto [splits, holdsRow] = findSplits(b, plan, row);
      found.push_back(splits);
      Value &has = plan.kind == SweepKind::Chunk ? hasChunk : hasCache;
      has = b.bitOr(holdsRow, has);
    }
    SmallVector<Value> sums = startSums(b, outputs, slices.size());
    for (auto [plan, splits] : llvm::zip(plans, found))
      sums = addSplits(b, plan, chooseOutputs(plan, hasManySplits), slices,
                       splits, sums);
    SmallVector<Value> results;
    for (auto [number, sink] : llvm::enumerate(sinks)) {
      SliceResults merged = finish(b, sums, number, sink);
      results.append({merged.output, merged.lse});
    }
    Value isLeftOut = b.isNot(b.bitAnd(hasCache, hasChunk));
    results = b.changeIf(isLeftOut, results, [&] {
      RowRange owned = findOwnedRows(b, batch);
      Value isOwned =
          b.bitAnd(b.atMost(owned.first, row), b.less(row, owned.end));
      SliceResults blank = blankResults(b, perColumn(outputs), isOwned);
      SmallVector<Value> blanks;
      while (blanks.size() < results.size())
        blanks.append({blank.output, blank.lse});
      return blanks;
    });
    for (auto [number, slice] : llvm::enumerate(slices))
      writeResults(b, op, plans.front(), slice,
                   {results[2 * number], results[2 * number + 1]});
  });
}

/// Slices are numbered through the channels, the heads and then the tokens.
static SmallVector<Slice> findSlices(KernelBuilder &b, const SweepPlan &plan,
                                     Value wave, bool hasManySplits) {
  int64_t ofHead = countSlices(plan, hasManySplits);
  int64_t together = countTogether(plan, hasManySplits);
  int64_t waves = countWaves(plan, hasManySplits);
  Value row = b.div(wave, waves);
  Value first = b.mul(b.rem(wave, waves), together);
  return llvm::map_to_vector(llvm::seq(together), [&](int64_t later) {
    Value index = b.add(first, later);
    return Slice{row, b.div(index, ofHead),
                 b.mul(b.rem(index, ofHead), plan.valueChannels() / ofHead)};
  });
}

/// A prefill may have finished most rows. So the grid is only as large as the
/// chip holds at once, and a wave looks at many of its rows together.
static void mergeUnfinished(KernelBuilder &b, MergeOp op,
                            ArrayRef<SweepPlan> plans, int64_t rowsAtOnce) {
  const SweepPlan &plan = plans.front();
  auto slices = findSlices(b, plan, WaveIdOp::create(b),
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
                      inRow(slices, row));
          return {b.findFirst(
              b.bitAnd(isOpen, b.less(b.expand(at[0], layout), turn)))};
        });
    return {};
  };
  b.loop(slices.front().row, count, turns * rowsAtOnce, {}, mergeFrom);
}

static void mergeSlices(KernelBuilder &b, MergeOp op, ArrayRef<SweepPlan> plans,
                        Value index, bool hasManySplits) {
  const SweepPlan &plan = plans.front();
  auto slices = findSlices(b, plan, index, hasManySplits);
  if (plan.kind == SweepKind::Only)
    mergeOnlySweep(b, op, plan, chooseOutputs(plan, hasManySplits), slices);
  else
    mergeSweeps(b, op, plans, hasManySplits, slices);
}

/// The most sequences for which narrow slices pay. A fixed grid gives a batch
/// of n sequences workers / n splits for each, and the narrow passes grow with
/// n.
static int64_t findSmallBatch(const SweepPlan &plan, int64_t narrowWaves) {
  int64_t slices = countWaves(plan, /*hasManySplits=*/true) * plan.queryTokens;
  auto breakEven = static_cast<int64_t>(
      std::sqrt(plan.workers * narrowWaves / (splitsPerNarrowPass * slices)));
  return std::min(plan.workers / manySplits, std::max<int64_t>(breakEven, 1));
}

void expandGrid(KernelBuilder &b, MergeOp op) {
  SmallVector<SweepPlan, 1> plans = SweepPlan::list(op.getBatch());
  const SweepPlan &plan = plans.front();
  auto setGrid = [&](Size waves) {
    b.setGrid(mergesPerWorkgroup,
              waves.toCount(plan.batch, mergesPerWorkgroup));
  };
  bool isOnly = plan.kind == SweepKind::Only;
  if (b.target.isa == Isa::NVPTX)
    b.setResident(resident);
  int64_t wide = countWaves(plan, /*hasManySplits=*/false);
  int64_t narrow = countWaves(plan, /*hasManySplits=*/true);
  if (plans.back().marksFinishedRows()) {
    // It leaves room for the next kernel to start. And with a multiple of a
    // workgroup's waves, none is left over to repeat a row.
    int64_t workgroups = b.target.computeUnits * resident * 7 / 8;
    int64_t rows = mergesPerWorkgroup * std::max<int64_t>(1, workgroups / wide);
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
    return mergeSlices(b, op, plans, wave, hasMany);
  }
  int64_t fewTokens = smallBatch * plan.queryTokens + tokens.constant;
  int64_t extra = std::min<int64_t>(
      fewTokens * narrow, llvm::alignTo(narrowWaves, plan.queryHeads));
  // Where most rows are finished, starting a wave for each would take longest.
  bool takesTurns = plan.finishesRows();
  int64_t atOnce = b.target.computeUnits * resident * mergesPerWorkgroup;
  setGrid(takesTurns ? Size{std::max(atOnce, extra)}
                     : tokens * wide + Size{extra});
  Value count = tokens.evaluate(b, plan.batch);
  auto countAll = [&](int64_t ofRow) {
    return b.mul(b.resize(count, wave.getType()), ofRow);
  };
  auto mergeEach = [&](Value first, Value end, int64_t stride, bool hasMany) {
    b.loop(first, end, stride, {}, [&](Value index, ValueRange) {
      mergeSlices(b, op, plans, index, hasMany);
      return SmallVector<Value>();
    });
  };
  Value isSmall = b.atMost(count, fewTokens);
  b.when(b.bitAnd(isSmall, b.less(wave, extra)),
         [&] { mergeEach(wave, countAll(narrow), extra, /*hasMany=*/true); });
  b.when(b.isNot(isSmall), [&] {
    if (!takesTurns)
      return mergeSlices(b, op, plans, wave, /*hasManySplits=*/false);
    // Neighbouring turns are mostly of one row, whose splits are then in L1.
    Value all = countAll(wide);
    Value turns = b.ceilDiv(all, atOnce);
    Value first = b.mul(wave, turns);
    mergeEach(first, b.min(b.add(first, turns), all), 1, /*hasMany=*/false);
  });
}

} // namespace mlir::kvq::wg
