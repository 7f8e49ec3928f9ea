// An instruction as the disassembler prints it, split into its parts.

#ifndef KVQ_EMULATOR_SYNTAX_H
#define KVQ_EMULATOR_SYNTAX_H

#include "State.h"

#include "llvm/ADT/StringRef.h"

#include <map>
#include <optional>

namespace kvq::emulator {

/// How an opcode interprets an operand, which decides the bits of a constant.
enum class Type : uint8_t {
  None,
  /// One bit for each lane, or SCC in a scalar instruction.
  Flag,
  Int16,
  Int32,
  UInt64,
  Int64,
  F16,
  BF16,
  F32,
  F64,
  F16Pair,
  BF16Pair,
};

constexpr bool is16Bit(Type type) {
  return type == Type::Int16 || type == Type::F16 || type == Type::BF16;
}
constexpr bool is64Bit(Type type) {
  return type == Type::UInt64 || type == Type::Int64 || type == Type::F64;
}

struct Operand {
  enum class Kind : uint8_t { Register, Integer, Real, Off, Unknown };

  Kind kind = Kind::Unknown;
  unsigned id = 0;
  unsigned count = 0;
  int64_t integer = 0;
  double real = 0;
  bool negate = false;
  bool absolute = false;
  bool signExtend = false;
  std::string text;

  static Operand registers(unsigned id, unsigned count);
  static Operand constant(int64_t value);

  bool isRegister() const { return kind == Kind::Register; }
  bool isVector() const { return isRegister() && id >= kFirstVgpr; }
  uint64_t constantBits(Type type) const;
};

/// A scalar register or a constant, ready to be read.
class Uniform {
public:
  Uniform() = default;
  Uniform(const Operand &operand, Type type);

  uint64_t read(const State &state) const {
    if (count == 0)
      return bits;
    return count == 1 ? state.scalars[id] : state.pair(id);
  }

private:
  unsigned id = 0;
  unsigned count = 0;
  uint64_t bits = 0;
};

/// An opcode takes the modifiers that it implements. Any left over are unknown.
class Syntax {
public:
  explicit Syntax(llvm::StringRef text);

  const Operand &operand(size_t index) const;
  std::optional<std::string> take(const std::string &modifier);
  bool takeFlag(const std::string &modifier);
  std::optional<int64_t> takeInteger(const std::string &modifier);
  /// Packs a list such as `op_sel:[1,0,1]`, first entry lowest.
  std::optional<unsigned> takeList(const std::string &modifier,
                                   unsigned bitsPerEntry = 1);
  /// For opcodes that read their fields from the encoding.
  void takeAll() { modifiers.clear(); }
  void requireAllTaken() const;

  std::string mnemonic;
  /// "_e32", "_e64", "_sdwa", "_dpp" or nothing.
  std::string suffix;
  std::vector<Operand> operands;

private:
  std::map<std::string, std::string> modifiers;
};

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_SYNTAX_H
