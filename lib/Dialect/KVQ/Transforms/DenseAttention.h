// Attention over a dense cache, as torch-mlir and IREE write it. kvq links
// neither's dialect, so their ops are unregistered, and known by name.

#ifndef KVQ_LIB_DIALECT_KVQ_TRANSFORMS_DENSEATTENTION_H
#define KVQ_LIB_DIALECT_KVQ_TRANSFORMS_DENSEATTENTION_H

#include "ElementTracing.h"
#include "mlir/IR/Operation.h"
#include "llvm/Support/Error.h"

namespace mlir::kvq {

/// An argument `[batch, KV heads, positions, channels]`, which an `index_copy_`
/// of positions updates before the attention, and the function then returns.
struct DenseCache {
  BlockArgument argument;
  Operation *scatter = nullptr;
  unsigned result = 0;
  int64_t channels = 0;
  /// The new rows, in the argument's order, and the position of each.
  Value rows, positions;
};

struct DenseAttention {
  static bool isAttention(Operation *op);
  /// The error says what was expected.
  static llvm::Expected<DenseAttention> match(Operation *op);

  Operation *op = nullptr;
  Digit sequence, kvHead, member, row, position;
  DenseCache keys, values;
  /// Its elements are in the order of the digits, with the channels last.
  Value query;
  /// It holds booleans or a bias. Its tensor is null for none.
  Elements mask;
  std::optional<double> scale;
};

} // namespace mlir::kvq

#endif // KVQ_LIB_DIALECT_KVQ_TRANSFORMS_DENSEATTENTION_H
