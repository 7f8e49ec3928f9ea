// The one place that computes where a cache keeps each byte.

#ifndef KVQ_DIALECT_KVQ_IR_CACHEGEOMETRY_H
#define KVQ_DIALECT_KVQ_IR_CACHEGEOMETRY_H

#include "kvq/Dialect/KVQ/IR/KVQ.h"

namespace mlir::kvq {

/// The codes of a part, or one of its fields.
/// Within a dense block, the `bytes` of one token and head start at
/// offset + token * tokenStride + head * headStride.
struct Section {
  int64_t offset, tokenStride, headStride, bytes;
};

/// The sizes of one part's codes and then of each of its fields.
SmallVector<int64_t> getSectionBytes(EncodingAttrInterface encoding,
                                     int64_t channels);

class CacheGeometry {
public:
  explicit CacheGeometry(CacheType type);

  /// The bytes of one token and head, keys and values together.
  int64_t slotBytes() const { return slotSize; }
  int64_t blockBytes() const { return blockSize; }

  /// The codes and then each field.
  ArrayRef<Section> sections(Side side, size_t part = 0) const {
    return side == Side::Key ? parts[part] : parts.back();
  }

  /// All sections together, as they lie under aos.
  Section slot() const { return {0, heads * slotSize, slotSize, slotSize}; }

  /// Whether the storage's run-time strides of dimensions 1 and 2 replace every
  /// section's tokenStride and headStride. If not, a block must be dense.
  bool hasRuntimeSlotStrides() const { return layout == CacheLayout::AoS; }

private:
  CacheLayout layout;
  int64_t heads;
  int64_t slotSize = 0;
  int64_t blockSize = 0;
  /// The key's, and then the value's.
  SmallVector<SmallVector<Section, 3>, 2> parts;
};

} // namespace mlir::kvq

#endif // KVQ_DIALECT_KVQ_IR_CACHEGEOMETRY_H
