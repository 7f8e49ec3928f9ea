// The kernel that describes every sweep's segments, a wave for each.

#include "Segments.h"

#include "Visibility.h"

namespace mlir::kvq::tile {

static constexpr int64_t segmentsPerWorkgroup = 4;

static Value clampRow(KernelBuilder &b, PagedAttentionOp op, Value row) {
  return b.min(b.nonNegative(row), b.matching(b.extent(op.getQuery(), 0), row));
}

static Value countRows(KernelBuilder &b, PagedAttentionOp op, Value first,
                       Value next) {
  return b.min(b.saturatingSub(next, first), *op.getMaxQueryLen());
}

/// All of a sequence's rows, with no horizon yet.
static Segment readSequence(KernelBuilder &b, PagedAttentionOp op,
                            Value sequence) {
  Value starts = op.getQueryStartLoc();
  if (!starts)
    return {sequence, sequence, b.i32(1)};
  Value pointer = b.pointer(starts, 4);
  auto readStart = [&](int64_t index) {
    Value offset = b.wideMul(b.add(sequence, index), 4);
    return clampRow(b, op, ReadOp::create(b, pointer, offset));
  };
  Value first = readStart(0);
  return {sequence, first, countRows(b, op, first, readStart(1))};
}

Segment Segment::read(KernelBuilder &b, const AttentionPlan &plan, Value index,
                      Value length) {
  if (plan.sweep == Sweep::Only) {
    Segment whole = readSequence(b, plan.op, index);
    whole.horizon = length;
    return whole;
  }
  auto field = [&](SegmentField name) {
    return plan.scratch.read(b, index, name);
  };
  return {field(SegmentField::Sequence), field(SegmentField::FirstRow),
          field(SegmentField::Count), field(SegmentField::Horizon)};
}

Value countSegments(KernelBuilder &b, const AttentionPlan &plan) {
  Value batch = b.extent(plan.op.getSeqLens(), 0);
  if (!plan.cutsSequences())
    return batch;
  Value whole = b.div(b.extent(plan.op.getQuery(), 0), plan.queryTokens);
  return b.select(b.equal(batch, 0), batch, b.add(batch, whole));
}

Size boundSegments(const AttentionPlan &plan) {
  return {.perSequence = plan.queryTokens,
          .perRow = plan.cutsSequences() ? 1 : 0};
}

/// The sequence that holds `segment`, and the segments before that sequence.
/// Past the last segment, the sequence is the batch's size.
static std::pair<Value, Value>
findSequence(KernelBuilder &b, const AttentionPlan &plan, Value segment) {
  int64_t lanes = b.target.lanes;
  Layout layout = Layout::rowMajor(lanes, 1, 1, lanes);
  Value batch = b.extent(plan.op.getSeqLens(), 0);
  Value starts = b.pointer(plan.op.getQueryStartLoc(), 4);
  auto countsFrom = [&](Value first) {
    Value sequences = b.iota(layout, Axis::Row);
    sequences = b.add(sequences, b.expand(first, layout));
    Value end = b.expand(batch, layout);
    auto loadStart = [&](int64_t later) {
      Value offsets = b.wideMul(b.min(b.add(sequences, later), end), 4);
      return clampRow(
          b, plan.op,
          b.load(starts, b.i64(0), offsets, 4, layout, b.getI32Type()));
    };
    Value firstRows = loadStart(0);
    Value rows = countRows(b, plan.op, firstRows, loadStart(1));
    Value isOwn =
        b.less(b.materialize(rows.getType(), plan.skippedQueryTokens), rows);
    return b.select(isOwn, b.ceilDiv(rows, plan.queryTokens), 0);
  };
  auto [sequence, before] = b.locate(segment, batch, lanes, countsFrom);
  return {b.min(sequence, batch), before};
}

/// Segment `index`, which may be empty, and the whole of its sequence.
static std::pair<Segment, Segment>
cutSegment(KernelBuilder &b, const AttentionPlan &plan, Value index) {
  if (!plan.cutsSequences()) {
    Segment whole = readSequence(b, plan.op, index);
    Value fits = b.atMost(whole.count, plan.queryTokens);
    return {{index, whole.firstRow, b.select(fits, whole.count, 0)}, whole};
  }
  auto [sequence, before] = findSequence(b, plan, index);
  Value last = b.sub(b.extent(plan.op.getSeqLens(), 0), 1);
  Segment whole = readSequence(b, plan.op, b.min(sequence, last));
  Value skipped = b.mul(b.sub(index, before), plan.queryTokens);
  skipped = b.select(b.atMost(sequence, last), skipped, whole.count);
  return {{whole.sequence, b.add(whole.firstRow, skipped),
           b.min(b.sub(whole.count, skipped), plan.queryTokens)},
          whole};
}

/// Sets the segment's horizon, and gives the tokens to read for it.
static Value measureSegment(KernelBuilder &b, const AttentionPlan &plan,
                            const Segment &whole, Segment &segment) {
  PagedAttentionOp op = plan.op;
  Value lengths = b.pointer(op.getSeqLens(), 4);
  Value stated =
      b.nonNegative(ReadOp::create(b, lengths, b.wideMul(whole.sequence, 4)));
  Value raw = op.getChunkKey() ? b.min(stated, whole.count) : b.i32(0);
  Value own = raw;
  Value all = raw;
  if (plan.sweep != Sweep::Chunk) {
    Value cached = b.sub(stated, raw);
    own = b.min(cached, plan.maxLength(b));
    all = b.add(own, raw);
  }
  Value end = b.add(whole.firstRow, whole.count);
  Value laterRows = b.sub(end, b.add(segment.firstRow, segment.count));
  segment.horizon = b.saturatingSub(all, laterRows);

  Value length = b.min(segment.horizon, own);
  if (Value firstSeen = Visibility(b, plan, segment).firstToken())
    length = b.select(b.less(firstSeen, length), length, 0);
  return b.select(b.equal(segment.count, 0), segment.count, length);
}

static void describeSegment(KernelBuilder &b, const AttentionPlan &plan,
                            Value index) {
  auto [segment, whole] = cutSegment(b, plan, index);
  Value length = measureSegment(b, plan, whole, segment);

  const Scratch &scratch = plan.scratch;
  Value lengthOffset = scratch.lengthOffset(b, index);
  WriteOp::create(b, length, b.scratch(), lengthOffset);
  scratch.write(b, index, SegmentField::Sequence, segment.sequence);
  scratch.write(b, index, SegmentField::FirstRow, segment.firstRow);
  scratch.write(b, index, SegmentField::Count, segment.count);
  scratch.write(b, index, SegmentField::Horizon, segment.horizon);

  Layout layout = Layout::rowMajor(llvm::PowerOf2Ceil(plan.queryTokens), 1, 1,
                                   b.target.lanes);
  Value token = b.iota(layout, Axis::Row);
  Value exists = b.less(token, b.expand(segment.count, layout));
  Value offsets =
      scratch.ownerOffset(b, b.add(token, b.expand(segment.firstRow, layout)));
  Value owner = b.expand(index, layout);
  b.store(owner, b.scratch(), offsets, exists, 4);
}

void buildSegmentsKernel(const KernelSource &source,
                         ArrayRef<AttentionPlan> plans) {
  const AttentionPlan *finest = &plans.front();
  for (const AttentionPlan &plan : plans)
    if (plan.cutsSequences() &&
        (!finest->cutsSequences() || plan.queryTokens < finest->queryTokens))
      finest = &plan;
  KernelBuilder b(source, "segments", segmentsPerWorkgroup,
                  boundSegments(*finest).toCount(
                      source, finest->queryTokens * segmentsPerWorkgroup));
  Value wave = WaveIdOp::create(b);
  for (const AttentionPlan &plan : plans)
    b.when(b.less(wave, countSegments(b, plan)),
           [&] { describeSegment(b, plan, wave); });
}

} // namespace mlir::kvq::tile
