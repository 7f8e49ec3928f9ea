// A wave's registers, and which of their bits depend on uninitialised storage.
//
// Compiled code moves undefined bits about freely, so reading them is no fault.
// Instead the wave runs in two worlds. Whatever nothing wrote is all zeros in
// the real one, and all ones (a NaN in the float formats) in the shadow. A bit
// that differs between them provably depends on such storage. Only instructions
// that touch a differing register run twice.

#ifndef KVQ_EMULATOR_REGISTERFILE_H
#define KVQ_EMULATOR_REGISTERFILE_H

#include "Instruction.h"

namespace kvq::emulator {

class RegisterFile {
public:
  /// Makes every register undefined, without touching their values yet.
  void reset();
  void define(unsigned id, uint32_t value);
  void define(unsigned id, const Row &values);

  /// Must precede the other calls for an instruction.
  void begin(const Instruction &instruction) {
    current = &instruction;
    forked = false;
    bool allSame = true;
    for (unsigned id : instruction.reads)
      allSame &= status[id] == Status::Same;
    for (unsigned id : instruction.writes)
      allSame &= status[id] == Status::Same;
    if (!allSame)
      fork();
  }

  /// Runs the instruction's effect in each world that needs it.
  template <typename Effect>
  void apply(const Effect &effect) {
    effect(real);
    if (forked) {
      effect(shadow);
      join();
    }
  }

  /// Announces a load from memory that differs between the worlds.
  void loadsUndefined(const char *memory);
  /// The shadow world's view of the instruction's operands.
  const State &shadowOperands() const { return forked ? shadow : real; }
  /// Fails if the given bits of the given lanes differ between the worlds.
  void requireDefined(const Operand &operand, uint64_t lanes, const char *use,
                      uint32_t bits = ~0U) const {
    if (forked)
      compare(operand, lanes, use, bits);
  }

  State real;
  State shadow;

private:
  /// The shadow of a `Same` register is stale, as is all of an `Untouched` one.
  enum class Status : uint8_t { Same, Differs, Untouched };

  struct Origin {
    /// Null for a register.
    const char *memory;
    unsigned id;
    const Instruction *reader;
  };

  void fork();
  void join();
  void materialize(unsigned id);
  void compare(const Operand &operand, uint64_t lanes, const char *use,
               uint32_t bits) const;
  std::string describeOrigin(unsigned id) const;

  std::array<Status, kRegisterCount> status;
  std::array<Origin, kRegisterCount> origins;
  const Instruction *current = nullptr;
  bool forked = false;
  std::optional<Origin> cause;
};

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_REGISTERFILE_H
