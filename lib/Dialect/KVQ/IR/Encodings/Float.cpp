#include "Minifloats.h"

#include <cmath>

namespace mlir::kvq {

static Value roundTo16Bits(ImplicitLocOpBuilder &b, Value rows,
                           FloatType type) {
  const Value bits = convert<arith::BitcastOp>(
      b, convert<arith::TruncFOp>(b, rows, type), b.getI16Type());
  return convert<arith::ExtUIOp>(b, bits, b.getI32Type());
}

LogicalResult
FloatEncodingAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                          Type element, FloatAttr scale) {
  const bool isFp8 = isa<Float8E4M3FNType, Float8E4M3FNUZType>(element);
  if (!isFp8 && !isa<BFloat16Type, Float16Type>(element))
    return emitError() << "expected bf16, f16, f8E4M3FN or f8E4M3FNUZ, but got "
                       << element;
  const double factor = scale.getValueAsDouble();
  if (!scale.getType().isF32() || !(factor >= 0x1p-64 && factor <= 0x1p64))
    return emitError() << "expected an f32 scale from 2^-64 to 2^64, but got "
                       << scale;
  if (factor != 1 && !isFp8)
    return emitError() << "expected a scale only with FP8, but got one "
                       << "with " << element;
  return success();
}

LogicalResult FloatEncodingAttr::verifyHeadDim(
    function_ref<InFlightDiagnostic()> /*emitError*/,
    int64_t /*headDim*/) const {
  return success();
}

SmallVector<Field> FloatEncodingAttr::getFields(int64_t /*headDim*/) const {
  return {};
}

SmallVector<float> FloatEncodingAttr::getLevels(int64_t /*headDim*/) const {
  SmallVector<float> levels;
  if (getBits() != 8)
    return levels;
  const float scale = getScale().getValue().convertToFloat();
  for (const unsigned code : llvm::seq(256U)) {
    const APFloat number(getCodeType().getFloatSemantics(), APInt(8, code));
    levels.push_back(number.convertToFloat() * scale);
  }
  return levels;
}

Value FloatEncodingAttr::decodeLevels(RowBuilder &rowBuilder, Value codes,
                                      int64_t /*headDim*/) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  FloatType type = getCodeType();
  if (getBits() == 16) {
    const Value bits = convert<arith::TruncIOp>(b, codes, b.getI16Type());
    return convert<arith::ExtFOp>(b, convert<arith::BitcastOp>(b, bits, type),
                                  b.getF32Type());
  }
  // OCP has a NaN of each sign, and FNUZ one in place of negative zero.
  const bool isFnuz = isa<Float8E4M3FNUZType>(type);
  const Value isNaNCode = arith::CmpIOp::create(
      b, arith::CmpIPredicate::eq,
      arith::AndIOp::create(b, codes, splatI32(b, codes, isFnuz ? 0xFF : 0x7F)),
      splatI32(b, codes, isFnuz ? 0x80 : 0x7F));
  const Value levels = arith::MulFOp::create(
      b, extendE4M3(b, codes, type),
      splatF32(b, codes, getScale().getValue().convertToFloat()));
  return arith::SelectOp::create(b, isNaNCode, splatF32(b, codes, NAN), levels);
}

EncodedRows FloatEncodingAttr::encode(RowBuilder &rowBuilder, Value rows,
                                      int64_t /*headDim*/) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  FloatType type = getCodeType();
  const float largest =
      APFloat::getLargest(type.getFloatSemantics()).convertToFloat();
  rows = b.createOrFold<arith::DivFOp>(
      rows, splatF32(b, rows, getScale().getValue().convertToFloat()));
  Value clamped =
      arith::MaxNumFOp::create(b, rows, splatF32(b, rows, -largest));
  clamped = arith::MinNumFOp::create(b, clamped, splatF32(b, rows, largest));
  const Value codes = getBits() == 8 ? roundToE4M3(b, clamped, type)
                                     : roundTo16Bits(b, clamped, type);
  const auto nanCode =
      static_cast<int32_t>(APFloat::getNaN(type.getFloatSemantics())
                               .bitcastToAPInt()
                               .getZExtValue());
  return {arith::SelectOp::create(b, isNaN(b, rows), splatI32(b, rows, nanCode),
                                  codes)};
}

DecodeFactors FloatEncodingAttr::decodeFactors(RowBuilder & /*rowBuilder*/,
                                               ValueRange /*fields*/) const {
  return {};
}

} // namespace mlir::kvq
