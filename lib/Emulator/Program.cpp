#include "Program.h"

#include "CodeObject.h"
#include "Fault.h"
#include "Opcodes/Table.h"

#include "llvm-c/Disassembler.h"
#include "llvm-c/Target.h"

#include <cstring>
#include <memory>
#include <mutex>

namespace kvq::emulator {
namespace {

constexpr const char *kUndecodable = "<undecodable>";

using Disassembler = std::unique_ptr<void, decltype(&LLVMDisasmDispose)>;

Disassembler createDisassembler(const Chip &chip) {
  static std::once_flag initialized;
  std::call_once(initialized, [] {
    LLVMInitializeAMDGPUTargetInfo();
    LLVMInitializeAMDGPUTargetMC();
    LLVMInitializeAMDGPUDisassembler();
  });
  Disassembler disassembler(LLVMCreateDisasmCPU("amdgcn-amd-amdhsa", chip.name,
                                                nullptr, 0, nullptr, nullptr),
                            LLVMDisasmDispose);
  if (!disassembler)
    fail("this LLVM has no disassembler for {0}", chip.name);
  return disassembler;
}

void bind(Instruction &instruction, const Chip &chip) {
  if (llvm::StringRef(instruction.text).contains("/*"))
    fail("the disassembler rejects an operand, such as a misaligned tuple");
  Syntax syntax(instruction.text);
  for (const Operand &operand : syntax.operands)
    if (operand.isVector() && operand.count > 1 && operand.id % 2 != 0)
      fail("misaligned register tuple {0}: expected an even first register",
           operand.text);
  instruction.mnemonic = syntax.mnemonic;
  OpcodeTable::of(chip).bind(syntax, instruction);
  syntax.requireAllTaken();
}

void requireAllocated(unsigned id, const Kernel &kernel) {
  unsigned architectural = std::min(kernel.vgprs(), kernel.accumOffset());
  auto require = [&](unsigned first, unsigned count, const char *kind) {
    if (id - first >= count)
      fail("{0} is beyond the {1} {2} of the kernel descriptor",
           registerName(id), count, kind);
  };
  if (id >= kFirstAgpr)
    require(kFirstAgpr, kernel.vgprs() - architectural, "AGPRs");
  else if (id >= kFirstVgpr)
    require(kFirstVgpr, architectural, "VGPRs");
  else if (id < kSgprCount)
    require(0, kernel.sgprs(), "SGPRs");
}

} // namespace

std::string Instruction::describe() const {
  return llvm::formatv("{0:x} `{1}`", address, text);
}

Program::Program(const CodeObject &object)
    : chip(*object.chip), begin(object.textBegin) {
  Disassembler disassembler = createDisassembler(chip);
  std::vector<uint8_t> code(object.image.data() + begin,
                            object.image.data() + object.textEnd);
  indices.assign(code.size() / 4, -1);
  std::array<char, 512> text{};
  for (size_t offset = 0; offset + 4 <= code.size();) {
    indices[offset / 4] = static_cast<int32_t>(instructions.size());
    Instruction &instruction = instructions.emplace_back();
    size_t bytes = LLVMDisasmInstruction(disassembler.get(), &code[offset],
                                         code.size() - offset, begin + offset,
                                         text.data(), text.size());
    instruction.address = begin + offset;
    instruction.bytes = bytes ? bytes : 4;
    instruction.text =
        bytes ? llvm::StringRef(text.data()).trim() : kUndecodable;
    std::memcpy(&instruction.firstWord, &code[offset], 4);
    offset += instruction.bytes;
  }
  instructions.push_back({.address = object.textEnd, .text = kUndecodable});
}

void Program::prepare(size_t index, const Kernel &kernel) {
  Instruction &instruction = instructions[index];
  if (!instruction.compute && !instruction.execute) {
    // A copy, so that a failure leaves nothing half bound for the next launch.
    Instruction bound = instruction;
    bind(bound, chip);
    instruction = std::move(bound);
  }
  for (unsigned id : instruction.reads)
    requireAllocated(id, kernel);
  for (unsigned id : instruction.writes)
    requireAllocated(id, kernel);
}

size_t Program::indexAt(uint64_t address) const {
  uint64_t word = (address - begin) / 4;
  if (address % 4 != 0 || word >= indices.size() || indices[word] < 0)
    fail("no instruction starts at {0:x}", address);
  return indices[word];
}

} // namespace kvq::emulator
