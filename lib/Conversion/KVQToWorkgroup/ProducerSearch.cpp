// The schedule of a team whose decoding is done by waves of their own. More
// consumers share each decoded step, and hide each other's softmax. The search
// steps down from the most that the registers hold, until the LDS fits.

#include "Footprint.h"
#include "ScheduleDraft.h"
#include "ScheduleSearch.h"
#include "kvq/Support/Limits.h"

namespace mlir::kvq::wg {

static constexpr int64_t mostConsumers = 3 * groupWaves;
static constexpr int64_t usualStep = 64;
static constexpr int64_t shortestStep = 32;
static constexpr int64_t mostStages = 4;
static constexpr int64_t fewestProducerRegisters = 80;
/// Preparing the queries and writing the results, in steps.
static constexpr int64_t splitCost = 3;

static constexpr int64_t warmSteps = 3;

/// One group of consumers has nothing to do during its own softmax, so it needs
/// another workgroup beside it.
static int64_t countPerUnit(const ScheduleDraft &draft) {
  return draft.waves == groupWaves ? 2 : 1;
}

static bool onlyCopies(const Sweep &sweep) {
  return llvm::all_of(bothSides, [&](Side side) {
    return llvm::all_of(sweep.parts(side), [](const RowPart &part) {
      Type code = part.encoding.getCodeType();
      return code && code.getIntOrFloatBitWidth() == 16;
    });
  });
}

/// A step through LDS costs about as much as two waves that each decode for
/// themselves, and less where that is laborious.
static bool hasEnoughQueries(const Sweep &sweep) {
  if (sweep.cutsSequences())
    return sweep.batch.maxQueryLen > longestSpeculation;
  // One wave's registers hold too few queries of such a head, and no step of
  // floats.
  if (sweep.valueChannels() > mostLdsOperandRows)
    return sweep.queryTokens * sweep.group > sweep.instruction->n() ||
           sweep.decoding(Side::Value).encoding.getCodeType();
  return sweep.queryTokens * sweep.group >
         sweep.target->groupInstruction->n() * (sweep.isLaborious() ? 1 : 2);
}

static bool suitsOptions(const SelectSchedulePassOptions &options) {
  return allowsTeams(options) &&
         (options.stepTokens == 0 || options.stepTokens >= shortestStep);
}

/// Gives producers all that the consumers have no use for, if that is enough.
static bool fitRegisters(const Sweep &sweep, ScheduleDraft &draft) {
  const Target &target = *sweep.target;
  int64_t most = target.consumerRegisters(draft.waves, fewestProducerRegisters);
  auto count = [&](bool keepsScores) {
    return countConsumerRegisters(
        sweep, draft.build(sweep.batch.op->getContext()), keepsScores);
  };
  int64_t wanted = count(/*keepsScores=*/false);
  if (wanted > most)
    return false;
  // That saves a multiplication for each logit, which counts in a narrow head.
  if (sweep.decoding(Side::Key).hasOneFactor() &&
      sweep.batch.lowering.getProductBits() != 8 && !sweep.isLaborious() &&
      sweep.valueChannels() < mostLdsOperandRows)
    wanted = std::min(count(/*keepsScores=*/true), most);
  // A turning mean has a query and a product of its own.
  if ((onlyCopies(sweep) && draft.channelWaves == 1) ||
      (sweep.readsCache() && sweep.batch.ropeTable))
    wanted = most;
  draft.producerRegisters = target.startRegisters(draft.waves);
  while (target.consumerRegisters(draft.waves, draft.producerRegisters) <
         wanted)
    draft.producerRegisters -= 8;
  return true;
}

/// Whether a producer's share of a usual step is too large for its registers.
/// Codes take about twice as many if they are bytes, realigned, or worked out
/// in f32. A sweep that shares its steps would rather not load realigned codes
/// ahead.
static bool producersWouldSpill(const Sweep &sweep,
                                const ScheduleDraft &draft) {
  auto hasBytes = [&](Side side) {
    return sweep.decoding(side).encoding.getBits() == 8;
  };
  bool takesMore =
      sweep.readsCache() && ((sweep.realigns() && draft.sharedTokens == 0) ||
                             llvm::any_of(bothSides, hasBytes) ||
                             sweep.decoding(Side::Value).multipliesOut());
  return paddedChannels(sweep.valueChannels()) >
         mostLdsOperandRows / (takesMore ? 2 : 1);
}

/// Sets the stages to the most that fit, which may be none.
static LogicalResult fitStages(const Sweep &sweep, ScheduleDraft &draft) {
  draft.stages = 1;
  auto footprint =
      measureFootprint(sweep, draft.build(sweep.batch.op->getContext()));
  if (failed(footprint))
    return failure();
  int64_t spare = sweep.target->ldsBytesPerUnit / countPerUnit(draft) -
                  reservedLdsBytes - footprint->ldsBytes;
  draft.stages =
      spare < 0 ? 0 : std::min(1 + spare / footprint->stageBytes, mostStages);
  return success();
}

/// Where steps are shared few are decoded, so a second stage is worth more than
/// the fastest decoder.
static LogicalResult fitLds(const Sweep &sweep, ScheduleDraft &draft) {
  draft.pairTable = true;
  if (failed(fitStages(sweep, draft)))
    return failure();
  if (draft.stages > 1 || draft.sharedTokens == 0)
    return success();
  ScheduleDraft lean = draft;
  lean.pairTable = false;
  if (failed(fitStages(sweep, lean)))
    return failure();
  draft = lean.stages > draft.stages ? lean : draft;
  return success();
}

/// Whether a producer has the registers for the next step's codes too.
static bool canLoadAhead(const Sweep &sweep, const ScheduleDraft &draft) {
  // A wider row has more addresses.
  int64_t decodingRegisters = draft.channelWaves > 1 ? 64 : 56;
  int64_t bits = 0;
  for (Side side : bothSides)
    for (RowPart part : sweep.batch.cache.getType().getParts(side))
      if (part.encoding.getBits() < 16)
        bits += paddedChannels(part.channels) *
                llvm::PowerOf2Ceil(part.encoding.getBits());
  // Realigning loads each word twice, and padding has masks to keep.
  if (sweep.realigns())
    bits *= llvm::isPowerOf2_64(sweep.valueChannels()) ? 2 : 4;
  int64_t registers =
      bits * draft.stepTokens / (32 * groupWaves * sweep.target->lanes);
  return !sweep.readsCache() ||
         registers + decodingRegisters <= draft.producerRegisters;
}

/// The more queries a KV head has, the more a shared step saves. Two tokens for
/// each take about as much scratch as the queries' own records do.
static int64_t countSharedTokens(const Sweep &sweep, const ScheduleDraft &draft,
                                 const SelectSchedulePassOptions &options) {
  constexpr int64_t tokensPerQuery = 2, mostTokensPerRow = 16;
  if (!sweep.canShareSteps())
    return 0;
  if (options.sharedTokens != -1)
    return options.sharedTokens;
  int64_t teamQueries = draft.waves / draft.channelWaves * draft.waveQueries;
  return onlyCopies(sweep) || sweep.batch.maxQueryLen <
                                  sweep.countRowsWorthSharing(teamQueries)
             ? 0
             : std::min(tokensPerQuery * sweep.group, mostTokensPerRow);
}

FailureOr<ScheduleAttr>
chooseProducerSchedule(const Sweep &sweep,
                       const SelectSchedulePassOptions &options) {
  if (findProducerObstacle(sweep) || !suitsOptions(options) ||
      !hasEnoughQueries(sweep))
    return ScheduleAttr();
  const Target &target = *sweep.target;
  ScheduleDraft draft{.waveQueries = target.groupInstruction->n(),
                      .splits = options.splits,
                      .warmSteps =
                          options.warm && sweep.canWarm() ? warmSteps : 0,
                      .cooperative = true};
  // A segment sees few of the chunk's tokens, and neighbours see the same ones.
  if (sweep.kind == SweepKind::Chunk && draft.splits == 0)
    draft.splits = 1;
  int64_t units =
      options.workgroups != 0 ? options.workgroups : target.computeUnits;
  if (draft.splits == 0)
    draft.splitCost = splitCost;
  int64_t needed = llvm::alignTo(
      llvm::divideCeil(sweep.queryTokens * sweep.group, draft.waveQueries),
      groupWaves);
  // A group holds the sums of only so many channels.
  draft.channelWaves = llvm::divideCeil(paddedChannels(sweep.valueChannels()),
                                        mostLdsOperandRows);
  int64_t unit = groupWaves * draft.channelWaves;
  // One stage still beats no producers in a prefill, as its keys and its values
  // are handed over in turns.
  ScheduleAttr lastResort;
  for (draft.waves =
           std::min(needed * draft.channelWaves, mostConsumers / unit * unit);
       draft.waves > 0; draft.waves -= unit)
    for (int64_t step : {usualStep, shortestStep}) {
      draft.sharedTokens = countSharedTokens(sweep, draft, options);
      if (step > shortestStep && producersWouldSpill(sweep, draft))
        continue;
      draft.stepTokens = options.stepTokens != 0 ? options.stepTokens : step;
      draft.workgroups = draft.splits == 0 ? units * countPerUnit(draft) : 0;
      if (sweep.cutsSequences())
        draft.segmentTokens = std::clamp(
            draft.waves / draft.channelWaves * draft.waveQueries / sweep.group,
            limits::segmentRows, sweep.queryTokens);
      if (!fitRegisters(sweep, draft))
        continue;
      draft.loadAhead = canLoadAhead(sweep, draft);
      if (failed(fitLds(sweep, draft)))
        return failure();
      if (draft.stages > 1)
        return draft.build(sweep.batch.op->getContext());
      if (draft.stages == 1 && sweep.cutsSequences() && !lastResort)
        lastResort = draft.build(sweep.batch.op->getContext());
    }
  return lastResort;
}

} // namespace mlir::kvq::wg
