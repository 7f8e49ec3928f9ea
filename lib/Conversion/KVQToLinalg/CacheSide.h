// What a format and its parameters do to one token's keys, or to its values.

#ifndef KVQ_LIB_CONVERSION_KVQTOLINALG_CACHESIDE_H
#define KVQ_LIB_CONVERSION_KVQTOLINALG_CACHESIDE_H

#include "Rows.h"
#include "kvq/Dialect/KVQ/IR/Parameters.h"

namespace mlir::kvq {

/// Rows are f32 [heads, D], for the query heads or for the KV heads. Each
/// method leaves them as they are where the format has nothing to apply.
struct CacheSide {
  Value rotate(Value rows, bool inverse = false) const;
  Value multiplyByMatrix(Value rows, bool inverse = false) const;
  Value multiplyByScale(Value rows) const;
  Value divideByScale(Value rows) const;
  /// Between rotated rows and the bytes of `readSlot`.
  Value encode(Value rows) const;
  Value decode(Value bytes) const;

  /// The mean, [Hk, D], of the token at the index `position`, which is null
  /// unless that matters. It is NaN beyond the `rope_table`, and null for none.
  Value meanAt(Value position) const;

  ReferenceBuilder &b;
  CacheType type;
  Side side;
  const Parameters &parameters;
};

} // namespace mlir::kvq

#endif // KVQ_LIB_CONVERSION_KVQTOLINALG_CACHESIDE_H
