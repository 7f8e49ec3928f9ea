// Conversions between f32 and the codes of E4M3 and E2M1, which are i32.

#ifndef KVQ_LIB_DIALECT_KVQ_IR_ENCODINGS_MINIFLOATS_H
#define KVQ_LIB_DIALECT_KVQ_IR_ENCODINGS_MINIFLOATS_H

#include "Support.h"

namespace mlir::kvq {

inline constexpr int32_t mantissaBits = 23;
/// Beside a scale this large, attention's f32 weights would lose other tokens.
inline constexpr float unstorableMagnitude = 0x1p64F;

/// `rows` lie within the type's range.
Value roundToE4M3(ImplicitLocOpBuilder &b, Value rows, FloatType type);
/// The inverse of `roundToE4M3`, but for NaN codes.
Value extendE4M3(ImplicitLocOpBuilder &b, Value codes, FloatType type);

/// The value of each code.
SmallVector<float> listE2M1();
/// Saturates. A tie goes to the even code, and the sign is that of
/// `isNegative`.
Value roundToE2M1(RowBuilder &rowBuilder, Value rows, Value isNegative);

} // namespace mlir::kvq

#endif // KVQ_LIB_DIALECT_KVQ_IR_ENCODINGS_MINIFLOATS_H
