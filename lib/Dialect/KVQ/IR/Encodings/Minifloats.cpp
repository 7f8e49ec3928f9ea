#include "Minifloats.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <bit>
#include <cmath>

namespace mlir::kvq {

/// The bits of an f32's mantissa that E4M3 lacks.
static constexpr int32_t droppedBits = 20;

/// In integers, as not every target converts to both types.
Value roundToE4M3(ImplicitLocOpBuilder &b, Value rows, FloatType type) {
  const int32_t minExponent =
      APFloat::semanticsMinExponent(type.getFloatSemantics());
  const int32_t biasDifference = (126 + minExponent) << 23;
  const float smallestNormal = std::ldexp(1.0F, minExponent);
  // Its last place is that of the subnormals, so adding it rounds them.
  const float subnormalAnchor = std::ldexp(smallestNormal, droppedBits);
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
  const Value withSign =
      arith::OrIOp::create(b, code, field(bitsOf(rows), 24, 0x80));
  if (!isa<Float8E4M3FNUZType>(type))
    return withSign;
  // FNUZ has no negative zero: that byte is its NaN.
  const Value isZero = arith::CmpIOp::create(b, arith::CmpIPredicate::eq, code,
                                             splatI32(b, rows, 0));
  return arith::SelectOp::create(b, isZero, code, withSign);
}

Value extendE4M3(ImplicitLocOpBuilder &b, Value codes, FloatType type) {
  const int32_t minExponent =
      APFloat::semanticsMinExponent(type.getFloatSemantics());
  auto field = [&](int32_t mask, int32_t shift) -> Value {
    const Value bits =
        arith::AndIOp::create(b, codes, splatI32(b, codes, mask));
    return arith::ShLIOp::create(b, bits, splatI32(b, codes, shift));
  };
  const Value normal = convert<arith::BitcastOp>(
      b,
      arith::AddIOp::create(b, field(0x7F, droppedBits),
                            splatI32(b, codes, (126 + minExponent) << 23)),
      b.getF32Type());
  // Read as a normal number, a subnormal is halved and gains a leading one.
  const Value smallestNormal =
      splatF32(b, codes, std::ldexp(1.0F, minExponent));
  const Value subnormal = arith::SubFOp::create(
      b, arith::AddFOp::create(b, normal, normal), smallestNormal);
  const Value magnitude = convert<arith::BitcastOp>(
      b, arith::MinNumFOp::create(b, normal, subnormal), b.getI32Type());
  return convert<arith::BitcastOp>(
      b, arith::OrIOp::create(b, magnitude, field(0x80, 24)), b.getF32Type());
}

SmallVector<float> listE2M1() {
  return {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
}

Value roundToE2M1(RowBuilder &rowBuilder, Value rows, Value isNegative) {
  constexpr int32_t signBit = 8;
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const SmallVector<float> levels = listE2M1();
  SmallVector<float> thresholds;
  for (const int32_t code : llvm::seq(1, signBit)) {
    const float midpoint = (levels[code - 1] + levels[code]) / 2;
    thresholds.push_back(code % 2 == 0 ? midpoint
                                       : std::nextafter(midpoint, INFINITY));
  }
  const Value code =
      rowBuilder.bucketize(math::AbsFOp::create(b, rows), thresholds);
  return arith::SelectOp::create(
      b, isNegative, arith::OrIOp::create(b, code, splatI32(b, code, signBit)),
      code);
}

} // namespace mlir::kvq
