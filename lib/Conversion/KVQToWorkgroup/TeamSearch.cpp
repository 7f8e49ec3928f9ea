// The schedule of a prefill with no producers. A workgroup's waves decode each
// step into LDS together, and then each attends for its own queries. The search
// steps down from the largest team, until the registers and the LDS fit.

#include "Footprint.h"
#include "ScheduleDraft.h"
#include "ScheduleSearch.h"

namespace mlir::kvq::wg {

static constexpr int64_t longestStep = 64;

/// `forced` is zero, or the only candidate.
static SmallVector<int64_t> halve(int64_t forced, int64_t most, int64_t least) {
  if (forced != 0)
    return {forced};
  SmallVector<int64_t> candidates;
  for (; most >= least; most /= 2)
    candidates.push_back(most);
  return candidates;
}

/// Those of a step's decoded rows. Building a kernel to learn that they do not
/// fit would take much longer.
static int64_t countStagedBytes(const Sweep &sweep, int64_t tokens) {
  int64_t channels = 0;
  for (Side side : bothSides)
    for (const RowPart &part : sweep.parts(side))
      channels += paddedChannels(part.channels);
  return 2 * channels * tokens;
}

namespace {
/// How a candidate suits the chip.
enum class Fit : uint8_t { Fits, Spills, LacksLds };
} // namespace

static FailureOr<Fit> judge(const Sweep &sweep, const ScheduleDraft &draft) {
  const Target &target = *sweep.target;
  if (countStagedBytes(sweep, draft.stepTokens) >= target.mostLdsBytes())
    return Fit::LacksLds;
  auto footprint =
      measureFootprint(sweep, draft.build(sweep.batch.op->getContext()));
  if (failed(footprint))
    return failure();
  if (footprint->ldsBytes > target.mostLdsBytes())
    return Fit::LacksLds;
  // The footprint leaves out a lane's decoding, which is in one piece.
  constexpr int64_t mostDecodedPerLane = 64;
  if (draft.stepTokens > sweep.shortestStep() &&
      draft.stepTokens * paddedChannels(sweep.valueChannels()) >
          mostDecodedPerLane * target.lanes * target.simdsPerUnit)
    return Fit::Spills;
  // Beside a score region, LLVM keeps a copy of a longer run of logits' biases
  // for each pair that it uses.
  constexpr int64_t mostMappedPerLane = 16;
  if (auto op = dyn_cast<PagedAttentionOp>(sweep.batch.op);
      target.isa == Isa::AMDGPU && op && op.getScore() &&
      draft.stepTokens * draft.waveQueries > mostMappedPerLane * target.lanes)
    return Fit::Spills;
  int64_t registers =
      std::min(target.maxRegistersPerLane,
               target.simdsPerUnit * target.registersPerSimd / draft.waves);
  // No decoding is under way during a team's softmax, as it is in a lone
  // wave's.
  int64_t ofDecoding = target.workingRegisters / 4;
  return fitsRegisters(target, footprint->mostRegisters - ofDecoding, registers)
             ? Fit::Fits
             : Fit::Spills;
}

FailureOr<ScheduleAttr>
chooseTeamSchedule(const Sweep &sweep,
                   const SelectSchedulePassOptions &options) {
  if (!options.cooperative || !options.groupQueries || !sweep.cutsSequences() ||
      sweep.batch.maxQueryLen <= longestSpeculation || options.waves == 1 ||
      (options.waves != 0 && !llvm::isPowerOf2_64(options.waves)))
    return ScheduleAttr();
  const Target &target = *sweep.target;
  auto countWaves = [&](int64_t registers) {
    return target.simdsPerUnit * target.registersPerSimd / registers;
  };
  int64_t units =
      options.workgroups != 0 ? options.workgroups : target.computeUnits;
  ScheduleDraft draft{.workgroups = options.splits != 0 ? 0 : units,
                      .splits = options.splits,
                      .cooperative = true};
  ScheduleAttr smallest;
  for (int64_t waves : halve(options.waves, countWaves(usualRegisters),
                             countWaves(target.maxRegistersPerLane)))
    for (int64_t queries : halve(options.waveQueries, mostQueriesPerWave,
                                 sweep.instruction->n())) {
      draft.waves = waves;
      draft.waveQueries = queries;
      draft.segmentTokens = std::min(
          sweep.queryTokens,
          std::max<int64_t>(llvm::alignTo(queries, sweep.instruction->n()) *
                                waves / sweep.group,
                            longestSpeculation));
      // A team pays where most of its waves have queries.
      if (2 * llvm::divideCeil(draft.segmentTokens * sweep.group, queries) <=
          static_cast<uint64_t>(waves))
        continue;
      for (int64_t step :
           halve(options.stepTokens, longestStep, sweep.shortestStep())) {
        draft.stepTokens = step;
        FailureOr<Fit> fit = judge(sweep, draft);
        if (failed(fit))
          return failure();
        if (fit != Fit::LacksLds)
          smallest = draft.build(sweep.batch.op->getContext());
        if (fit == Fit::Fits)
          return smallest;
      }
    }
  return smallest;
}

} // namespace mlir::kvq::wg
