// What launches did, and its JSON form. docs/emulator.md explains the keys.

#ifndef KVQ_EMULATOR_STATS_H
#define KVQ_EMULATOR_STATS_H

#include "CostModel.h"
#include "GlobalMemory.h"
#include "Instruction.h"

#include <map>

namespace kvq::emulator {

/// The figures that add up over launches.
struct Totals {
  std::map<std::string, uint64_t> instructions;
  std::array<uint64_t, kUnitCount> units{};
  uint64_t issueSlots = 0;
  LdsCost lds;
  std::map<std::string, Traffic> buffers;

  void addTraffic(const std::string &buffer, const Traffic &traffic);
};

struct LaunchStats {
  std::string kernel;
  std::array<uint32_t, 3> grid{};
  std::array<uint32_t, 3> workgroup{};
  unsigned vgprs = 0;
  unsigned sgprs = 0;
  unsigned ldsBytes = 0;
  unsigned scratchBytes = 0;
  unsigned wavesPerCu = 0;
  Totals totals;
  std::vector<uint64_t> workgroupIssueSlots;
  std::vector<uint64_t> workgroupBytesRead;
  uint64_t peakBytesInFlight = 0;
  /// The sum over issue slots of the issuing wave's bytes in flight.
  uint64_t slotBytesInFlight = 0;
};

std::string toJson(const Chip &chip, const std::vector<LaunchStats> &launches);

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_STATS_H
