// Follows a tensor's elements back through ops that only rearrange or repeat
// them: reshapes, transposes and broadcasts, all of static shapes.

#ifndef KVQ_LIB_DIALECT_KVQ_TRANSFORMS_ELEMENTTRACING_H
#define KVQ_LIB_DIALECT_KVQ_TRANSFORMS_ELEMENTTRACING_H

#include "mlir/IR/Value.h"

namespace mlir::kvq {

/// A variable that counts up to `extent`.
struct Digit {
  bool operator==(const Digit &) const = default;

  unsigned name;
  int64_t extent;
};
/// A number in mixed radix, with its highest digit first. None has an extent of
/// one.
using Subscript = SmallVector<Digit, 4>;

/// The elements of `tensor` that the digits select.
struct Elements {
  bool operator==(const Elements &) const = default;

  Value tensor;
  SmallVector<Subscript> subscripts;
};

/// The subscripts that count through `shape` as `digits` do. Nothing if a digit
/// would lie in two dimensions.
std::optional<SmallVector<Subscript>> spreadDigits(ArrayRef<Digit> digits,
                                                   ArrayRef<int64_t> shape);

/// The tensor that such an op makes `tensor` of, or null.
Value findRearranged(Value tensor);
/// The same elements, in the earliest tensor to which they can be followed.
Elements traceElements(Elements elements);

} // namespace mlir::kvq

#endif // KVQ_LIB_DIALECT_KVQ_TRANSFORMS_ELEMENTTRACING_H
