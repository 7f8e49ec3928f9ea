// Gives a cost to each schedule of one kernel: its time on the GPU that is
// there, or else its modelled clocks on the emulator.

#ifndef KVQ_LIB_TUNING_JUDGE_H
#define KVQ_LIB_TUNING_JUDGE_H

#include "Workload.h"
#include "kvq/Target/Target.h"

namespace mlir::kvq::tuning {

class Judge {
public:
  /// `usual` is the layer's bundle with the default schedules. Throws
  /// std::runtime_error, as `rate` does.
  Judge(const LoadedBundle &usual, const LayerConfig &layer, BatchShape shape,
        const Target &target);

  /// Infinite for a schedule whose faults the model cannot price.
  double rate(const LoadedBundle &candidate);

  double usualCost = 0;

private:
  /// What counts leave out: the latency that loads under way hide, and the
  /// traffic of spills.
  struct Unpriced {
    double bytesInFlight = 0, spillBytes = 0;
  };
  double count(const LoadedBundle &candidate, Unpriced &unpriced) const;

  const Target &target;
  Workload workload;
  std::vector<float> expected;
  Unpriced limits;
};

} // namespace mlir::kvq::tuning

#endif // KVQ_LIB_TUNING_JUDGE_H
