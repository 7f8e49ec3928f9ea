// The addresses of a sweep's kernel: which queries and tokens a team takes, and
// where it leaves its results for the merge.

#include "IdleWaves.h"
#include "SharedSteps.h"
#include "SplitResults.h"
#include "SweepGrid.h"
#include "TokenSource.h"
#include "kvq/Support/Limits.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq::wg {

namespace {
/// The tokens `begin` up to `end`, of the `length` that a segment reads.
struct Split {
  Value segmentIndex, length, begin, end;
};

/// What one team takes of a KV head's queries, which run through its group for
/// each query row.
struct Share {
  Value worker, kvHead, firstQuery;
};

class SplitExpander {
public:
  SplitExpander(KernelBuilder &b, const SweepPlan &plan, const Share &share,
                const Split &split, std::unique_ptr<TokenSource> source)
      : b(b), plan(plan), share(share), split(split), source(std::move(source)),
        segment(readSegment(b, plan, split.segmentIndex, split.length)) {}

  void run(ForEachSplitOp op);

private:
  /// Those of the KV head, in the whole segment.
  Value countQueries() { return b.mul(segment.count, plan.group); }
  TeamQueries findQueries(const Layout &layout);
  Step stepFrom(Value token);
  void warmAhead(Step step, int64_t stepsAhead);
  void beginStep(TokensOp op);
  Value loadSection(LoadSectionOp op);
  Value isFirst();
  void writeResults(WritePartialOp op);
  void writeWorkers();
  void expand(Operation *op);

  KernelBuilder &b;
  const SweepPlan &plan;
  Share share;
  Split split;
  std::unique_ptr<TokenSource> source;
  Segment segment;
  DenseMap<Value, Step> steps;
};
} // namespace

TeamQueries SplitExpander::findQueries(const Layout &layout) {
  Value queryEnd = countQueries();
  Value last =
      b.sub(b.min(b.add(share.firstQuery, plan.queriesPerTeam), queryEnd), 1);
  Value index = b.iota(perRow(layout), Axis::Row);
  Value query = b.add(index, b.expand(share.firstQuery, index));
  last = b.expand(last, query);
  Value isOwn = b.atMost(query, last);
  // This is known at compile time, so the back end drops the other stores.
  if (IntegerAttr used = plan.usedQueries())
    isOwn = b.bitAnd(isOwn, b.less(index, used.getInt()));
  query = b.min(query, last);
  Value firstHead = b.expand(b.mul(share.kvHead, plan.group), query);
  return {b.div(query, plan.group), b.add(b.rem(query, plan.group), firstHead),
          isOwn};
}

Step SplitExpander::stepFrom(Value token) {
  return {segment, token, split.end, Visibility(b, plan, segment).firstToken()};
}

void SplitExpander::warmAhead(Step step, int64_t stepsAhead) {
  Value ahead = b.add(step.token, stepsAhead * plan.stepTokens);
  Value exists = b.less(ahead, step.end);
  step.token = b.select(exists, ahead, step.token);
  source->warm(step, b.bitAnd(exists, b.equal(share.firstQuery, 0)));
}

void SplitExpander::beginStep(TokensOp op) {
  Step &step = steps[op] = stepFrom(op.getFirst());
  // A team may then decode steps beyond its own split.
  if (plan.sharesSteps())
    step.end = split.length;
  SmallVector<LoadSectionOp> loads;
  for (Operation *user : op->getUsers())
    if (auto load = dyn_cast<LoadSectionOp>(user))
      loads.push_back(load);
  source->begin(step, loads);
  auto loop = dyn_cast<scf::ForOp>(op->getParentOp());
  if (!loop || loop.getInductionVar() != op.getFirst() ||
      loop.getLowerBound() != split.begin || loop.getUpperBound() != split.end)
    return;
  if (plan.schedule.getLoadAhead())
    loop->setAttr(streamingAttrName, b.getUnitAttr());
  else if (plan.sharesOutTokens() || step.slots || plan.hasProducers() ||
           (plan.stagesSteps() && plan.target->loadsToLds))
    loop->setAttr(looksAheadAttrName, b.getUnitAttr());
  if (plan.sharesSteps()) {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPoint(loop);
    declareSharedSteps(b, plan, segment.sequence, share.kvHead, split.length);
  }
  if (plan.schedule.getWarmSteps() == 0)
    return;
  // Behind a product, the addresses delay none of the step's own work. The
  // first is best, if registers are free there.
  auto products =
      llvm::filter_to_vector(llvm::make_pointer_range(*loop.getBody()),
                             llvm::IsaPred<MatmulOp, GroupMatmulOp>);
  bool isShortOfRegisters = !plan.schedule.getLoadAhead() ||
                            plan.valueChannels() > mostLdsOperandRows ||
                            (plan.realigns() && !plan.schedule.getCopySlots());
  if (!products.empty())
    b.setInsertionPointAfter(isShortOfRegisters ? products.back()
                                                : products.front());
  warmAhead(step, plan.schedule.getWarmSteps());
}

Value SplitExpander::loadSection(LoadSectionOp op) {
  const Step &step = steps.at(op.getRows());
  Value tile = source->load(step, op);
  // No scale could undo a dead token's NaN.
  if (op.getSection() == 0 && findPart(op).encoding.getCodeType())
    return KeepRowsOp::create(b, tile,
                              source->isLive(step, perRow(layoutOf(tile))));
  return tile;
}

Value SplitExpander::isFirst() {
  int64_t kept = plan.keptTokens();
  return b.atMost(split.begin,
                  kept != 0 ? b.saturatingSub(split.length, kept) : b.i32(0));
}

void SplitExpander::writeResults(WritePartialOp op) {
  TeamQueries queries = findQueries(layoutOf(op.getMean()));
  auto handOver = [&] {
    Value ofRows = plan.scratch.rowOffset(b, segment.firstRow);
    Value ofWorker = plan.scratch.workerOffset(b, share.worker);
    writeRecords(b, plan, op, queries, b.select(isFirst(), ofRows, ofWorker));
  };
  if (!op.getOutput() && !op.getLse())
    return handOver();
  // The chunk's base is the number of cached tokens.
  Value hasAll = b.bitAnd(b.bitAnd(isFirst(), b.equal(split.end, split.length)),
                          b.equal(segment.base, 0));
  b.when(hasAll, [&] { finishRows(b, plan, op, queries, segment.firstRow); });
  b.when(b.isNot(hasAll), handOver);
}

void SplitExpander::writeWorkers() {
  auto writeIf = [&](Value condition, SegmentField field) {
    b.when(condition, [&] {
      plan.scratch.write(b, split.segmentIndex, field, share.worker);
    });
  };
  b.when(b.equal(b.bitOr(share.kvHead, share.firstQuery), 0), [&] {
    writeIf(isFirst(), SegmentField::FirstWorker);
    writeIf(b.equal(split.end, split.length), SegmentField::LastWorker);
  });
}

void SplitExpander::expand(Operation *op) {
  b.setInsertionPoint(op);
  b.setLoc(op->getLoc());
  int64_t kvHeads = plan.queryHeads / plan.group;
  TypeSwitch<Operation *>(op)
      .Case([&](SegmentOp) {
        op->replaceAllUsesWith(ValueRange{segment.sequence, segment.firstRow,
                                          segment.count, segment.horizon,
                                          segment.base});
      })
      .Case([&](LoadRowsOp load) {
        TeamQueries queries = findQueries(layoutOf(load));
        Value row = b.add(queries.row, b.expand(segment.firstRow, queries.row));
        load.replaceAllUsesWith(b.loadRows(load, row, queries.head));
      })
      .Case([&](LoadParameterOp load) {
        load.replaceAllUsesWith(b.loadParameter(
            load, b.expand(share.kvHead, perRow(layoutOf(load))), kvHeads));
      })
      .Case([&](TransformRowsOp transform) {
        transform.replaceAllUsesWith(
            b.transform(transform, share.kvHead, kvHeads));
      })
      .Case([&](RowIndexOp index) {
        TeamQueries queries = findQueries(layoutOf(index).transposed());
        index.replaceAllUsesWith(
            b.transpose(index.getHead() ? queries.head : queries.row));
      })
      .Case([&](CheckPagesOp check) {
        Step first = stepFrom(split.begin);
        // The first steps arrive while the query is prepared.
        for (int64_t ahead : llvm::seq(plan.schedule.getWarmSteps()))
          warmAhead(first, ahead);
        check.replaceAllUsesWith(source->hasBadBlock(first));
      })
      .Case([&](TokensOp tokens) { beginStep(tokens); })
      .Case([&](LiveOp live) {
        live.replaceAllUsesWith(
            source->isLive(steps.at(live.getRows()), layoutOf(live)));
      })
      .Case([&](LoadSectionOp load) {
        load.replaceAllUsesWith(loadSection(load));
      })
      .Case([&](LoadPeriodsOp load) {
        load.replaceAllUsesWith(loadPeriods(b, steps.at(load.getRows()), load));
      })
      .Case([&](LookUpOp found) { b.lookUp(found); })
      .Case([&](HasRowsOp check) { b.checkRows(check); })
      .Case([&](WritePartialOp write) { writeResults(write); });
}

void SplitExpander::run(ForEachSplitOp op) {
  op.getBegin().replaceAllUsesWith(split.begin);
  op.getEnd().replaceAllUsesWith(split.end);
  auto attend = [&] {
    {
      OpBuilder::InsertionGuard guard(b);
      op.getBody()->walk([&](Operation *inner) { expand(inner); });
    }
    b.setLoc(op.getLoc());
    if (plan.stagesSteps() && !plan.hasProducers())
      for (scf::ForOp loop : op.getBody()->getOps<scf::ForOp>())
        skipIdleWaves(b, loop, b.sub(countQueries(), share.firstQuery));
    b.take(op.getBody());
    // A chunk's splits are short, and its producers are done with one first.
    if (plan.kind == SweepKind::Chunk && plan.hasProducers() &&
        plan.workers == 0)
      warmLaterQueries(b, plan, segment, share.kvHead, plan.batch.query);
    writeWorkers();
  };
  if (plan.batch.queryStartLoc)
    b.when(b.less(share.firstQuery, countQueries()), attend);
  else
    attend();
}

/// Leaves the builder in the loop over the worker's splits.
static Split beginSplits(KernelBuilder &b, const SweepPlan &plan,
                         Value worker) {
  Value lengths;
  Value maxLength;
  if (plan.kind == SweepKind::Only) {
    lengths =
        plan.batch.isSparse() ? Value() : b.pointer(plan.batch.seqLens, 4);
    maxLength = plan.maxLength(b);
  } else {
    Value offset = plan.scratch.fieldOffset(b, b.i32(0), SegmentField::Length);
    lengths = LLVM::GEPOp::create(b, b.scratch().getType(), b.getI8Type(),
                                  b.scratch(), ValueRange(offset));
    maxLength = b.i32(limits::sequence);
  }
  auto ifSet = [&](int64_t count) {
    return count != 0 ? b.getI64IntegerAttr(count) : IntegerAttr();
  };
  auto splits = tile::ForEachSplitOp::create(
      b, worker, lengths, countSegments(b, plan), maxLength, plan.stepTokens,
      ifSet(plan.workers), ifSet(plan.schedule.getSplits()),
      ifSet(plan.keptTokens()), /*sparse=*/plan.kind == SweepKind::Long,
      ifSet(plan.schedule.getSplitCost()), /*ascending=*/plan.cutsSequences());
  if (plan.kind != SweepKind::Only)
    splits.setStride(sectorBytes);
  Block *body = b.createBlock(&splits.getRegion());
  auto next = [&] { return body->addArgument(b.getI32Type(), b.getLoc()); };
  return {next(), next(), next(), next()};
}

void expandGrid(KernelBuilder &b, ForEachSplitOp op) {
  SmallVector<SweepPlan, 1> plans = SweepPlan::list(op.getBatch());
  const SweepPlan &plan =
      *std::ranges::find(plans, op.getSweep(), &Sweep::name);
  setSweepGrid(b, plan);
  // Neighbouring teams take neighbouring KV heads of the same tokens.
  int64_t teams = plan.teamsPerWorker();
  Value team = findTeam(b, plan);
  Value kvHead = b.div(b.rem(team, teams), plan.teamsPerGroup);
  Value firstQuery =
      b.mul(b.rem(team, plan.teamsPerGroup), plan.queriesPerTeam);
  Value worker = b.div(team, teams);
  std::unique_ptr<TokenSource> source = TokenSource::create(b, plan, kvHead);
  Split split = beginSplits(b, plan, worker);
  SplitExpander(b, plan, {worker, kvHead, firstQuery}, split, std::move(source))
      .run(op);
}

} // namespace mlir::kvq::wg
