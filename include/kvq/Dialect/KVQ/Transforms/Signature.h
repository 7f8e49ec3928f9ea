// Which of the caller's tensors each value of a graph-level function lives in.

#ifndef KVQ_DIALECT_KVQ_TRANSFORMS_SIGNATURE_H
#define KVQ_DIALECT_KVQ_TRANSFORMS_SIGNATURE_H

#include "kvq/Bundle/Manifest.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::kvq {

/// An operand or a result, and the name that its op has for it.
struct Role {
  StringRef name;
  Value value;
};
using Roles = SmallVector<Role, 10>;

/// Those of `listInputs` and then the results. Empty for a view, and for
/// another dialect's op.
Roles listRoles(Operation *op);

struct Signature {
  /// Defined for arguments, for every view and later version of a cache
  /// argument, for returned values, and for those that were given a place.
  std::optional<unsigned> tensorOf(Value value) const {
    const auto found = indices.find(value);
    return found == indices.end() ? std::nullopt : std::optional(found->second);
  }

  /// The arguments in order, then the results that are not cache arguments,
  /// among any values that were given a place.
  /// Each alignment is the element's size; a target raises what it must.
  std::vector<::kvq::bundle::Tensor> tensors;
  DenseMap<Value, unsigned> indices;
};

enum class OtherValues : uint8_t {
  /// The target finds memory for them.
  Skip,
  /// The constants, views and results that kvq ops use get tensors too. The
  /// offset of a temporary one is left to the target.
  Place,
};

/// The first of `stem`, `stem_2`, `stem_3` and so on that is free.
std::string findFreeName(StringRef stem, function_ref<bool(StringRef)> isTaken);

/// Fails, with a diagnostic, unless `function` can be an entry that updates its
/// caches in place.
FailureOr<Signature> analyzeSignature(func::FuncOp function,
                                      OtherValues others = OtherValues::Skip);

} // namespace mlir::kvq

#endif // KVQ_DIALECT_KVQ_TRANSFORMS_SIGNATURE_H
