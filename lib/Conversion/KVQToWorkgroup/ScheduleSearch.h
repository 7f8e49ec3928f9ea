// Chooses a schedule for one sweep of a graph op.

#ifndef KVQ_LIB_CONVERSION_KVQTOWORKGROUP_SCHEDULESEARCH_H
#define KVQ_LIB_CONVERSION_KVQTOWORKGROUP_SCHEDULESEARCH_H

#include "kvq/Conversion/GPUPasses.h"
#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::wg {

/// Fits the fields that `options` leave open around those that they set.
FailureOr<ScheduleAttr> chooseSchedule(const Sweep &sweep,
                                       SelectSchedulePassOptions options);
/// The same for a team with producers. Null if the sweep is better off without,
/// or `options` rule them out.
FailureOr<ScheduleAttr>
chooseProducerSchedule(const Sweep &sweep,
                       const SelectSchedulePassOptions &options);
/// The same for a team that shares out the tokens, and then the channels.
FailureOr<ScheduleAttr>
chooseChannelSchedule(const Sweep &sweep,
                      const SelectSchedulePassOptions &options);
/// The same for a team whose waves all decode, and share out the queries.
FailureOr<ScheduleAttr>
chooseTeamSchedule(const Sweep &sweep,
                   const SelectSchedulePassOptions &options);

inline constexpr int64_t usualRegisters = 256;
/// Whether a lane's `registers` hold `ofTiles` and what the back end needs.
/// Arithmetic reaches those beyond the usual ones only by copies.
inline bool fitsRegisters(const Target &target, int64_t ofTiles,
                          int64_t registers) {
  return ofTiles + target.workingRegisters *
                       llvm::divideCeilSigned(registers, usualRegisters) <=
         registers;
}

/// What the chip keeps of a unit's LDS for each workgroup.
inline constexpr int64_t reservedLdsBytes = 1024;

/// Whether `options` leave the waves' number and work open.
inline bool allowsTeams(const SelectSchedulePassOptions &options) {
  return options.cooperative && options.groupQueries && options.waves == 0 &&
         options.waveQueries == 0;
}
/// One that every sweep can have.
ScheduleAttr getSmallestSchedule(const Sweep &sweep);

/// Whether the cache's slots gain from passing through LDS.
bool suitsCopies(const Sweep &sweep);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_KVQTOWORKGROUP_SCHEDULESEARCH_H
