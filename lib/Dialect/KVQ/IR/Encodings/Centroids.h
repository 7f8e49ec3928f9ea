// What the encodings that quantize a unit vector share.

#ifndef KVQ_LIB_DIALECT_KVQ_IR_ENCODINGS_CENTROIDS_H
#define KVQ_LIB_DIALECT_KVQ_IR_ENCODINGS_CENTROIDS_H

#include "Support.h"

namespace mlir::kvq {

/// Ascending, for a normal distribution of variance 1 / headDim.
SmallVector<float> solveCentroids(unsigned bits, int64_t headDim);

Value rowNorm(RowBuilder &rowBuilder, Value rows);

struct UnitCodes {
  /// Of each row, each row over that, and each channel's nearest centroid.
  Value norm, unit, codes;
};

UnitCodes encodeUnit(RowBuilder &rowBuilder, Value rows,
                     ArrayRef<float> centroids);

/// Saturates.
Value toNormField(ImplicitLocOpBuilder &b, Value norm);

} // namespace mlir::kvq

#endif // KVQ_LIB_DIALECT_KVQ_IR_ENCODINGS_CENTROIDS_H
