// The schedule of more queries than one wave has registers for, and fewer than
// producers would serve well. A team's waves share out a step's tokens for the
// scores, and then its channels for the sums, so each code is decoded once.

#include "Footprint.h"
#include "ScheduleDraft.h"
#include "ScheduleSearch.h"

namespace mlir::kvq::wg {

/// One team's exchanges hide behind the others' products.
static constexpr int64_t fewestTeams = 2;
/// More would leave too little of the LDS to L1.
static constexpr int64_t mostTeams = 3;
static constexpr int64_t warmSteps = 2;

static bool suitsChannelWaves(const Sweep &sweep) {
  int64_t queries = sweep.queryTokens * sweep.group;
  int64_t channels = paddedChannels(sweep.valueChannels());
  if (sweep.kind == SweepKind::Raw || sweep.cutsSequences() ||
      findChannelObstacle(sweep))
    return false;
  const MatrixInstruction &instruction = *sweep.instruction;
  // Without a group's product each wave needs all queries in its registers, and
  // that pays only for a latent.
  if (!instruction.hasGroupForm)
    return sweep.batch.format().isLatent && queries <= instruction.n() &&
           channels >= groupWaves * fewestChannelsPerWave;
  // A wave of its own holds the sums of this many, and needs no barrier.
  constexpr int64_t sumsOfOneWave = 16 * 128;
  // Producers' time hardly grows with the queries, and is less from here on.
  constexpr int64_t mostQueries = 48;
  return queries > instruction.n() && queries * channels > sumsOfOneWave &&
         queries <= mostQueries && channels >= 2 * groupWaves * instruction.m();
}

FailureOr<ScheduleAttr>
chooseChannelSchedule(const Sweep &sweep,
                      const SelectSchedulePassOptions &options) {
  if (!suitsChannelWaves(sweep) || !allowsTeams(options) ||
      options.stepTokens != 0)
    return ScheduleAttr();
  const Target &target = *sweep.target;
  MLIRContext *context = sweep.batch.op->getContext();
  ScheduleDraft draft{.waveQueries = sweep.queryTokens * sweep.group,
                      .stepTokens = groupWaves * sweep.instruction->m(),
                      .waves = groupWaves,
                      .workgroups = 1,
                      .warmSteps =
                          options.warm && sweep.canWarm() ? warmSteps : 0,
                      .queryInLds = sweep.instruction->hasGroupForm,
                      .cooperative = true,
                      .splitCost = 1,
                      .channelWaves = groupWaves};
  for (bool loadsAhead : {true, false}) {
    draft.loadAhead = loadsAhead;
    FailureOr<Footprint> footprint =
        measureFootprint(sweep, draft.build(context));
    if (failed(footprint))
      return failure();
    draft.resident = std::min(
        {mostTeams,
         target.registersPerSimd /
             (footprint->mostRegisters + target.workingRegisters),
         target.ldsBytesPerUnit / (footprint->ldsBytes + reservedLdsBytes)});
    if (draft.resident < fewestTeams)
      continue;
    int64_t units =
        options.workgroups != 0 ? options.workgroups : target.computeUnits;
    draft.splits = options.splits;
    draft.workgroups = options.splits != 0 ? 0 : units * draft.resident;
    draft.splitCost = options.splits != 0 ? 0 : draft.splitCost;
    return draft.build(context);
  }
  return ScheduleAttr();
}

} // namespace mlir::kvq::wg
