// Attention's driver. How it cuts a sequence depends on that sequence alone, so
// no result depends on the threads or on the rest of the batch.

#include "Kernels.h"
#include "Plan.h"

namespace mlir::kvq::cpu {

using namespace wg;

/// Shorter ones would spend their time on their queries and their records.
static constexpr int64_t shortestSplit = 512;
/// Room for enough splits to keep many threads busy between two merges.
static constexpr int64_t usualRecordBytes = 16 << 20;
/// Fewer would not be worth handing to another thread.
static constexpr int64_t recordsPerMergeTask = 128;

Value firstSeen(VectorBuilder &b, const Batch &batch, Value position) {
  return batch.window != 0 ? b.nonNegative(b.sub(position, batch.window - 1))
                           : b.zeros(position.getType());
}

Value endSeen(VectorBuilder &b, const Batch &batch, Value position,
              Value length) {
  Value end = b.add(position, 1);
  if (batch.lookahead == 0)
    return end;
  Value later = b.signedMin(b.add(end, batch.lookahead), length);
  return b.select(b.signedLess(position, 0), end, later);
}

namespace {
struct Sequence {
  Value index, length;
  /// Its tokens before those of the raw chunk.
  Value cached;
  /// Its query rows, as far as they lie within the query.
  Value firstRow, endRow;
  Value isBad;
};

class Planner {
public:
  Planner(TaskBuilder &driver, ArrayRef<KernelOp> kernels);
  void run();

private:
  LLVM::LLVMFuncOp buildSweepTask(ArrayRef<KernelOp> kernels);
  LLVM::LLVMFuncOp buildMergeTask();

  Value readIndex(Value tensor, Value index);
  Sequence readSequence(Value index);
  /// For a sequence of that many query rows.
  Value countMostSplits(Value rows);
  /// What the cache's splits of one segment leave for each head.
  int64_t countMostCacheRecords() const {
    return std::max(segmentRows,
                    mostSplits * std::min(segmentRows, longestSpeculation));
  }
  void addSegment(const Sequence &sequence, Value firstRow);
  void addCacheSplits(const Sequence &sequence, Split all, Value rows);
  void addSplit(Split split, Value rows);
  void clearRows(Value first, Value end);
  void runPlan();

  Value get(Value variable) { return b.load(b.getI64Type(), variable); }
  Value indexOf(SweepKind kind);

  TaskBuilder &b;
  MergeOp merge;
  Batch batch;
  SmallVector<Sweep, 1> sweeps;
  /// The most of any sweep. A segment has rows that every sweep can take.
  int64_t tasksPerSplit = 0, step = 0, mostSplits = 0, segmentRows;
  int64_t mergeTasksPerSegment;
  LLVM::LLVMFuncOp sweepTask, mergeTask;
  std::optional<Plan> plan;
  /// In rows.
  Value recordCapacity;
  /// Variables: what the plan holds so far.
  Value segments, splits, records;
};
} // namespace

Planner::Planner(TaskBuilder &driver, ArrayRef<KernelOp> kernels)
    : b(driver), merge(cast<MergeOp>(KernelOp(kernels.back()).getGrid())),
      batch(merge.getBatch().getDefiningOp<BatchOp>()),
      sweeps(std::move(*Sweep::list(batch))), segmentRows(batch.maxQueryLen),
      segments(b.variable()), splits(b.variable()), records(b.variable()) {
  for (const Sweep &sweep : sweeps) {
    tasksPerSplit = std::max(tasksPerSplit, countTasksOfSplit(sweep));
    step = std::max(step, sweep.stepTokens);
    if (sweep.readsCache())
      mostSplits = std::max(mostSplits, sweep.schedule.getSplits());
    if (sweep.cutsSequences())
      segmentRows = std::min(segmentRows, sweep.queryTokens);
  }
  mergeTasksPerSegment = llvm::divideCeil(
      countMostCacheRecords() * sweeps.front().queryHeads, recordsPerMergeTask);
  sweepTask = buildSweepTask(kernels.drop_back().take_back(sweeps.size()));
  mergeTask = buildMergeTask();
}

static Plan findPlan(TaskBuilder &task, const Sweep &sweep) {
  return {task, sweep, task.load(task.getPointerType(), task.planAddress())};
}

/// Neighbouring tasks read the same tokens, whose heads share cache lines.
LLVM::LLVMFuncOp Planner::buildSweepTask(ArrayRef<KernelOp> kernels) {
  TaskBuilder any(b.lowering, "kvq.sweep");
  Value sweepIndex = findPlan(any, sweeps.front())
                         .read<Split>(any.div(any.taskIndex(), tasksPerSplit))
                         .sweep;
  for (auto [index, each] : llvm::enumerate(kernels)) {
    KernelOp kernel = each;
    TaskBuilder task(b.lowering, kernel.getName());
    Plan given = findPlan(task, sweeps[index]);
    auto split = given.read<Split>(task.div(task.taskIndex(), tasksPerSplit));
    lowerSweep(task, cast<wg::ForEachSplitOp>(kernel.getGrid()), given, split,
               task.rem(task.taskIndex(), tasksPerSplit));
    any.when(any.equal(sweepIndex, index), [&] {
      LLVM::CallOp::create(any, task.finish(),
                           ValueRange{any.planAddress(), any.taskIndex()});
    });
  }
  return any.finish();
}

LLVM::LLVMFuncOp Planner::buildMergeTask() {
  const int64_t heads = sweeps.front().queryHeads;
  TaskBuilder task(b.lowering, merge->getParentOfType<KernelOp>().getName());
  Plan given = findPlan(task, sweeps.front());
  auto segment =
      given.read<Segment>(task.div(task.taskIndex(), mergeTasksPerSegment));
  Value all = task.mul(segment.rows, heads);
  Value each = task.ceilDiv(all, mergeTasksPerSegment);
  Value first =
      task.mul(task.rem(task.taskIndex(), mergeTasksPerSegment), each);
  task.forEach(
      first, task.min(all, task.add(first, each)), 1, [&](Value query) {
        Value row = task.div(query, heads);
        mergeRow(task, merge, given, segment, row, task.rem(query, heads));
      });
  return task.finish();
}

Value Planner::readIndex(Value tensor, Value index) {
  return b.signedIndex(b.load(b.getI32Type(), b.view(tensor).at(b, index)));
}

/// As unsigned, a negative index lies above every limit too.
Sequence Planner::readSequence(Value index) {
  Value width = b.view(batch.blockTable).sizes[1];
  Value length = batch.isSparse() ? width : readIndex(batch.seqLens, index);
  Value first = index, end = b.add(index, 1);
  Value isBad = b.zeros(b.getI1Type());
  auto refuseAbove = [&](Value value, Value limit) {
    isBad = b.bitOr(isBad, b.less(limit, value));
  };
  if (batch.queryStartLoc) {
    Value rows = b.view(batch.query).sizes[0];
    first = readIndex(batch.queryStartLoc, first);
    end = readIndex(batch.queryStartLoc, end);
    refuseAbove(first, end);
    refuseAbove(end, rows);
    refuseAbove(b.sub(end, first), b.index(batch.maxQueryLen));
    first = b.signedMin(b.nonNegative(first), rows);
    end = b.min(end, rows);
  }
  Value cached =
      batch.chunkKey ? b.saturatingSub(length, b.sub(end, first)) : length;
  const View &cache = b.view(batch.cache);
  Value tableTokens = b.mul(width, cache.sizes[1]);
  refuseAbove(cached, b.mul(tableTokens, b.min(cache.sizes[0], 1)));
  if (batch.ropeTable)
    refuseAbove(cached, b.mul(b.view(batch.ropeTable).sizes[0], ropePeriod));
  // No token of a bad sequence is read.
  Value isGood = b.isNot(isBad);
  return {index,
          b.select(isGood, length, 0),
          b.select(isGood, cached, 0),
          first,
          end,
          b.toI64(isBad)};
}

Value Planner::indexOf(SweepKind kind) {
  return b.index(std::ranges::find(sweeps, kind, &Sweep::kind) -
                 sweeps.begin());
}

/// Many rows give the threads enough segments.
Value Planner::countMostSplits(Value rows) {
  return b.max(b.div(b.index(mostSplits * longestSpeculation),
                     b.max(rows, longestSpeculation)),
               1);
}

void Planner::addSplit(Split split, Value rows) {
  b.when(b.signedLess(split.first, split.end), [&] {
    split.segment = get(segments);
    split.firstRecord = get(records);
    Value index = get(splits);
    plan->write(split, index);
    b.store(b.add(index, 1), splits);
    b.store(b.add(split.firstRecord, rows), records);
  });
}

void Planner::addCacheSplits(const Sequence &sequence, Split all, Value rows) {
  Value allRows = b.sub(sequence.endRow, sequence.firstRow);
  all.sweep = b.index(0);
  if (batch.maxQueryLen > longestSpeculation)
    all.sweep = b.select(b.atMost(allRows, sweeps.front().queryTokens),
                         all.sweep, indexOf(SweepKind::Long));
  Value begin = b.bitAnd(all.first, -step);
  Value tokens = b.signedMax(b.sub(all.end, begin), 1);
  Value count = b.max(b.div(tokens, shortestSplit), 1);
  count = b.min(count, countMostSplits(allRows));
  Value each = b.add(b.div(b.sub(tokens, 1), count), 1);
  each = b.mul(b.ceilDiv(each, step), step);
  b.forEach(begin, all.end, each, [&](Value first) {
    Split split = all;
    split.first = b.max(first, all.first);
    split.end = b.min(b.add(first, each), all.end);
    addSplit(split, rows);
  });
}

/// Beside the cache's splits, a segment has one of raw tokens and one of the
/// chunk.
static constexpr int64_t mostOtherSplits = 2;

void Planner::addSegment(const Sequence &sequence, Value firstRow) {
  Value laterRows = b.sub(sequence.endRow, firstRow);
  Value rows = b.min(laterRows, segmentRows);
  Value most = b.add(countMostSplits(b.sub(sequence.endRow, sequence.firstRow)),
                     mostOtherSplits);
  Value entries = get(segments);
  entries = b.add(b.max(entries, get(splits)), most);
  Value isFull = b.less(b.index(Plan::capacity), entries);
  Value needed = b.mul(most, rows);
  isFull = b.bitOr(isFull, b.less(recordCapacity, b.add(needed, get(records))));
  b.when(isFull, [&] { runPlan(); });

  Segment segment{.sequence = sequence.index,
                  .firstRow = firstRow,
                  .rows = rows,
                  .position = b.sub(sequence.length, laterRows),
                  .length = sequence.length,
                  .firstRecord = get(records),
                  .isBad = sequence.isBad};
  Value splitsBefore = get(splits);
  Value first = firstSeen(b, batch, segment.position);
  Value end = endSeen(b, batch, b.add(segment.position, b.sub(rows, 1)),
                      sequence.length);
  Split cached{.first = first,
               .end = b.signedMin(end, sequence.cached),
               .shift = b.index(0)};
  if (batch.rawCache) {
    const FormatFields format = batch.format();
    Value firstRecent =
        b.signedMax(b.sub(sequence.length, format.rawLast), format.rawFirst);
    Value gap = b.sub(firstRecent, format.rawFirst);
    auto amongRaw = [&](Value token) {
      Value leading = b.signedMin(token, format.rawFirst);
      return b.signedMax(leading, b.sub(token, gap));
    };
    addSplit({.sweep = indexOf(SweepKind::Raw),
              .first = amongRaw(cached.first),
              .end = amongRaw(cached.end),
              .shift = gap},
             rows);
    cached.first = b.signedMax(cached.first, format.rawFirst);
    cached.end = b.signedMin(cached.end, firstRecent);
  }
  addCacheSplits(sequence, cached, rows);
  if (batch.chunkKey)
    addSplit({.sweep = indexOf(SweepKind::Chunk),
              .first = b.signedMax(first, sequence.cached),
              .end = end,
              .shift = b.sub(sequence.endRow, sequence.length)},
             rows);
  segment.splits = b.sub(get(splits), splitsBefore);
  Value index = get(segments);
  plan->write(segment, index);
  b.store(b.add(index, 1), segments);
}

void Planner::runPlan() {
  b.runTasks(sweepTask, b.mul(get(splits), tasksPerSplit));
  b.runTasks(mergeTask, b.mul(get(segments), mergeTasksPerSegment));
  for (Value variable : {segments, splits, records})
    b.store(b.index(0), variable);
}

void Planner::clearRows(Value first, Value end) {
  if (!batch.queryStartLoc)
    return;
  b.forEach(first, end, 1, [&](Value row) {
    b.forEach(0, sweeps.front().queryHeads, 1,
              [&](Value head) { clearRow(b, merge, row, head); });
  });
}

void Planner::run() {
  const int64_t rowBytes = Plan::rowBytes(sweeps.front());
  const int64_t ofOneSegment =
      countMostCacheRecords() + mostOtherSplits * segmentRows;
  Value rows = b.view(batch.query).sizes[0];
  recordCapacity = b.min(b.mul(rows, mostSplits + mostOtherSplits),
                         std::max(ofOneSegment, usualRecordBytes / rowBytes));
  auto [allocation, address] = b.allocateBytes(
      b.add(b.mul(recordCapacity, rowBytes), Plan::headerBytes()));
  b.store(address, b.planAddress());
  plan.emplace(b, sweeps.front(), address);

  auto addSequence = [&](Value index, ValueRange ownedRows) -> Values {
    Sequence sequence = readSequence(index);
    clearRows(ownedRows[0], sequence.firstRow);
    b.forEach(sequence.firstRow, sequence.endRow, segmentRows,
              [&](Value row) { addSegment(sequence, row); });
    return {b.max(ownedRows[0], sequence.endRow)};
  };
  Value sequences = b.view(batch.sequences()).sizes[0];
  clearRows(b.accumulate(0, sequences, 1, b.index(0), addSequence)[0], rows);
  runPlan();
  b.release(allocation);
}

void lowerAttention(TaskBuilder &driver, ArrayRef<KernelOp> kernels) {
  Planner(driver, kernels).run();
}

} // namespace mlir::kvq::cpu
