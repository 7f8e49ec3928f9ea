// What a schedule must be, for its sweep and its chip.

#include "kvq/Dialect/Workgroup/IR/Sweep.h"
#include "kvq/Support/Limits.h"

namespace mlir::kvq::wg {

std::optional<std::string> findProducerObstacle(const Sweep &sweep) {
  if (!sweep.target->groupInstruction)
    return (sweep.target->chip + " has no group instruction").str();
  return std::nullopt;
}

int64_t countConsumerRegisters(const Sweep &sweep, ScheduleAttr schedule,
                               bool keepsScores) {
  // Beside the output and the scores.
  constexpr int64_t workingRegisters = 40;
  // In place of the scores', those that join the groups' channels into rows to
  // rotate.
  constexpr int64_t exchangeRegisters = 32;
  // A sketch has scores of its own, as each further stored part of the keys
  // does unless it can add to the first's.
  Decoding keys = sweep.decoding(Side::Key);
  bool scoresTwice =
      keys.encoding.hasSketch() ||
      (keys.operandType().isF16() &&
       listDecodedParts(sweep.batch.cache.getType(), Side::Key).size() > 1);
  auto countRegisters = [&](int64_t perQuery) {
    return perQuery * schedule.getWaveQueries() / sweep.target->lanes;
  };
  int64_t scores =
      countRegisters(schedule.getStepTokens() * (scoresTwice ? 2 : 1));
  // These stay in the product's registers, which must lie in one run.
  if (keepsScores || scoresTwice || keys.hasExactScale())
    scores += scores / 4;
  int64_t shares = schedule.getChannelWaves();
  bool joinsChannels = shares > 1 && sweep.parts(Side::Value).front().rotation;
  return countRegisters(paddedChannels(sweep.valueChannels()) / shares) +
         std::max(scores, joinsChannels ? exchangeRegisters : 0) +
         workingRegisters;
}

std::optional<std::string> findChannelObstacle(const Sweep &sweep) {
  DecodeJob values(sweep.parts(Side::Value).front(), Side::Value,
                   *sweep.target);
  if (values.encoding.normalizesLevels() || values.evensOutRows())
    return "decoding the values takes their whole norm";
  if (values.encoding.getCodeType())
    return "a NaN may lie in any channel of the values";
  return std::nullopt;
}

static LogicalResult
checkChannelWaves(const Sweep &sweep, ScheduleAttr schedule,
                  function_ref<InFlightDiagnostic()> refuse) {
  int64_t shares = schedule.getChannelWaves();
  int64_t channels = paddedChannels(sweep.valueChannels());
  bool hasProducers = schedule.getProducerRegisters() != 0;
  int64_t least =
      hasProducers ? std::max<int64_t>(1, channels / mostLdsOperandRows) : 1;
  int64_t most = std::max<int64_t>(
      1, channels / (hasProducers ? fewestChannelsPerWave
                                  : 2 * sweep.instruction->m()));
  if (shares < least || shares > most || !llvm::isPowerOf2_64(shares))
    return refuse() << "channel_waves to be a power of two from " << least
                    << " to " << most << ", but got " << shares;
  if (shares == 1)
    return success();
  int64_t waves = shares * (hasProducers ? groupWaves : 1);
  if (!schedule.getCooperative() || schedule.getWaves() != waves)
    return refuse() << waves << " cooperative waves for " << shares
                    << " channel_waves, but got " << schedule;
  if (hasProducers)
    return success();
  if (auto obstacle = findChannelObstacle(sweep))
    return refuse() << "no channel_waves, as " << *obstacle;
  if (int64_t tokens = shares * sweep.instruction->m();
      schedule.getStepTokens() < tokens)
    return refuse() << "at least " << tokens << " step_tokens for " << shares
                    << " channel_waves, but got " << schedule.getStepTokens();
  return success();
}

static LogicalResult checkProducers(const Sweep &sweep, ScheduleAttr schedule,
                                    function_ref<InFlightDiagnostic()> refuse) {
  constexpr int64_t shortestStep = 32;
  constexpr int64_t mostStages = 16;
  if (auto obstacle = findProducerObstacle(sweep))
    return refuse() << "no producer_registers, as " << *obstacle;
  int64_t waves = schedule.getWaves();
  int64_t queries = sweep.target->groupInstruction->n();
  if (!schedule.getCooperative() || waves % groupWaves != 0 ||
      schedule.getWaveQueries() != queries ||
      schedule.getStepTokens() < shortestStep || schedule.getQueryInLds() ||
      schedule.getStages() < 1 || schedule.getStages() > mostStages)
    return refuse() << "producers to serve a multiple of " << groupWaves
                    << " cooperative waves of " << queries
                    << " queries, with no query_in_lds, in 1 to " << mostStages
                    << " stages of at least " << shortestStep
                    << " tokens, but got " << schedule;
  return success();
}

static constexpr int64_t mostSegmentTokens = 1024;

namespace {
struct FieldRange {
  StringRef field;
  int64_t value, least, most;
};
} // namespace

static LogicalResult checkRanges(ArrayRef<FieldRange> ranges,
                                 function_ref<InFlightDiagnostic()> refuse) {
  for (auto [field, value, least, most] : ranges)
    if (value < least || value > most)
      return refuse() << (value < least ? "at least " : "at most ")
                      << std::clamp(value, least, most) << " " << field
                      << ", but got " << value;
  return success();
}

static LogicalResult checkForCpu(const Sweep &sweep, ScheduleAttr schedule,
                                 function_ref<InFlightDiagnostic()> refuse) {
  constexpr int64_t shortestStep = 16, longestStep = 256, mostQueries = 256;
  int64_t step = schedule.getStepTokens();
  if (!llvm::isPowerOf2_64(step) || step < shortestStep || step > longestStep)
    return refuse() << "step-tokens to be a power of two from " << shortestStep
                    << " to " << longestStep << ", but got " << step;
  if (schedule.getCooperative() || schedule.getProducerRegisters() != 0)
    return refuse() << "no cooperation on the cpu, but got " << schedule;
  int64_t cuts = sweep.cutsSequences() ? 1 : 0;
  return checkRanges(
      {{"wave_queries", schedule.getWaveQueries(), 1, mostQueries},
       {"waves", schedule.getWaves(), 1, 1},
       {"channel_waves", schedule.getChannelWaves(), 1, 1},
       {"shared_tokens", schedule.getSharedTokens(), 0, 0},
       {"splits", schedule.getSplits(), 1, limits::gpuDivisions},
       {"segment_tokens", schedule.getSegmentTokens(), cuts,
        cuts * mostSegmentTokens}},
      refuse);
}

LogicalResult checkSchedule(const Sweep &sweep, ScheduleAttr schedule) {
  constexpr int64_t mostWarmSteps = 16;
  constexpr int64_t mostSplitCost = 16;
  constexpr int64_t fewestRegisters = 24;
  constexpr int64_t mostResident = 8;
  constexpr int64_t mostSharedTokens = 1024;
  auto refuse = [&] {
    return sweep.batch.op->emitOpError()
           << "in its schedule for " << sweep.name() << ", expected ";
  };
  if (!sweep.batch.isForGpu())
    return checkForCpu(sweep, schedule, refuse);
  const Target &target = *sweep.target;
  int64_t step = schedule.getStepTokens();
  constexpr int64_t longestStep = 128;
  bool hasProducers = schedule.getProducerRegisters() != 0;
  int64_t longest = hasProducers || schedule.getChannelWaves() > 1
                        ? longestStep
                        : 2 * target.lanes;
  if (!llvm::isPowerOf2_64(step) || step < sweep.shortestStep() ||
      step > longest)
    return refuse() << "step-tokens to be a power of two from "
                    << sweep.shortestStep() << " to " << longest << ", but got "
                    << step;
  bool isSplit = schedule.getSplits() != 0;
  if (isSplit == (schedule.getWorkgroups() != 0))
    return refuse() << "either splits or workgroups, but got "
                    << (isSplit ? "both" : "neither");

  int64_t segment = sweep.cutsSequences() ? sweep.queryTokens : 0;
  if (failed(checkRanges(
          {{"wave_queries", schedule.getWaveQueries(), 1,
            schedule.getChannelWaves() > 1 ? mostSharedQueries
                                           : mostQueriesPerWave},
           {"waves", schedule.getWaves(), 1,
            maxWorkgroupThreads / target.lanes -
                (hasProducers ? groupWaves : 0)},
           {"resident", schedule.getResident(), 1,
            hasProducers ? 1 : mostResident},
           {"split_cost", schedule.getSplitCost(), 0, mostSplitCost},
           {"producer_registers", schedule.getProducerRegisters(),
            hasProducers ? fewestRegisters : 0, target.maxRegistersPerLane},
           {"splits or workgroups",
            isSplit ? schedule.getSplits() : schedule.getWorkgroups(), 1,
            limits::gpuDivisions},
           {"segment_tokens", schedule.getSegmentTokens(),
            std::min(segment, limits::segmentRows),
            std::min(segment, mostSegmentTokens)},
           {"shared_tokens", schedule.getSharedTokens(), 0,
            hasProducers && sweep.canShareSteps() ? mostSharedTokens : 0},
           {"warm_steps", schedule.getWarmSteps(), 0,
            sweep.canWarm() ? mostWarmSteps : 0}},
          refuse)) ||
      failed(checkChannelWaves(sweep, schedule, refuse)))
    return failure();
  if (schedule.getCopySlots() && (hasProducers || !sweep.canCopySlots()))
    return refuse() << "no copy_slots, which needs unaligned slots in pages, "
                    << "a chip with no unaligned access, and no producers";
  if (hasProducers)
    return checkProducers(sweep, schedule, refuse);
  if (schedule.getCooperative() && !llvm::isPowerOf2_64(schedule.getWaves()))
    return refuse() << "a power of two of cooperative waves, but got "
                    << schedule.getWaves();
  if (schedule.getQueryInLds() && target.maxLdsBytesOnRequest == 0)
    return refuse()
           << "no query_in_lds, which needs a chip with the LDS for it";
  return success();
}

} // namespace mlir::kvq::wg
