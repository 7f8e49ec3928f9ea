// What the encodings that quantize a unit vector share.

#ifndef KVQ_LIB_DIALECT_KVQ_IR_ENCODINGS_CENTROIDS_H
#define KVQ_LIB_DIALECT_KVQ_IR_ENCODINGS_CENTROIDS_H

#include "Support.h"

namespace mlir::kvq {

/// Ascending, for a normal distribution of variance 1 / headDim.
SmallVector<float> solveCentroids(unsigned bits, int64_t headDim);

Value rowNorm(RowBuilder &rowBuilder, Value rows);

/// Each row's norm, and the row over that.
struct Direction {
  Value norm, unit;
};
Direction normalize(RowBuilder &rowBuilder, Value rows);

/// The index of each element's nearest centroid.
Value nearest(RowBuilder &rowBuilder, Value rows, ArrayRef<float> centroids);

/// Saturates.
Value toNormField(ImplicitLocOpBuilder &b, Value norm);

} // namespace mlir::kvq

#endif // KVQ_LIB_DIALECT_KVQ_IR_ENCODINGS_CENTROIDS_H
