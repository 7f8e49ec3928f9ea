#include "Syntax.h"

#include "Fault.h"
#include "Numbers.h"

#include "llvm/ADT/StringExtras.h"

using llvm::StringRef;

namespace kvq::emulator {
namespace {

struct NamedRegister {
  const char *name;
  unsigned id;
  unsigned count;
};

constexpr std::array<NamedRegister, 9> kNamedRegisters = {{
    {"vcc_lo", kVcc, 1},
    {"vcc_hi", kVcc + 1, 1},
    {"vcc", kVcc, 2},
    {"m0", kM0, 1},
    {"exec_lo", kExec, 1},
    {"exec_hi", kExec + 1, 1},
    {"exec", kExec, 2},
    {"scc", kScc, 1},
    {"src_scc", kScc, 1},
}};

bool unwrap(StringRef &text, StringRef open, StringRef close) {
  if (!text.starts_with(open) || !text.ends_with(close))
    return false;
  text = text.drop_front(open.size()).drop_back(close.size());
  return true;
}

bool parseRegister(StringRef text, Operand &operand) {
  for (const NamedRegister &named : kNamedRegisters) {
    if (text == named.name) {
      operand.id = named.id;
      operand.count = named.count;
      return true;
    }
  }
  unsigned base = 0;
  if (text.consume_front("v"))
    base = kFirstVgpr;
  else if (text.consume_front("a"))
    base = kFirstAgpr;
  else if (!text.consume_front("s"))
    return false;
  unwrap(text, "[", "]");
  auto [firstText, lastText] = text.split(':');
  unsigned first = 0;
  if (firstText.getAsInteger(10, first))
    return false;
  unsigned last = first;
  if (!lastText.empty() && lastText.getAsInteger(10, last))
    return false;
  operand.id = base + first;
  operand.count = last - first + 1;
  return true;
}

Operand parseOperand(StringRef text) {
  Operand operand;
  operand.text = text.str();
  bool isNumber = text.size() > 1 && llvm::isDigit(text[1]);
  operand.negate =
      unwrap(text, "neg(", ")") || (!isNumber && text.consume_front("-"));
  operand.absolute = unwrap(text, "|", "|");
  operand.signExtend = unwrap(text, "sext(", ")");
  unwrap(text, "lit(", ")");
  if (text == "off")
    operand.kind = Operand::Kind::Off;
  else if (parseRegister(text, operand))
    operand.kind = Operand::Kind::Register;
  else if (!text.getAsInteger(0, operand.integer))
    operand.kind = Operand::Kind::Integer;
  else if (!text.getAsDouble(operand.real))
    operand.kind = Operand::Kind::Real;
  return operand;
}

/// Removes the text up to the next space or comma outside brackets.
StringRef takeToken(StringRef &text) {
  size_t end = 0;
  for (int depth = 0; end < text.size(); ++end) {
    char next = text[end];
    depth += (next == '(' || next == '[') - (next == ')' || next == ']');
    if (depth == 0 && (next == ' ' || next == ','))
      break;
  }
  StringRef token = text.take_front(end);
  text = text.drop_front(end).ltrim();
  return token;
}

} // namespace

std::string registerName(unsigned id) {
  for (const NamedRegister &named : kNamedRegisters)
    if (named.id == id)
      return named.name;
  if (id >= kFirstAgpr)
    return "a" + std::to_string(id - kFirstAgpr);
  if (id >= kFirstVgpr)
    return "v" + std::to_string(id - kFirstVgpr);
  return "s" + std::to_string(id);
}

Operand Operand::registers(unsigned id, unsigned count) {
  return {.kind = Kind::Register, .id = id, .count = count};
}

Operand Operand::constant(int64_t value) {
  return {.kind = Kind::Integer, .integer = value};
}

uint64_t Operand::constantBits(Type type) const {
  if (kind == Kind::Integer) {
    // A literal has 32 bits: the high ones of a double, else the low ones.
    bool isLiteral = integer < -16 || integer > 64;
    if (type == Type::F64 && isLiteral && integer >> 32 == 0)
      return static_cast<uint64_t>(integer) << 32;
    if (type == Type::Int64)
      return int64_t{static_cast<int32_t>(integer)};
    return is64Bit(type) ? integer : static_cast<uint32_t>(integer);
  }
  if (kind != Kind::Real)
    fail("unknown operand '{0}'", text);
  if (is64Bit(type))
    return std::bit_cast<uint64_t>(real);
  auto single = static_cast<float>(real);
  if (type == Type::F16 || type == Type::F16Pair)
    return std::bit_cast<uint16_t>(static_cast<f16>(single));
  if (type == Type::BF16 || type == Type::BF16Pair)
    return bitsOf(single) >> 16;
  return bitsOf(single);
}

Uniform::Uniform(const Operand &operand, Type type)
    : id(operand.id), count(operand.count) {
  if (operand.isVector())
    fail("expected a scalar operand, got '{0}'", operand.text);
  if (!operand.isRegister())
    bits = operand.constantBits(type);
}

Syntax::Syntax(StringRef text) {
  StringRef name = takeToken(text);
  for (StringRef candidate : {"_e32", "_e64", "_sdwa", "_dpp"})
    if (name.consume_back(candidate))
      suffix = candidate;
  mnemonic = name.str();
  for (bool more = !text.empty(); more; text = text.ltrim()) {
    operands.push_back(parseOperand(takeToken(text)));
    more = text.consume_front(",");
  }
  while (!text.empty()) {
    auto [modifier, value] = takeToken(text).split(':');
    modifiers[modifier.str()] = value.str();
    text = text.ltrim(", ");
  }
}

const Operand &Syntax::operand(size_t index) const {
  if (index >= operands.size())
    fail("expected at least {0} operands, got {1}", index + 1, operands.size());
  return operands[index];
}

std::optional<std::string> Syntax::take(const std::string &modifier) {
  auto node = modifiers.extract(modifier);
  return node ? std::optional(node.mapped()) : std::nullopt;
}

bool Syntax::takeFlag(const std::string &modifier) {
  return take(modifier).has_value();
}

std::optional<int64_t> Syntax::takeInteger(const std::string &modifier) {
  std::optional<std::string> text = take(modifier);
  if (!text)
    return std::nullopt;
  int64_t value = 0;
  if (StringRef(*text).getAsInteger(0, value))
    fail("unknown modifier '{0}:{1}'", modifier, *text);
  return value;
}

std::optional<unsigned> Syntax::takeList(const std::string &modifier,
                                         unsigned bitsPerEntry) {
  std::optional<std::string> text = take(modifier);
  if (!text)
    return std::nullopt;
  unsigned packed = 0;
  for (char digit : llvm::reverse(*text))
    if (llvm::isDigit(digit))
      packed = packed << bitsPerEntry | (digit - '0');
  return packed;
}

void Syntax::requireAllTaken() const {
  if (!modifiers.empty())
    fail("unknown modifier '{0}'", modifiers.begin()->first);
}

} // namespace kvq::emulator
