// A workgroup's local data share, and the races between its waves.

#ifndef KVQ_EMULATOR_LDS_H
#define KVQ_EMULATOR_LDS_H

#include "State.h"

namespace kvq::emulator {

/// Each of `lanes` touches `bytes` bytes at its address.
struct LdsAccess {
  Row addresses;
  uint64_t lanes;
  unsigned bytes;
};

/// Up to 16 bytes for each lane.
using LaneBytes = std::array<std::array<uint8_t, 16>, kLanes>;

/// Two waves race if they touch a byte between the same two barriers and one
/// of them changes it. Waves may write the same value, as Triton's do.
class Lds {
public:
  Lds(uint32_t bytes, unsigned waves);

  void beginWorkgroup();
  void passBarrier() { ++epoch; }

  /// Checks a read. Returns whether the bytes are the same in both worlds.
  bool read(const LdsAccess &access, unsigned wave);
  void write(const LdsAccess &access, unsigned wave, const LaneBytes &realData,
             const LaneBytes &shadowData);
  /// Counts a write that nothing waited for as falling after the barrier too.
  void carryOver(const LdsAccess &access, unsigned wave);

  std::vector<uint8_t> real;
  std::vector<uint8_t> shadow;

private:
  /// Who touched a dword since the last barrier: four byte bits for each wave.
  struct History {
    uint64_t epoch = 0;
    uint64_t readers = 0;
    uint64_t writers = 0;
  };

  void prepare(const LdsAccess &access);
  /// Calls `body(history, dwordAddress, byteBits)` for each dword of a range.
  template <typename Body>
  void forEachDword(uint32_t address, unsigned bytes, Body body);

  std::vector<History> histories;
  uint64_t epoch = 0;
  bool shared;
  bool cleared = false;
};

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_LDS_H
