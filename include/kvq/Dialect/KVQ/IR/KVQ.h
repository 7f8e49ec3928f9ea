// The graph level: the kvq dialect with its attributes, types and ops.

#ifndef KVQ_DIALECT_KVQ_IR_KVQ_H
#define KVQ_DIALECT_KVQ_IR_KVQ_H

#include "kvq/Dialect/KVQ/IR/RowBuilder.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace mlir::kvq {

/// Added under the root of a row's norm of levels.
inline constexpr float levelNormEpsilon = 1e-16F;

/// sqrt(sum of squares + levelNormEpsilon) for each row of f32 levels.
Value levelNorm(RowBuilder &rowBuilder, Value levels);

/// The i8 tensor that holds a cache or quantized rows; any other type itself.
Type getStorageType(Type type);

} // namespace mlir::kvq

#include "kvq/Dialect/KVQ/IR/KVQDialect.h.inc"
#include "kvq/Dialect/KVQ/IR/KVQEnums.h.inc"
#include "kvq/Dialect/KVQ/IR/KVQInterfaces.h.inc"

#include "kvq/Dialect/KVQ/IR/FormatFields.h"

#define GET_ATTRDEF_CLASSES
#include "kvq/Dialect/KVQ/IR/KVQAttrs.h.inc"

namespace mlir::kvq {

inline constexpr std::array bothSides{Side::Key, Side::Value};

/// Neighbouring channels of a key or value that are encoded together.
struct RowPart {
  int64_t firstChannel = 0, channels = 0;
  EncodingAttrInterface encoding;
  /// Null for none.
  RotationAttrInterface rotation;
};

/// The arguments of a score region, before those for its captures.
enum class ScoreArgument : uint8_t {
  Logit,
  Sequence,
  Head,
  Row,
  Position,
  Token,
  FirstCapture
};

} // namespace mlir::kvq

#define GET_TYPEDEF_CLASSES
#include "kvq/Dialect/KVQ/IR/KVQTypes.h.inc"

#define GET_OP_CLASSES
#include "kvq/Dialect/KVQ/IR/KVQOps.h.inc"

namespace mlir::kvq {

/// The f32 terms of decoded rows. `sketch` has yet to be projected back, and is
/// null for an encoding with none.
struct DecodedTerms {
  Value rows, sketch;
};
DecodedTerms decodeTerms(RowBuilder &rowBuilder, EncodingAttrInterface encoding,
                         const EncodedRows &encoded, int64_t headDim);

/// The f32 rows that `encoded` stands for: the inverse of `encoding.encode`.
Value decodeRows(RowBuilder &rowBuilder, EncodingAttrInterface encoding,
                 const EncodedRows &encoded, int64_t headDim);

/// The cache among the operands of `op`, or null. The slot mapping or the block
/// table follows it.
OpOperand *findCacheOperand(Operation *op);

/// Whether a region may hold an op of this kind, given the right types.
bool isRegionArithmetic(Operation *op);

/// Checks the score region of `op`, which takes `captures`.
LogicalResult verifyScoreRegion(Operation *op, Region &region,
                                TypeRange captures);

} // namespace mlir::kvq

#endif // KVQ_DIALECT_KVQ_IR_KVQ_H
