// Gives each set of equal ops one function, which works on buffers. A program
// of many layers is then a few such functions, and a list of calls.

#ifndef KVQ_LIB_TARGET_CPU_OPFUNCTIONS_H
#define KVQ_LIB_TARGET_CPU_OPFUNCTIONS_H

#include "kvq/Dialect/KVQ/Transforms/Signature.h"
#include "mlir/IR/BuiltinOps.h"

namespace mlir::kvq {

class OpFunctions {
public:
  /// Builds the caller's buffer for a tensor of the signature, of this type.
  using ReadBuffer = function_ref<Value(unsigned tensor, Type)>;

  explicit OpFunctions(ModuleOp module);

  /// Replaces the ops of `entry` by calls, and moves `b`. Gives the tensors
  /// whose buffers the calls have written.
  DenseSet<unsigned> replaceOps(func::FuncOp entry, const Signature &signature,
                                ImplicitLocOpBuilder &b, ReadBuffer readBuffer);

private:
  func::FuncOp getFunction(Operation *op);

  SymbolTable symbols;
  /// An op that is alone in its entry, equals no other and has no kernels has
  /// no index.
  DenseMap<Operation *, size_t> indices;
  /// Each is null until it is first called.
  SmallVector<func::FuncOp> functions;
};

/// The value of `type` that `buffer` holds.
Value readValue(ImplicitLocOpBuilder &b, Value buffer, Type type,
                bool writable);
void writeValue(ImplicitLocOpBuilder &b, Value value, Value buffer);

} // namespace mlir::kvq

#endif // KVQ_LIB_TARGET_CPU_OPFUNCTIONS_H
