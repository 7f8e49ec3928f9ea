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
static constexpr int64_t warmSteps = 2;

ScheduleAttr chooseLatentSchedule(const Sweep &sweep,
                                  const SelectSchedulePassOptions &options) {
  const Target &target = *sweep.target;
  int64_t queries = sweep.queryTokens * sweep.group;
  int64_t block = sweep.instruction->n();
  if (!sweep.batch.format().isLatent || sweep.kind == SweepKind::Raw ||
      sweep.cutsSequences() || queries <= block || queries > 2 * block ||
      paddedChannels(sweep.valueChannels()) <
          teamWaves * fewestChannelsPerWave ||
      target.maxLdsBytesOnRequest == 0 || findChannelObstacle(sweep) ||
      !allowsTeams(options) || options.stepTokens != 0)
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
      .loadAhead = false,
      .queryInLds = true,
      .cooperative = true,
      .channelWaves = teamWaves,
      .resident = teamsPerUnit}
      .build(sweep.batch.op->getContext());
}

} // namespace mlir::kvq::wg
