#include "Opcodes/Table.h"

#include "Chip.h"
#include "Fault.h"
#include "Opcodes/VectorUnit.h"

namespace kvq::emulator {
namespace {

void bindScalar(const Signature &signature, ScalarFunction function,
                unsigned traits, Syntax &syntax, Instruction &instruction) {
  Operand scc = Operand::registers(kScc, 1);
  std::vector<Operand> operands = syntax.operands;
  Operand destination;
  if (signature.result != Type::None) {
    destination = syntax.operand(0);
    if (!destination.isRegister() || destination.isVector())
      fail("unknown operand '{0}'", destination.text);
    operands.erase(operands.begin());
  }
  if (traits & ReadsDestination)
    operands.push_back(destination);
  if (llvm::is_contained(signature.sources, Type::Flag))
    operands.push_back(scc);
  if (operands.size() != signature.sourceCount)
    fail("expected {0} sources, got {1}", signature.sourceCount,
         operands.size());

  std::vector<Uniform> sources;
  for (auto [operand, type] : llvm::zip(operands, signature.sources)) {
    sources.emplace_back(operand, type);
    instruction.addRead(operand);
  }
  instruction.addWrite(destination);
  if (signature.writesFlag)
    instruction.addWrite(scc);
  instruction.compute = [=, writesScc = signature.writesFlag](State &state) {
    std::array<u64, kMaxSources> values{};
    for (size_t index = 0; index < sources.size(); ++index)
      values[index] = sources[index].read(state);
    auto [value, flag] = function(values);
    if (destination.count == 2)
      state.setPair(destination.id, value);
    else if (destination.count == 1)
      state.scalars[destination.id] = static_cast<u32>(value);
    if (writesScc)
      state.scalars[kScc] = flag;
  };
}

} // namespace

OpcodeTable::OpcodeTable(const Chip &chip) : chip(chip) {
  for (auto *addFamily : {addControl, addConversions, addFloatArithmetic,
                          addIntegerArithmetic, addLaneMoves, addLdsAccesses,
                          addMatrix, addMemoryAccesses, addScalarArithmetic})
    addFamily(*this);
}

const OpcodeTable &OpcodeTable::of(const Chip &chip) {
  static const std::vector<OpcodeTable> tables = [] {
    std::vector<OpcodeTable> all;
    all.reserve(kChips.size());
    for (const Chip &each : kChips)
      all.push_back(OpcodeTable(each));
    return all;
  }();
  return tables[&chip - kChips.data()];
}

void OpcodeTable::add(const std::string &mnemonic, Unit unit, Binder binder) {
  if (!opcodes.insert({mnemonic, std::pair(unit, std::move(binder))}).second)
    fail("the opcode table defines '{0}' twice", mnemonic);
}

void OpcodeTable::addVector(const std::string &mnemonic,
                            const Signature &signature, LaneLoop loop,
                            unsigned traits) {
  add(mnemonic, traits & Transcendental ? Unit::Transcendental : Unit::Vector,
      [=](Syntax &syntax, Instruction &instruction) {
        bindVector(signature, loop, traits, syntax, instruction);
      });
}

void OpcodeTable::addScalar(const std::string &mnemonic,
                            const Signature &signature, ScalarFunction function,
                            unsigned traits) {
  add(mnemonic, Unit::Scalar, [=](Syntax &syntax, Instruction &instruction) {
    bindScalar(signature, function, traits, syntax, instruction);
  });
}

void OpcodeTable::bind(Syntax &syntax, Instruction &instruction) const {
  auto found = opcodes.find(syntax.mnemonic);
  if (found == opcodes.end())
    fail("unknown opcode '{0}'", syntax.mnemonic);
  const auto &[unit, binder] = found->second;
  instruction.unit = unit;
  if (unit == Unit::Vector)
    instruction.issueSlots = 1;
  else if (unit == Unit::Transcendental)
    instruction.issueSlots = chip.transcendentalSlots;
  binder(syntax, instruction);
}

} // namespace kvq::emulator
