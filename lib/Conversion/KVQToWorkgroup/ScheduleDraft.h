// A schedule whose fields can be set one by one.

#ifndef KVQ_LIB_CONVERSION_KVQTOWORKGROUP_SCHEDULEDRAFT_H
#define KVQ_LIB_CONVERSION_KVQTOWORKGROUP_SCHEDULEDRAFT_H

#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::wg {

struct ScheduleDraft {
  static ScheduleDraft of(ScheduleAttr s) {
    return {s.getWaveQueries(),       s.getStepTokens(),   s.getWaves(),
            s.getWorkgroups(),        s.getSplits(),       s.getSegmentTokens(),
            s.getWarmSteps(),         s.getLoadAhead(),    s.getQueryInLds(),
            s.getCopySlots(),         s.getCooperative(),  s.getSplitCost(),
            s.getProducerRegisters(), s.getStages(),       s.getChannelWaves(),
            s.getResident(),          s.getSharedTokens(), s.getPairTable()};
  }
  ScheduleAttr build(MLIRContext *context) const {
    return ScheduleAttr::get(context, waveQueries, stepTokens, waves,
                             workgroups, splits, segmentTokens, warmSteps,
                             loadAhead, queryInLds, copySlots, cooperative,
                             splitCost, producerRegisters, stages, channelWaves,
                             resident, sharedTokens, pairTable);
  }

  int64_t waveQueries = 0, stepTokens = 0, waves = 0, workgroups = 0,
          splits = 0;
  int64_t segmentTokens = 0, warmSteps = 0;
  bool loadAhead = true, queryInLds = false, copySlots = false,
       cooperative = false;
  int64_t splitCost = 0, producerRegisters = 0, stages = 0;
  int64_t channelWaves = 1, resident = 1, sharedTokens = 0;
  bool pairTable = true;
};

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_KVQTOWORKGROUP_SCHEDULEDRAFT_H
