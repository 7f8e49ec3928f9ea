// The file in which --tune keeps its winners. docs/tuning.md has its format.

#ifndef KVQ_COMPILER_SCHEDULEFILE_H
#define KVQ_COMPILER_SCHEDULEFILE_H

#include "kvq/Conversion/TunedSchedules.h"

namespace mlir::kvq {

struct Winner {
  ScheduleChoice choice;
  /// The GPU that timed it. Empty if it was counted on the emulator.
  std::string gpu;
  /// What it ran on, for people to read.
  std::string workload;
  /// Microseconds, or modelled clocks.
  double cost = 0, defaultCost = 0;
};

/// By each kernel's `describeForTuning`.
using Winners = std::map<std::string, Winner>;

/// Beside the bundles that Python keeps. Empty for a user with no home.
std::string getDefaultScheduleFile();

/// A file that does not exist holds none.
FailureOr<Winners> readWinners(Location loc, StringRef path);

/// Keeps the file's other winners, even those that a process adds meanwhile.
LogicalResult saveWinner(Location loc, StringRef path, StringRef kernel,
                         const Winner &winner);

TunedSchedules getChoices(const Winners &winners);

} // namespace mlir::kvq

#endif // KVQ_COMPILER_SCHEDULEFILE_H
