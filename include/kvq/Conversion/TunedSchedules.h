// What tuning found to beat --kvq-select-schedule's own choice.

#ifndef KVQ_CONVERSION_TUNEDSCHEDULES_H
#define KVQ_CONVERSION_TUNEDSCHEDULES_H

#include "kvq/Conversion/GPUPasses.h"

#include <map>

namespace mlir::kvq {
namespace wg {
struct Sweep;
} // namespace wg

/// The pass's options of these names. It fits the rest of a schedule to them.
struct ScheduleChoice {
  bool operator==(const ScheduleChoice &) const = default;
  /// As pipeline options, or "the default".
  std::string spell() const;

  unsigned stepTokens = 0, waves = 0, waveQueries = 0;
  bool warm = true, cooperative = true;
};

/// By each kernel's `describeForTuning`.
using TunedSchedules = std::map<std::string, ScheduleChoice>;

/// Equal for kernels that one choice serves. None for a kernel that holds code
/// of the program's own, or that has too little work to tune.
std::optional<std::string> describeForTuning(const wg::Sweep &sweep);

/// Null unless tuning found something better than the default for the sweep.
const ScheduleChoice *findTunedChoice(const wg::Sweep &sweep,
                                      const TunedSchedules &tuned);

/// Whether an option decides something that tuning would. The size of the grid
/// only describes the device.
bool overridesTuning(const SelectSchedulePassOptions &options);

std::unique_ptr<Pass>
createSelectSchedulePass(const SelectSchedulePassOptions &options,
                         TunedSchedules tuned);

} // namespace mlir::kvq

#endif // KVQ_CONVERSION_TUNEDSCHEDULES_H
