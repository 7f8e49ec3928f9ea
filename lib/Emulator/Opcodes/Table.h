// The opcodes that the emulator knows. An arithmetic opcode is one line:
//
//   table.vector("v_add_f32", [](f32 a, f32 b) { return a + b; });
//
// The lambda's types give the operands, constants and modifiers their meaning.

#ifndef KVQ_EMULATOR_OPCODES_TABLE_H
#define KVQ_EMULATOR_OPCODES_TABLE_H

#include "Instruction.h"
#include "Opcodes/Signature.h"

namespace kvq::emulator {

struct Chip;

/// What a lambda's types cannot say. Implicit sources follow the written ones,
/// in this order.
enum Trait : uint16_t {
  ReadsDestination = 1,
  ReadsVcc = 2,
  /// The lambda interprets op_sel, or the truth table, itself.
  TakesOpSel = 4,
  TakesTruthTable = 8,
  Transcendental = 16,
  /// VOP3P: the lambda runs once for each half.
  Packed = 32,
  /// Each f32 source may be either half of a register instead.
  Mixed = 64,
  WritesHighHalf = 128,
  /// The last source is the mode bit that makes overflows saturate.
  ReadsSaturate = 256,
};

/// Takes an instruction's modifiers and fills in its effect and registers.
using Binder = std::function<void(Syntax &, Instruction &)>;

class OpcodeTable {
public:
  static const OpcodeTable &of(const Chip &chip);
  void bind(Syntax &syntax, Instruction &instruction) const;

  void add(const std::string &mnemonic, Unit unit, Binder binder);

  /// A `bool` source or result is a lane mask.
  template <typename Lambda>
  void vector(const std::string &mnemonic, Lambda, unsigned traits = 0) {
    addVector(mnemonic, Semantics<Lambda>::signature(),
              Semantics<Lambda>::laneLoop, traits);
  }

  /// A `bool` source or result is SCC.
  template <typename Lambda>
  void scalar(const std::string &mnemonic, Lambda, unsigned traits = 0) {
    addScalar(mnemonic, Semantics<Lambda>::signature(),
              Semantics<Lambda>::scalar, traits);
  }

  const Chip &chip;

private:
  explicit OpcodeTable(const Chip &chip);
  void addVector(const std::string &mnemonic, const Signature &signature,
                 LaneLoop loop, unsigned traits);
  void addScalar(const std::string &mnemonic, const Signature &signature,
                 ScalarFunction function, unsigned traits);

  std::map<std::string, std::pair<Unit, Binder>> opcodes;
};

void addControl(OpcodeTable &table);
void addConversions(OpcodeTable &table);
void addFloatArithmetic(OpcodeTable &table);
void addIntegerArithmetic(OpcodeTable &table);
void addLaneMoves(OpcodeTable &table);
void addLdsAccesses(OpcodeTable &table);
void addMatrix(OpcodeTable &table);
void addMemoryAccesses(OpcodeTable &table);
void addScalarArithmetic(OpcodeTable &table);

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_OPCODES_TABLE_H
