// The dialect's version in bytecode. docs/compatibility.md has the promise.

#ifndef KVQ_LIB_DIALECT_KVQ_IR_BYTECODE_H
#define KVQ_LIB_DIALECT_KVQ_IR_BYTECODE_H

#include "mlir/Bytecode/BytecodeImplementation.h"

namespace mlir::kvq {

/// Attributes and types are stored as their text, which names each parameter
/// and so outlives new ones. MLIR's own fallback stores text too, but parses it
/// before it reads the version, and would report newer syntax as a mistake.
struct Bytecode : BytecodeDialectInterface {
  explicit Bytecode(Dialect *dialect) : BytecodeDialectInterface(dialect) {}

  void writeVersion(DialectBytecodeWriter &writer) const override;
  std::unique_ptr<DialectVersion>
  readVersion(DialectBytecodeReader &reader) const override;
  LogicalResult
  upgradeFromVersion(Operation *top,
                     const DialectVersion &version) const override;

  LogicalResult writeAttribute(Attribute attribute,
                               DialectBytecodeWriter &writer) const override;
  Attribute readAttribute(DialectBytecodeReader &reader) const override;
  LogicalResult writeType(Type type,
                          DialectBytecodeWriter &writer) const override;
  Type readType(DialectBytecodeReader &reader) const override;
};

} // namespace mlir::kvq

#endif // KVQ_LIB_DIALECT_KVQ_IR_BYTECODE_H
