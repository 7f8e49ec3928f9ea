// Moves one lane's data between its registers and memory.

#ifndef KVQ_EMULATOR_OPCODES_TRANSFER_H
#define KVQ_EMULATOR_OPCODES_TRANSFER_H

#include "State.h"

#include <cstring>

namespace kvq::emulator {

struct Transfer {
  enum class Half : uint8_t { Neither, Low, High };

  unsigned bytes;
  bool isSigned = false;
  /// For the d16 forms. With ECC on, as it is on these chips, a load clears
  /// the other half.
  Half half = Half::Neither;

  unsigned registers() const { return (bytes + 3) / 4; }
  unsigned shift() const { return half == Half::High ? 16 : 0; }
  /// The bits of each register that a store uses.
  uint32_t storedBits() const {
    return bytes < 4 ? ((1U << 8 * bytes) - 1) << shift() : ~0U;
  }

  void load(const uint8_t *from, State &state, unsigned id,
            unsigned lane) const {
    if (bytes >= 4) {
      for (size_t index = 0; index < bytes / 4; ++index)
        std::memcpy(&state.row(id + index)[lane], from + 4 * index, 4);
      return;
    }
    uint32_t value = bytes == 1 ? from[0] : from[0] | from[1] << 8;
    if (isSigned && value >> (8 * bytes - 1))
      value |= ~0U << 8 * bytes;
    state.row(id)[lane] =
        half == Half::Neither ? value : (value & 0xffff) << shift();
  }

  void store(uint8_t *to, const State &state, unsigned id,
             unsigned lane) const {
    if (bytes >= 4) {
      for (size_t index = 0; index < bytes / 4; ++index)
        std::memcpy(to + 4 * index, &state.row(id + index)[lane], 4);
      return;
    }
    uint32_t value = state.row(id)[lane] >> shift();
    std::memcpy(to, &value, bytes);
  }
};

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_OPCODES_TRANSFER_H
