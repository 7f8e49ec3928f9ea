// The kernel that describes every sweep's segments, a wave for each.

#include "Segments.h"

#include "Sequences.h"
#include "SharedSteps.h"

namespace mlir::kvq::wg {

Segment readSegment(KernelBuilder &b, const SweepPlan &plan, Value index,
                    Value length) {
  if (plan.kind == SweepKind::Only) {
    SequenceRows rows = SequenceRows::read(b, plan.batch, index);
    return {index, rows.range.first, rows.count, length, b.i32(0)};
  }
  auto field = [&](SegmentField name) {
    return plan.scratch.read(b, index, name);
  };
  return {field(SegmentField::Sequence), field(SegmentField::FirstRow),
          field(SegmentField::Count), field(SegmentField::Horizon),
          plan.readsCache() ? b.i32(0) : field(SegmentField::Base)};
}

Value countSegments(KernelBuilder &b, const SweepPlan &plan) {
  Value batch = b.extent(plan.batch.sequences(), 0);
  if (!plan.cutsSequences())
    return batch;
  Value whole = b.div(b.extent(plan.batch.query, 0), plan.queryTokens);
  return b.select(b.equal(batch, 0), batch, b.add(batch, whole));
}

Size boundSegments(const SweepPlan &plan) {
  return {.perSequence = plan.queryTokens,
          .perRow = plan.cutsSequences() ? 1 : 0};
}

/// A sequence's segments are numbered from here on. That leaves room for them
/// all before the next sequence's, and needs no sum over the earlier ones.
static Value firstSegmentOf(KernelBuilder &b, const SweepPlan &plan,
                            Value sequence, Value firstRow) {
  return b.add(sequence, b.div(firstRow, plan.queryTokens));
}

/// The last sequence whose first segment is at most `segment`. Each round of
/// the search cuts the candidates into as many runs as there are lanes.
static Value findSequence(KernelBuilder &b, const SweepPlan &plan,
                          Value segment) {
  int64_t lanes = b.target.lanes;
  Layout layout = Layout::rowMajor(lanes, 1, 1, lanes);
  Value batch = b.extent(plan.batch.seqLens, 0);
  auto hasSeveral = [&](ValueRange run) { return b.less(b.i32(1), run[1]); };
  auto narrow = [&](ValueRange run) -> SmallVector<Value> {
    Value length = b.ceilDiv(run[1], lanes);
    Value ends =
        b.mul(b.add(b.iota(layout, Axis::Row), 1), b.expand(length, layout));
    ends =
        b.min(b.add(ends, b.expand(run[0], layout)), b.expand(batch, layout));
    Value rows =
        clampEndRow(b, plan.batch, loadQueryStarts(b, plan.batch, ends));
    Value isPast = b.bitOr(
        b.less(b.expand(segment, layout), firstSegmentOf(b, plan, ends, rows)),
        b.equal(ends, b.expand(batch, layout)));
    Value chosen = b.min(b.findFirst(isPast), lanes - 1);
    return {b.add(run[0], b.mul(chosen, length)), length};
  };
  return b.loopWhile({b.i32(0), batch}, hasSeveral, narrow).front();
}

/// The first row and the number of rows of segment `index`, which may be none.
static std::pair<Value, Value> cutSegment(KernelBuilder &b,
                                          const SweepPlan &plan, Value index,
                                          Value sequence,
                                          const SequenceRows &rows) {
  Value first = rows.range.first;
  if (!plan.cutsSequences())
    return {first,
            b.select(b.atMost(rows.count, plan.queryTokens), rows.count, 0)};
  Value earlier = b.sub(index, firstSegmentOf(b, plan, sequence, first));
  Value exists =
      b.bitAnd(b.less(earlier, b.ceilDiv(rows.count, plan.queryTokens)),
               b.less(b.i32(plan.skippedQueryTokens), rows.count));
  Value skipped =
      b.select(exists, b.mul(earlier, plan.queryTokens), rows.count);
  return {b.add(first, skipped),
          b.min(b.sub(rows.count, skipped), plan.queryTokens)};
}

/// Sets the segment's horizon and base, and gives the tokens to read for it.
static Value measureSegment(KernelBuilder &b, const SweepPlan &plan,
                            const SequenceRows &rows,
                            const SequenceLength &whole, Segment &segment) {
  FormatFields format = plan.batch.format();
  Value laterRows =
      b.sub(rows.range.end, b.add(segment.firstRow, segment.count));
  segment.horizon = b.saturatingSub(whole.tokens, laterRows);
  Value end = b.sub(whole.tokens, whole.raw);
  if (plan.kind == SweepKind::Chunk) {
    segment.base = end;
    end = whole.tokens;
  } else if (plan.kind == SweepKind::Raw) {
    segment.base = b.saturatingSub(whole.tokens, format.rawTokens());
  } else if (format.rawLast != 0) {
    end = b.min(end, b.saturatingSub(whole.tokens, format.rawLast));
  }
  Visibility visibility(b, plan, segment);
  Value length = b.min(visibility.endToken(), visibility.countBefore(end));
  if (Value firstSeen = visibility.firstToken())
    length = b.select(b.less(firstSeen, length), length, 0);
  return b.select(b.equal(segment.count, 0), segment.count, length);
}

/// A sequence with bad rows or a bad length gets only empty segments. The merge
/// makes NaN of the rows that they leave out.
static void describeSegment(KernelBuilder &b, const SweepPlan &plan,
                            Value index) {
  Value sequence = plan.cutsSequences() ? findSequence(b, plan, index) : index;
  SequenceRows rows = SequenceRows::read(b, plan.batch, sequence);
  if (plan.kind == SweepKind::Short && rows.areBad)
    b.reportIf(rows.areBad, Fault::QueryRows, [&] { return sequence; });
  SequenceLength whole = SequenceLength::read(b, plan, sequence, rows);
  rows.count = b.select(whole.isBad, b.i32(0), rows.count);
  auto [firstRow, count] = cutSegment(b, plan, index, sequence, rows);
  Segment segment{sequence, firstRow, count};
  Value length = measureSegment(b, plan, rows, whole, segment);

  const Scratch &scratch = plan.scratch;
  scratch.write(b, index, SegmentField::Length, length);
  scratch.write(b, index, SegmentField::Sequence, segment.sequence);
  scratch.write(b, index, SegmentField::FirstRow, segment.firstRow);
  scratch.write(b, index, SegmentField::Count, segment.count);
  scratch.write(b, index, SegmentField::Horizon, segment.horizon);
  if (!plan.readsCache())
    scratch.write(b, index, SegmentField::Base, segment.base);

  // Every segment does, as bad rows of a neighbour may hide a sequence's first.
  if (plan.sharesSteps())
    describeSharing(b, plan, sequence, rows, whole.tokens);

  Layout layout = Layout::rowMajor(llvm::PowerOf2Ceil(plan.queryTokens), 1, 1,
                                   b.target.lanes);
  Value token = b.iota(layout, Axis::Row);
  Value exists = b.less(token, b.expand(segment.count, layout));
  Value offsets =
      scratch.ownerOffset(b, b.add(token, b.expand(segment.firstRow, layout)));
  Value owner = b.expand(index, layout);
  b.store(owner, b.scratch(), offsets, exists, 4);
}

/// Each index takes as many rows as a segment has, so the grid covers them all.
static void clearFinishedRows(KernelBuilder &b, const SweepPlan &plan,
                              Value index) {
  Layout layout = Layout::rowMajor(llvm::PowerOf2Ceil(plan.queryTokens), 1, 1,
                                   b.target.lanes);
  Value row = b.add(b.iota(layout, Axis::Row),
                    b.expand(b.mul(index, plan.queryTokens), layout));
  b.store(b.expand(b.i32(0), layout), b.scratch(),
          plan.scratch.finishedOffset(b, row),
          b.less(row, b.expand(b.extent(plan.batch.query, 0), layout)), 4);
}

void expandGrid(KernelBuilder &b, SegmentsOp op) {
  SmallVector<SweepPlan, 1> plans = SweepPlan::list(op.getBatch());
  const SweepPlan *finest = &plans.front();
  for (const SweepPlan &plan : plans)
    if (plan.cutsSequences() &&
        (!finest->cutsSequences() || plan.queryTokens < finest->queryTokens))
      finest = &plan;
  // A workgroup's waves describe one segment of each sweep.
  b.setGrid(std::ssize(plans),
            boundSegments(*finest).toCount(finest->batch, finest->queryTokens));
  Value index = WorkgroupIdOp::create(b);
  Value own = b.rem(WaveIdOp::create(b), std::ssize(plans));
  for (auto [number, plan] : llvm::enumerate(plans))
    b.when(b.equal(own, number), [&] {
      b.when(b.less(index, countSegments(b, plan)),
             [&] { describeSegment(b, plan, index); });
      if (plan.marksFinishedRows())
        clearFinishedRows(b, plan, index);
    });
}

} // namespace mlir::kvq::wg
