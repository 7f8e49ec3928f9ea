// Names dynamic extents, giving one name to those that ops require equal.

#ifndef KVQ_LIB_DIALECT_KVQ_TRANSFORMS_EXTENTNAMES_H
#define KVQ_LIB_DIALECT_KVQ_TRANSFORMS_EXTENTNAMES_H

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/EquivalenceClasses.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::kvq {

class ExtentNames {
public:
  explicit ExtentNames(func::FuncOp function) {
    function.walk([&](Operation *op) { relate(op); });
    for (auto [dimension, role] : roles)
      stems[equal.getOrInsertLeaderValue(dimension)] = role;
  }

  /// Empty unless an equal extent has been through `name`.
  std::string lookup(Value value, int64_t index) {
    return names.lookup(equal.getOrInsertLeaderValue(at(value, index)));
  }

  std::string name(Value value, int64_t index, std::string stem);

private:
  /// One dimension of a value.
  using Dimension = std::pair<void *, int64_t>;

  static Dimension at(Value value, int64_t index) {
    return {value.getAsOpaquePointer(), index};
  }
  void relate(Operation *op);
  void relateToSource(Value value);
  void relateAttention(PagedAttentionOp op);

  llvm::EquivalenceClasses<Dimension> equal;
  SmallVector<std::pair<Dimension, StringRef>> roles;
  /// The last of `roles` for each leader.
  DenseMap<Dimension, StringRef> stems;
  llvm::StringMap<int> uses;
  DenseMap<Dimension, std::string> names;
  llvm::StringSet<> taken;
};

} // namespace mlir::kvq

#endif // KVQ_LIB_DIALECT_KVQ_TRANSFORMS_EXTENTNAMES_H
