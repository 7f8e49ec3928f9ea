#include "Support.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <bit>
#include <cmath>

namespace mlir::kvq {

/// In integers, as not every target converts to the OCP type.
static Value roundToE4M3(ImplicitLocOpBuilder &b, Value rows) {
  constexpr int32_t droppedBits = 20;
  constexpr int32_t biasDifference = (127 - 7) << 23;
  constexpr float smallestNormal = 0x1p-6F;
  // Its last place is that of the subnormals, so adding it rounds them.
  constexpr float subnormalAnchor = 0x1p14F;
  auto bitsOf = [&](Value floats) {
    return convert<arith::BitcastOp>(b, floats, b.getI32Type());
  };
  auto field = [&](Value bits, int32_t shift, int32_t mask) -> Value {
    bits = arith::ShRUIOp::create(b, bits, splatI32(b, rows, shift));
    return arith::AndIOp::create(b, bits, splatI32(b, rows, mask));
  };
  auto plus = [&](Value bits, int32_t constant) -> Value {
    return arith::AddIOp::create(b, bits, splatI32(b, rows, constant));
  };

  const Value magnitude = math::AbsFOp::create(b, rows);
  const Value bits = bitsOf(magnitude);
  Value normal = arith::AddIOp::create(b, bits, field(bits, droppedBits, 1));
  normal = field(plus(normal, (1 << (droppedBits - 1)) - 1 - biasDifference),
                 droppedBits, 0x7F);
  const Value subnormal =
      plus(bitsOf(arith::AddFOp::create(b, magnitude,
                                        splatF32(b, rows, subnormalAnchor))),
           -std::bit_cast<int32_t>(subnormalAnchor));
  const Value isSubnormal =
      arith::CmpFOp::create(b, arith::CmpFPredicate::OLT, magnitude,
                            splatF32(b, rows, smallestNormal));
  const Value code = arith::SelectOp::create(b, isSubnormal, subnormal, normal);
  return arith::OrIOp::create(b, code, field(bitsOf(rows), 24, 0x80));
}

LogicalResult
FloatEncodingAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                          Type element, FloatAttr scale) {
  if (!isa<BFloat16Type, Float16Type, Float8E4M3FNType>(element))
    return emitError() << "expected bf16, f16 or f8E4M3FN, but got " << element;
  const double factor = scale.getValueAsDouble();
  if (!scale.getType().isF32() || !(factor >= 0x1p-64 && factor <= 0x1p64))
    return emitError() << "expected an f32 scale from 2^-64 to 2^64, but got "
                       << scale;
  if (factor != 1 && !isa<Float8E4M3FNType>(element))
    return emitError() << "expected a scale only with f8E4M3FN, but got one "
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
  for (const float sign : {1.0F, -1.0F})
    for (int code = 0; code < 128; ++code) {
      const int exponent = code >> 3;
      const auto mantissa =
          static_cast<float>(code % 8 + (exponent > 0 ? 8 : 0));
      levels.push_back(sign * std::ldexp(mantissa, std::max(exponent, 1) - 10) *
                       scale);
    }
  return levels;
}

EncodedRows FloatEncodingAttr::encode(RowBuilder &rowBuilder, Value rows,
                                      int64_t /*headDim*/) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  FloatType type = getCodeType();
  const float largest =
      APFloat::getLargest(type.getFloatSemantics()).convertToFloat();
  rows = b.createOrFold<arith::DivFOp>(
      rows, splatF32(b, rows, getScale().getValue().convertToFloat()));
  rows = arith::MaxNumFOp::create(b, rows, splatF32(b, rows, -largest));
  rows = arith::MinNumFOp::create(b, rows, splatF32(b, rows, largest));
  if (getBits() == 8)
    return {roundToE4M3(b, rows)};
  const Value bits = convert<arith::BitcastOp>(
      b, convert<arith::TruncFOp>(b, rows, type), b.getI16Type());
  return {convert<arith::ExtUIOp>(b, bits, b.getI32Type())};
}

DecodeFactors FloatEncodingAttr::decodeFactors(RowBuilder & /*rowBuilder*/,
                                               ValueRange /*fields*/) const {
  return {};
}

} // namespace mlir::kvq
