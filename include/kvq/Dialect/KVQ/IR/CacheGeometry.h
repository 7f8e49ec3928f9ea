// The one place that computes where a cache keeps each byte.

#ifndef KVQ_DIALECT_KVQ_IR_CACHEGEOMETRY_H
#define KVQ_DIALECT_KVQ_IR_CACHEGEOMETRY_H

#include "kvq/Dialect/KVQ/IR/KVQ.h"

namespace mlir::kvq {

/// Within a dense block, the `bytes` of one token and head start at
/// offset + token * tokenStride + head * headStride.
struct Section {
  int64_t offset, tokenStride, headStride, bytes;
};

/// The sizes of one row's codes and then of each of its fields.
SmallVector<int64_t> getRowPartBytes(EncodingAttrInterface encoding,
                                     int64_t headDim);

class CacheGeometry {
public:
  explicit CacheGeometry(CacheType type);

  /// The bytes of one token and head, keys and values together.
  int64_t slotBytes() const { return slotSize; }
  int64_t blockBytes() const { return blockSize; }

  Section codes(Side side) const { return sections(side).front(); }
  Section field(Side side, unsigned index) const {
    return sections(side)[index + 1];
  }
  /// The codes and then each field.
  ArrayRef<Section> sections(Side side) const {
    return side == Side::Key ? keySections : valueSections;
  }

  /// Whether the storage's run-time strides of dimensions 1 and 2 replace every
  /// section's tokenStride and headStride. If not, a block must be dense.
  bool hasRuntimeSlotStrides() const { return layout == CacheLayout::AoS; }

private:
  CacheLayout layout;
  int64_t slotSize = 0;
  int64_t blockSize = 0;
  SmallVector<Section, 3> keySections;
  SmallVector<Section, 3> valueSections;
};

} // namespace mlir::kvq

#endif // KVQ_DIALECT_KVQ_IR_CACHEGEOMETRY_H
