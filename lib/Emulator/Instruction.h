// A decoded instruction.

#ifndef KVQ_EMULATOR_INSTRUCTION_H
#define KVQ_EMULATOR_INSTRUCTION_H

#include "Syntax.h"

#include "llvm/ADT/SmallVector.h"

#include <functional>

namespace kvq::emulator {

class Wave;

enum class Unit : uint8_t { Vector, Transcendental, Mfma, Lds, Memory, Scalar };
constexpr unsigned kUnitCount = 6;

struct Instruction {
  uint64_t address = 0;
  unsigned bytes = 0;
  uint32_t firstWord = 0;
  std::string text;

  // The opcode fills in the rest when the instruction is first reached.
  std::string mnemonic;
  Unit unit = Unit::Scalar;
  unsigned issueSlots = 0;
  llvm::SmallVector<uint16_t, 8> reads;
  llvm::SmallVector<uint16_t, 4> writes;
  /// The writes arrive later, under a wait counter.
  bool isLoad = false;
  /// Set if the instruction is a pure function of registers...
  std::function<void(State &)> compute;
  /// ... and this one otherwise.
  std::function<void(Wave &)> execute;

  void addRead(const Operand &operand) { append(reads, operand); }
  void addWrite(const Operand &operand) { append(writes, operand); }
  /// The address and the text.
  std::string describe() const;

private:
  static void append(llvm::SmallVectorImpl<uint16_t> &ids,
                     const Operand &operand) {
    for (unsigned index = 0; index < operand.count; ++index)
      ids.push_back(operand.id + index);
  }
};

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_INSTRUCTION_H
