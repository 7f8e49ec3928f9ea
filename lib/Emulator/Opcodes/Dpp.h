// Data-parallel primitives: the first source comes from another lane.

#ifndef KVQ_EMULATOR_OPCODES_DPP_H
#define KVQ_EMULATOR_OPCODES_DPP_H

#include "Syntax.h"

namespace kvq::emulator {

class Dpp {
public:
  explicit Dpp(Syntax &syntax);

  /// A lane whose source is out of range or inactive gets zero.
  Row permute(const Row &values, uint64_t exec) const;
  /// Such a lane writes nothing, unless under `bound_ctrl`.
  uint64_t writtenLanes(uint64_t exec) const;

private:
  bool hasSource(unsigned lane, uint64_t exec) const {
    return sources[lane] >= 0 && hasLane(exec, sources[lane]);
  }

  /// Negative when out of range.
  std::array<int, kLanes> sources{};
  uint64_t enabled = 0;
  bool zeroFills;
};

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_OPCODES_DPP_H
