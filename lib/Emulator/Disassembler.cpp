#include "Disassembler.h"

#include "Fault.h"

#include "llvm-c/Disassembler.h"
#include "llvm-c/Target.h"
#include "llvm/ADT/StringExtras.h"

#include <cstring>
#include <mutex>

namespace kvq::emulator {
namespace {

constexpr uint32_t kLiteral = 0xff;
constexpr uint32_t kScalePrefix = 0xd3ac;

uint32_t bitsAt(uint32_t word, unsigned first, unsigned count) {
  return word >> first & ((1U << count) - 1);
}

/// Only instructions of 4 bytes may have a literal after them.
bool misplacesLiteral(uint32_t first, uint32_t second) {
  constexpr uint32_t kVop3 = 0x34;
  constexpr uint32_t kMubuf = 0x38;
  constexpr uint32_t kMtbuf = 0x3a;
  constexpr uint32_t kLastCompare = 0xff;
  constexpr uint32_t kReadFirstLane = 0x142;
  constexpr uint32_t kReadLane = 0x289;
  uint32_t encoding = bitsAt(first, 26, 6);
  if (encoding == kMubuf || encoding == kMtbuf)
    return bitsAt(second, 24, 8) == kLiteral;
  if (encoding != kVop3)
    return false;
  uint32_t opcode = bitsAt(first, 16, 10);
  bool writesScalar =
      opcode <= kLastCompare || opcode == kReadFirstLane || opcode == kReadLane;
  return (writesScalar && bitsAt(first, 0, 8) == kLiteral) ||
         bitsAt(second, 0, 9) == kLiteral || bitsAt(second, 9, 9) == kLiteral ||
         bitsAt(second, 18, 9) == kLiteral;
}

bool hasReservedSdwaSelector(uint32_t first, uint32_t second) {
  constexpr uint32_t kSdwa = 0xf9;
  constexpr uint32_t kVopc = 0x3e;
  if (bitsAt(first, 31, 1) != 0 || bitsAt(first, 0, 9) != kSdwa)
    return false;
  // A comparison has its destination where others have that one's selectors.
  return bitsAt(second, 16, 3) == 7 || bitsAt(second, 24, 3) == 7 ||
         (bitsAt(first, 25, 6) != kVopc &&
          (bitsAt(second, 8, 3) == 7 || bitsAt(second, 11, 2) == 3));
}

/// The part of a scaled MFMA after its prefix.
bool isMalformedProduct(uint32_t first, uint32_t second) {
  bool takesVectors = bitsAt(second, 8, 1) != 0 && bitsAt(second, 17, 1) != 0;
  return !takesVectors || misplacesLiteral(first, second);
}

/// LLVM 22 crashes on these.
bool crashesLlvm(const std::array<uint32_t, 4> &words) {
  constexpr uint32_t kMadmkF16 = 0x24;
  constexpr uint32_t kMadakF16 = 0x25;
  // It takes their constant for the code of a second literal.
  uint32_t opcode = bitsAt(words[0], 25, 7);
  if ((opcode == kMadmkF16 || opcode == kMadakF16) && words[1] == kLiteral)
    return true;
  if (bitsAt(words[0], 16, 16) == kScalePrefix &&
      isMalformedProduct(words[2], words[3]))
    return true;
  return misplacesLiteral(words[0], words[1]) ||
         hasReservedSdwaSelector(words[0], words[1]);
}

/// LLVM 22 first reads a scaled MFMA's factor as eight registers, and gives up
/// if those pass the last. So an FP4 factor in the last four is moved down.
/// Returns the numbers of the operands that were.
llvm::SmallVector<unsigned, 2>
lowerLastFactors(std::array<uint32_t, 4> &words) {
  constexpr uint32_t kFp4 = 4;
  constexpr uint32_t kLastFour = 252;
  llvm::SmallVector<unsigned, 2> moved;
  if (bitsAt(words[0], 16, 16) != kScalePrefix)
    return moved;
  std::array formats{bitsAt(words[2], 8, 3), bitsAt(words[3], 29, 3)};
  for (unsigned factor : {0, 1})
    if (formats[factor] == kFp4 &&
        bitsAt(words[3], 9 * factor, 8) == kLastFour) {
      words[3] -= kLastFour << 9 * factor;
      moved.push_back(factor + 1);
    }
  return moved;
}

std::string restoreFactors(llvm::StringRef text,
                           llvm::ArrayRef<unsigned> moved) {
  llvm::SmallVector<std::string> operands(llvm::split(text, ", "));
  for (unsigned index : moved)
    if (index < operands.size())
      operands[index].replace(1, std::string::npos, "[252:255]");
  return llvm::join(operands, ", ");
}

void *createContext(const Chip &chip) {
  static std::once_flag initialized;
  std::call_once(initialized, [] {
    LLVMInitializeAMDGPUTargetInfo();
    LLVMInitializeAMDGPUTargetMC();
    LLVMInitializeAMDGPUDisassembler();
  });
  return LLVMCreateDisasmCPU("amdgcn-amd-amdhsa", chip.name, nullptr, 0,
                             nullptr, nullptr);
}

} // namespace

Disassembler::Disassembler(const Chip &chip)
    : context(createContext(chip), LLVMDisasmDispose) {
  if (!context)
    fail("this LLVM has no disassembler for {0}", chip.name);
}

std::optional<Disassembler::Decoded>
Disassembler::decode(llvm::ArrayRef<uint8_t> code, uint64_t address) const {
  // Padded, because LLVM also crashes if the bytes end before a literal.
  std::array<uint32_t, 4> words{};
  std::memcpy(words.data(), code.data(), std::min(code.size(), sizeof words));
  if (crashesLlvm(words))
    return std::nullopt;
  auto moved = lowerLastFactors(words);
  std::array<char, 512> text{};
  unsigned bytes = LLVMDisasmInstruction(
      context.get(), reinterpret_cast<uint8_t *>(words.data()), sizeof words,
      address, text.data(), text.size());
  if (bytes == 0 || bytes > code.size())
    return std::nullopt;
  return Decoded{bytes,
                 restoreFactors(llvm::StringRef(text.data()).trim(), moved)};
}

} // namespace kvq::emulator
