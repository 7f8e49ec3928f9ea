// Where each lane of a global, flat, buffer or scratch instruction points.

#ifndef KVQ_EMULATOR_OPCODES_ADDRESSING_H
#define KVQ_EMULATOR_OPCODES_ADDRESSING_H

#include "Instruction.h"

namespace kvq::emulator {

enum class Segment : uint8_t { Global, Buffer, Scratch };

struct LaneAddresses {
  std::array<uint64_t, kLanes> addresses;
  /// How many of each lane's bytes pass a buffer's range check.
  std::array<uint8_t, kLanes> bytes;
  uint64_t lanes;

  /// The lanes whose address is also that of a lower lane.
  uint64_t repeats() const;
};

class Addressing {
public:
  /// `operands` are the instruction's, without the data.
  Addressing(Segment segment, const std::vector<Operand> &operands,
             Syntax &syntax, Instruction &instruction);

  LaneAddresses resolve(Wave &wave, unsigned bytes) const;

  int64_t offset;

private:
  void resolveBuffer(const State &state, unsigned bytes,
                     LaneAddresses &result) const;

  Segment segment;
  /// Each may be absent or `off`.
  Operand perLane;
  Operand base;
  Operand scalarOffset;
  Uniform scalarOffsetValue;
};

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_OPCODES_ADDRESSING_H
