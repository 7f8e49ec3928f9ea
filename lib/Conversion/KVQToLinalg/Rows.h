// What the ops do to one token. Its floats are [heads, D], and its quantized
// rows are i8 [heads, bytes]: packed codes, then each field.

#ifndef KVQ_LIB_CONVERSION_KVQTOLINALG_ROWS_H
#define KVQ_LIB_CONVERSION_KVQTOLINALG_ROWS_H

#include "ReferenceBuilder.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"

namespace mlir::kvq {

/// Takes any float type and gives f32. A null `rotation` only converts.
Value rotateRows(ReferenceBuilder &b, Value rows,
                 RotationAttrInterface rotation, bool inverse = false);

/// Takes any float type.
Value encodeRows(ReferenceBuilder &b, Value rows,
                 EncodingAttrInterface encoding);

/// Gives f32.
Value decodeRows(ReferenceBuilder &b, Value bytes,
                 EncodingAttrInterface encoding, int64_t headDim);

/// Where a token lives. Both are indices, and within the cache.
struct Slot {
  Value block;
  Value position;
};

/// The bytes of each part of a side, side by side.
Value readSlot(ReferenceBuilder &b, CacheType type, Value storage, Slot slot,
               Side side);

/// Gives the new storage.
Value writeSlot(ReferenceBuilder &b, CacheType type, Value storage, Slot slot,
                Side side, Value bytes);

Value sliceColumns(ReferenceBuilder &b, Value rows, int64_t first,
                   int64_t count);
Value concatenateColumns(ReferenceBuilder &b, ValueRange parts);

} // namespace mlir::kvq

#endif // KVQ_LIB_CONVERSION_KVQTOLINALG_ROWS_H
