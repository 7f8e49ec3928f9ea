#include "Judge.h"

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

#include <cmath>

namespace mlir::kvq::tuning {

/// Twice attention's error bound, since each result may be that far off.
static constexpr double largestDifference = 1.2e-2;

static double relativeDifference(ArrayRef<float> actual,
                                 ArrayRef<float> expected) {
  double difference = 0, size = 0;
  for (auto [one, other] : llvm::zip_equal(actual, expected)) {
    difference += std::pow(one - other, 2);
    size += std::pow(other, 2);
  }
  return std::sqrt(difference / size);
}

static llvm::json::Object takeStats(const LoadedBundle &bundle) {
  const char *text = nullptr;
  check(kvqTakeEmulatorStats(bundle.get(), &text));
  return std::move(*llvm::cantFail(llvm::json::parse(text)).getAsObject());
}

static double numberOf(const llvm::json::Object &stats, StringRef name) {
  return stats.getNumber(name).value_or(0);
}

Judge::Judge(const LoadedBundle &usual, const LayerConfig &layer,
             BatchShape shape, const Target &target)
    : target(target), workload(usual, layer, shape) {
  // The store's counts are not attention's.
  if (!usual.info.onGpu)
    takeStats(usual);
  expected = workload.attend(usual);
  usualCost = usual.info.onGpu ? workload.timeMicroseconds(usual)
                               : count(usual, limits);
}

/// The clocks of a compute unit's busier pipe, launch by launch.
double Judge::count(const LoadedBundle &candidate, Unpriced &unpriced) const {
  double total = 0, longest = 0;
  const llvm::json::Object stats = takeStats(candidate);
  for (const llvm::json::Value &value : *stats.getArray("launches")) {
    const llvm::json::Object &launch = *value.getAsObject();
    const double clocks = std::max(numberOf(launch, "issue_slots"),
                                   numberOf(launch, "lds_clocks"));
    total += clocks;
    if (clocks <= longest)
      continue;
    longest = clocks;
    unpriced = {std::min(numberOf(launch, "peak_bytes_in_flight") *
                             numberOf(launch, "waves_per_cu"),
                         static_cast<double>(target.bytesInFlight)),
                numberOf(launch, "scratch_bytes")};
  }
  return total;
}

double Judge::rate(const LoadedBundle &candidate) {
  const double difference =
      relativeDifference(workload.attend(candidate), expected);
  if (std::isnan(difference) || difference > largestDifference)
    throw std::runtime_error(llvm::formatv(
        "expected the default's output within {0:e}, but got it within {1:e}",
        largestDifference, difference));
  if (candidate.info.onGpu)
    return workload.timeMicroseconds(candidate);
  Unpriced unpriced;
  const double clocks = count(candidate, unpriced);
  return unpriced.bytesInFlight < limits.bytesInFlight ||
                 unpriced.spillBytes > limits.spillBytes
             ? std::numeric_limits<double>::infinity()
             : clocks;
}

} // namespace mlir::kvq::tuning
