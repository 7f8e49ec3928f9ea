#include "kvq/Conversion/LeanerSchedules.h"

#include "ScheduleDraft.h"

namespace mlir::kvq::wg {

static void shortenStep(const Sweep &sweep, ScheduleDraft &draft) {
  if (draft.channelWaves == 1 && draft.stepTokens > sweep.shortestStep())
    draft.stepTokens /= 2;
}

/// A segment still fills one workgroup.
static void halveSegment(const Sweep &sweep, ScheduleDraft &draft) {
  if (sweep.cutsSequences() && draft.segmentTokens >= 2 * longestSpeculation)
    draft.segmentTokens /= 2;
}

static void takeFewerQueries(const Sweep &sweep, ScheduleDraft &draft) {
  int64_t fewest = sweep.instruction->n();
  if (draft.channelWaves > 1 || draft.waveQueries <= fewest)
    return;
  draft.waveQueries = fewest;
  halveSegment(sweep, draft);
}

/// A wave that is alone on its SIMD has twice the registers.
static void takeFewerWaves(const Sweep &sweep, ScheduleDraft &draft) {
  if (draft.channelWaves > 1 || draft.waves <= sweep.target->simdsPerUnit)
    return;
  draft.waves /= 2;
  halveSegment(sweep, draft);
}

static void loadLate(const Sweep &, ScheduleDraft &draft) {
  draft.loadAhead = false;
}

SmallVector<ScheduleAttr> listLeanerSchedules(const Sweep &sweep) {
  // With the lowering's instruction, and not the twin that its schedule chose.
  auto sweeps = Sweep::listUnscheduled(sweep.batch);
  const Sweep &plain = *std::ranges::find(*sweeps, sweep.kind, &Sweep::kind);
  using Change = void (*)(const Sweep &, ScheduleDraft &);
  SetVector<ScheduleAttr> schedules;
  auto add = [&](ArrayRef<Change> changes) {
    auto draft = ScheduleDraft::of(sweep.schedule);
    for (Change change : changes)
      change(plain, draft);
    schedules.insert(draft.build(sweep.schedule.getContext()));
  };
  for (Change change :
       {shortenStep, takeFewerQueries, takeFewerWaves, loadLate})
    add(change);
  add({shortenStep, takeFewerQueries, takeFewerWaves});
  schedules.remove(sweep.schedule);
  return schedules.takeVector();
}

} // namespace mlir::kvq::wg
