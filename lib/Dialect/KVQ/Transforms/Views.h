// Tensors that are parts of others, and extents that are those of others.

#ifndef KVQ_LIB_DIALECT_KVQ_TRANSFORMS_VIEWS_H
#define KVQ_LIB_DIALECT_KVQ_TRANSFORMS_VIEWS_H

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/Interfaces/ViewLikeInterface.h"

namespace mlir::kvq {

/// The fields are those of `bundle::View`.
struct View {
  /// All of `tensor`.
  static View of(Value tensor);
  /// The part of `tensor`, which is this view, that `op` extracts or inserts.
  /// Nothing unless that has constant offsets, and takes dynamic extents whole.
  std::optional<View> slice(Value tensor, OffsetSizeAndStrideOpInterface op,
                            const llvm::SmallBitVector &dropped) const;

  bool operator==(const View &) const = default;

  Value base;
  std::vector<int64_t> offsets, dimensions, steps;
};

/// Follows slices and reshapes as far back as a view can describe them.
View traceView(Value tensor);

/// The `kvq.view` of an argument that is `view`, whose base is an argument too.
DictionaryAttr writeView(const View &view);
/// Nothing if `argument` has no `kvq.view` that fits it and an earlier one.
std::optional<View> readView(BlockArgument argument);

/// For each dimension of `to`, that of `from`, if their shapes differ only in
/// extents of 1 and have at most one dynamic one. An extent of 1 gets -1.
std::optional<SmallVector<int64_t>> matchDimensions(Type from, Type to);

/// The earliest tensor and dimension that a dynamic extent is copied from. If
/// it is computed, this is the index value and -1.
std::pair<Value, int64_t> findExtentSource(Value tensor, int64_t dimension);
/// Whether `size` is that dynamic extent.
bool isExtentOf(Value size, Value tensor, int64_t dimension);

} // namespace mlir::kvq

#endif // KVQ_LIB_DIALECT_KVQ_TRANSFORMS_VIEWS_H
