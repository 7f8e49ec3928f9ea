// What the encodings share.

#ifndef KVQ_LIB_DIALECT_KVQ_IR_ENCODINGS_SUPPORT_H
#define KVQ_LIB_DIALECT_KVQ_IR_ENCODINGS_SUPPORT_H

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Support/Limits.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

namespace mlir::kvq {

inline constexpr float largestF16 = 65504.0F;

inline ShapedType withElement(Value like, Type element) {
  return cast<ShapedType>(like.getType()).clone(element);
}

inline int64_t columnsOf(Value rows) {
  return cast<ShapedType>(rows.getType()).getShape().back();
}

inline Value splatF32(ImplicitLocOpBuilder &b, Value like, float value) {
  return arith::ConstantOp::create(
      b, DenseElementsAttr::get(withElement(like, b.getF32Type()), value));
}

inline Value splatI32(ImplicitLocOpBuilder &b, Value like, int32_t value) {
  return arith::ConstantOp::create(
      b, DenseElementsAttr::get(withElement(like, b.getI32Type()), value));
}

/// Applies a conversion op that changes only the element type.
template <typename Op>
Value convert(ImplicitLocOpBuilder &b, Value value, Type element) {
  return Op::create(b, withElement(value, element), value);
}

inline Value isNaN(ImplicitLocOpBuilder &b, Value floats) {
  return arith::CmpFOp::create(b, arith::CmpFPredicate::UNO, floats, floats);
}

inline LogicalResult verifyBits(function_ref<InFlightDiagnostic()> emitError,
                                unsigned bits) {
  if (bits >= 2 && bits <= 4)
    return success();
  return emitError() << "expected 2, 3 or 4 bits, but got " << bits;
}

inline LogicalResult
verifyMatrixSize(function_ref<InFlightDiagnostic()> emitError,
                 int64_t headDim) {
  if (headDim <= limits::denseHeadDim)
    return success();
  return emitError() << "expected a head size of at most "
                     << limits::denseHeadDim << " for a dense matrix, but got "
                     << headDim;
}

inline LogicalResult
verifyWholeGroups(function_ref<InFlightDiagnostic()> emitError, int64_t group,
                  int64_t headDim) {
  if (headDim % group == 0)
    return success();
  return emitError() << "expected a head size that is a multiple of the group, "
                     << group << ", but got " << headDim;
}

inline LogicalResult
verifyWholeBytes(function_ref<InFlightDiagnostic()> emitError, unsigned bits,
                 int64_t headDim) {
  if (headDim * bits % 8 == 0)
    return success();
  return emitError() << "expected a head size whose " << bits
                     << "-bit codes fill whole bytes, but got " << headDim;
}

} // namespace mlir::kvq

#endif // KVQ_LIB_DIALECT_KVQ_IR_ENCODINGS_SUPPORT_H
