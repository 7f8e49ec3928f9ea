// The HSA side of a launch: its limits, the memory that describes it to the
// kernel, and the registers that a wave starts with.

#ifndef KVQ_EMULATOR_DISPATCH_H
#define KVQ_EMULATOR_DISPATCH_H

#include "CodeObject.h"
#include "RegisterFile.h"
#include "kvq/Emulator/Api.h"

namespace kvq::emulator {

class Dispatch {
public:
  /// Fails if the launch does not suit the kernel or the chip.
  Dispatch(const Chip &chip, const Kernel &kernel,
           const KvqEmulatorLaunch &launch);

  unsigned waves() const { return (threads + kLanes - 1) / kLanes; }
  uint64_t entry() const;
  void initialize(RegisterFile &registers,
                  const std::array<uint32_t, 3> &workgroupId,
                  unsigned wave) const;

  uint32_t ldsBytes = 0;
  std::vector<uint8_t> arguments;
  std::array<uint8_t, 64> packet{};

private:
  void checkShape();
  void checkFloatMode() const;
  void buildArguments();
  void buildPacket();
  void buildUserSgprs();
  void buildWorkitemIds();

  const Kernel &kernel;
  const KvqEmulatorLaunch &launch;
  unsigned threads = 0;
  /// Those that the emulator cannot supply stay undefined.
  std::vector<std::optional<uint32_t>> userSgprs;
  std::vector<Row> workitemIds;
};

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_DISPATCH_H
