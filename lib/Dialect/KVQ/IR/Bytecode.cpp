#include "Bytecode.h"

#include "mlir/AsmParser/AsmParser.h"

#include <array>

namespace mlir::kvq {
namespace {

struct Version : DialectVersion {
  explicit Version(uint64_t number) : number(number) {}
  uint64_t number;
};

} // namespace

/// Element i rewrites the IR of version i + 1 for the next, so adding one is
/// what raises the version. An op's attributes are stored by position: an op
/// that gains or loses one must also read the old order, in `readProperties`.
static constexpr std::array<LogicalResult (*)(Operation *), 0> upgrades = {};
static constexpr uint64_t currentVersion = upgrades.size() + 1;

void Bytecode::writeVersion(DialectBytecodeWriter &writer) const {
  writer.writeVarInt(currentVersion);
}

std::unique_ptr<DialectVersion>
Bytecode::readVersion(DialectBytecodeReader &reader) const {
  uint64_t number = 0;
  if (failed(reader.readVarInt(number)))
    return nullptr;
  if (number >= 1 && number <= currentVersion)
    return std::make_unique<Version>(number);
  reader.emitError() << "the bytecode has version " << number
                     << " of the kvq dialect, but this kvq reads up to version "
                     << currentVersion << "; update kvq";
  return nullptr;
}

LogicalResult
Bytecode::upgradeFromVersion(Operation *top,
                             const DialectVersion &version) const {
  const uint64_t number = static_cast<const Version &>(version).number;
  return success(llvm::all_of(
      llvm::drop_begin(upgrades, number - 1),
      [&](const auto upgrade) { return succeeded(upgrade(top)); }));
}

template <typename Value>
static LogicalResult writeText(Value value, DialectBytecodeWriter &writer) {
  std::string text;
  llvm::raw_string_ostream(text) << value;
  // The context keeps the text alive for the writer.
  writer.writeOwnedString(StringAttr::get(value.getContext(), text));
  return success();
}

LogicalResult Bytecode::writeAttribute(Attribute attribute,
                                       DialectBytecodeWriter &writer) const {
  return writeText(attribute, writer);
}

Attribute Bytecode::readAttribute(DialectBytecodeReader &reader) const {
  StringRef text;
  return failed(reader.readString(text)) ? Attribute()
                                         : parseAttribute(text, getContext());
}

LogicalResult Bytecode::writeType(Type type,
                                  DialectBytecodeWriter &writer) const {
  return writeText(type, writer);
}

Type Bytecode::readType(DialectBytecodeReader &reader) const {
  StringRef text;
  return failed(reader.readString(text)) ? Type()
                                         : parseType(text, getContext());
}

} // namespace mlir::kvq
