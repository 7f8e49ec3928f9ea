// The schedule of a few queries on a wide latent. One wave cannot hold their
// sums, and producers would serve more queries than there are. So a team's
// waves share out a step's tokens for the scores, and then its channels for the
// sums.

#include "ScheduleDraft.h"
#include "ScheduleSearch.h"

namespace mlir::kvq::wg {

static constexpr int64_t teamWaves = 4;
/// One team's exchanges hide behind the other's products.
static constexpr int64_t teamsPerUnit = 2;
static constexpr int64_t teamLdsBytes = 64 << 10;
/// The sums of more would not fit a lane's registers.
static constexpr int64_t usualQueries = 16;
static constexpr int64_t warmSteps = 2;

ScheduleAttr chooseLatentSchedule(const Sweep &sweep,
                                  const SelectSchedulePassOptions &options) {
  const Target &target = *sweep.target;
  int64_t queries = sweep.queryTokens * sweep.group;
  // In a narrow wave the queries would take most of the registers.
  bool keepsQueryInLds = target.maxLdsBytesOnRequest != 0;
  // Such a wave still holds one instruction's queries alone.
  int64_t fewest = keepsQueryInLds ? sweep.instruction->n() + 1 : 1;
  bool hasGroups = sweep.decoding(Side::Value).groups > 1;
  // Twice as many spill a little, and still beat producers.
  int64_t most = usualQueries * (keepsQueryInLds && !hasGroups ? 2 : 1);
  if (!sweep.batch.format().isLatent || sweep.kind == SweepKind::Raw ||
      sweep.cutsSequences() || queries < fewest || queries > most ||
      paddedChannels(sweep.valueChannels()) <
          teamWaves * fewestChannelsPerWave ||
      target.ldsBytesPerUnit < teamsPerUnit * teamLdsBytes ||
      findChannelObstacle(sweep) || !allowsTeams(options) ||
      options.stepTokens != 0)
    return {};
  int64_t units =
      options.workgroups != 0 ? options.workgroups : target.computeUnits;
  return ScheduleDraft{
      .waveQueries = queries,
      .stepTokens = teamWaves * sweep.instruction->m(),
      .waves = teamWaves,
      .workgroups = options.splits != 0 ? 0 : units * teamsPerUnit,
      .splits = options.splits,
      .warmSteps = options.warm && sweep.canWarm() ? warmSteps : 0,
      // Group scales leave no registers for it, and warming does its job.
      .loadAhead = !target.warmsRanges && !hasGroups,
      .queryInLds = keepsQueryInLds,
      .cooperative = true,
      .channelWaves = teamWaves,
      .resident = teamsPerUnit}
      .build(sweep.batch.op->getContext());
}

} // namespace mlir::kvq::wg
