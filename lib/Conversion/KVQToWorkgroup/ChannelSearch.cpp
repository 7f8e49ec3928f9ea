// The schedule of more queries than one wave has registers for, and fewer than
// producers would serve well. A team's waves share out a step's tokens for the
// scores, and then its channels for the sums, so each code is decoded once.

#include "Footprint.h"
#include "ScheduleDraft.h"
#include "ScheduleSearch.h"

namespace mlir::kvq::wg {

/// One group's exchanges and table reads hide behind the others' products.
static constexpr int64_t fewestGroups = 2;
/// More would leave too little of the LDS to L1.
static constexpr int64_t mostTeams = 3;
/// Producers' time hardly grows with the queries, and is less from here on.
static constexpr int64_t mostQueries = 48;
static constexpr int64_t warmSteps = 2;
/// Preparing the queries and writing the results, in steps.
static constexpr int64_t splitCost = 5;

static bool suitsOneGroup(const Sweep &sweep) {
  int64_t queries = sweep.queryTokens * sweep.group;
  int64_t channels = paddedChannels(sweep.valueChannels());
  const MatrixInstruction &instruction = *sweep.instruction;
  // Without a group's product each wave needs all queries in its registers, and
  // that pays only for a latent.
  if (!instruction.hasGroupForm)
    return sweep.batch.format().isLatent && queries <= instruction.n() &&
           channels >= groupWaves * fewestChannelsPerWave;
  // One wave's registers hold no step of such a head beside its sums, and one
  // group's hold few queries beside the scales of its groups of channels.
  if (channels > mostLdsOperandRows)
    return queries <= (sweep.decoding(Side::Value).groups > 1
                           ? 2 * instruction.n()
                           : mostQueries);
  // A wave of its own holds the sums of this many, and needs no barrier.
  constexpr int64_t sumsOfOneWave = 16 * 128;
  return queries > instruction.n() && queries * channels > sumsOfOneWave &&
         queries <= mostQueries && channels >= 2 * groupWaves * instruction.m();
}

/// With producers, each group would score all tokens of so wide a head again.
/// They decode a latent only once, though, which wins where that is laborious
/// and the queries leave few registers.
static bool suitsTwoGroups(const Sweep &sweep) {
  int64_t queries = sweep.queryTokens * sweep.group;
  return sweep.instruction->hasGroupForm && queries > sweep.instruction->n() &&
         sweep.valueChannels() > mostLdsOperandRows &&
         (!sweep.batch.format().isLatent || !sweep.isLaborious() ||
          queries <= mostQueries);
}

/// Decoding a wide head takes registers that no tile shows, and more of them
/// where that is laborious.
static int64_t countMostTeams(const Sweep &sweep) {
  return sweep.valueChannels() >
                 mostLdsOperandRows / (sweep.isLaborious() ? 2 : 1)
             ? fewestGroups
             : mostTeams;
}

static FailureOr<int64_t> countResident(const Sweep &sweep,
                                        ScheduleDraft draft) {
  const Target &target = *sweep.target;
  draft.resident = 1;
  FailureOr<Footprint> footprint =
      measureFootprint(sweep, draft.build(sweep.batch.op->getContext()));
  if (failed(footprint))
    return failure();
  return std::min(
      {countMostTeams(sweep),
       target.registersPerSimd / (draft.waves / groupWaves) /
           (footprint->mostRegisters + target.workingRegisters),
       target.ldsBytesPerUnit / (footprint->ldsBytes + reservedLdsBytes)});
}

/// A team's copies of slots pay only if they free the registers for another
/// team.
static LogicalResult fitResident(const Sweep &sweep, ScheduleDraft &draft) {
  draft.copySlots = false;
  FailureOr<int64_t> plain = countResident(sweep, draft);
  if (failed(plain))
    return failure();
  draft.copySlots = *plain < countMostTeams(sweep) && suitsCopies(sweep);
  FailureOr<int64_t> copying =
      draft.copySlots ? countResident(sweep, draft) : plain;
  if (failed(copying))
    return failure();
  draft.copySlots = *copying > *plain;
  draft.resident = std::max(*plain, *copying);
  return success();
}

/// Null if a team of so many groups and queries does not fit.
static FailureOr<ScheduleAttr> fitTeam(const Sweep &sweep,
                                       const SelectSchedulePassOptions &options,
                                       int64_t groups, int64_t mostInTeam) {
  const Target &target = *sweep.target;
  MLIRContext *context = sweep.batch.op->getContext();
  int64_t queries = sweep.queryTokens * sweep.group;
  int64_t teams = llvm::divideCeil(queries, mostInTeam);
  int64_t waves = groups * groupWaves;
  ScheduleDraft draft{.waveQueries = llvm::divideCeilSigned(queries, teams),
                      .stepTokens = waves * sweep.instruction->m(),
                      .waves = waves,
                      .workgroups = 1,
                      .warmSteps =
                          options.warm && sweep.canWarm() ? warmSteps : 0,
                      .queryInLds = sweep.instruction->hasGroupForm,
                      .cooperative = true,
                      .splitCost = splitCost,
                      .channelWaves = waves};
  for (bool loadsAhead : {true, false}) {
    // Such a team has neither the registers to spare, nor any gain.
    if (loadsAhead && groups > 1)
      continue;
    draft.loadAhead = loadsAhead;
    if (failed(fitResident(sweep, draft)))
      return failure();
    if (draft.resident * groups < fewestGroups)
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

FailureOr<ScheduleAttr>
chooseChannelSchedule(const Sweep &sweep,
                      const SelectSchedulePassOptions &options) {
  if (sweep.kind == SweepKind::Raw || sweep.cutsSequences() ||
      findChannelObstacle(sweep) || !allowsTeams(options) ||
      options.stepTokens != 0)
    return ScheduleAttr();
  FailureOr<ScheduleAttr> chosen = ScheduleAttr();
  auto consider = [&](bool suits, int64_t groups, int64_t mostInTeam) {
    if (suits && succeeded(chosen) && !*chosen)
      chosen = fitTeam(sweep, options, groups, mostInTeam);
  };
  consider(suitsOneGroup(sweep), /*groups=*/1, mostSharedQueries);
  consider(suitsTwoGroups(sweep), /*groups=*/2, mostSharedQueries);
  // Producers of whole keys and values do worse than teams that repeat work.
  consider(suitsTwoGroups(sweep) && !sweep.batch.format().isLatent,
           /*groups=*/2, mostSharedQueries / 2);
  return chosen;
}

} // namespace mlir::kvq::wg
