// The arguments that a function gains when its caches change their format.

#ifndef KVQ_LIB_DIALECT_KVQ_TRANSFORMS_ADDEDARGUMENTS_H
#define KVQ_LIB_DIALECT_KVQ_TRANSFORMS_ADDEDARGUMENTS_H

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::kvq {

class AddedArguments {
public:
  explicit AddedArguments(func::FuncOp function) : function(function) {}

  /// A name that is taken gets a number.
  BlockArgument add(StringRef name, Type type);
  /// Integers with a row for each of `indices`, of `columns` unless that is
  /// zero. Layers that share their indices share these too.
  Value forEachOf(Value indices, StringRef name, unsigned bits,
                  int64_t columns = 0);
  /// Returns the latest value of a cache that `add` made, under its name.
  void addResult(BlockArgument cache, Value latest);

private:
  func::FuncOp function;
  DenseMap<std::tuple<Value, StringRef, Type>, Value> shared;
};

} // namespace mlir::kvq

#endif // KVQ_LIB_DIALECT_KVQ_TRANSFORMS_ADDEDARGUMENTS_H
