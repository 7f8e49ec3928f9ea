#include "Minifloats.h"

#include <cmath>

namespace mlir::kvq {

static constexpr int64_t groupSize = 32;
static constexpr int32_t exponentBias = 127;
static constexpr int32_t largestExponent = 254;
static constexpr int32_t nanExponent = 255;

/// The biased exponent of `x`, or the next one from `firstMantissaUp` on.
static Value roundExponent(ImplicitLocOpBuilder &b, Value x,
                           int32_t firstMantissaUp) {
  // The sum then carries into the exponent.
  const Value bits = convert<arith::BitcastOp>(b, x, b.getI32Type());
  const Value rounded = arith::AddIOp::create(
      b, bits, splatI32(b, x, (1 << mantissaBits) - firstMantissaUp));
  Value exponent =
      arith::ShRUIOp::create(b, rounded, splatI32(b, x, mantissaBits));
  exponent = arith::MaxUIOp::create(b, exponent, splatI32(b, x, 1));
  return arith::MinUIOp::create(b, exponent, splatI32(b, x, largestExponent));
}

static Value chooseExponent(ImplicitLocOpBuilder &b, MXFP4Attr encoding,
                            Value absmax) {
  constexpr int32_t firstAboveSqrt2 = 0x3504F4;
  // E2M1's largest value is 4 * 1.5.
  constexpr int32_t firstAboveOneAndAHalf = 0x400001;
  const bool roundsUp = encoding.getRoundUp();
  const float factor =
      roundsUp ? 0.25F : encoding.getScaleFactor().getValue().convertToFloat();
  return roundExponent(
      b, arith::MulFOp::create(b, absmax, splatF32(b, absmax, factor)),
      roundsUp ? firstAboveOneAndAHalf : firstAboveSqrt2);
}

/// 2^(127 - exponent), exactly.
static Value inversePowerOfTwo(ImplicitLocOpBuilder &b, Value exponent) {
  Value bits = arith::SubIOp::create(b, splatI32(b, exponent, largestExponent),
                                     exponent);
  bits = arith::ShLIOp::create(b, bits, splatI32(b, bits, mantissaBits));
  // 2^-127 is subnormal.
  bits = arith::MaxUIOp::create(b, bits,
                                splatI32(b, bits, 1 << (mantissaBits - 1)));
  return convert<arith::BitcastOp>(b, bits, b.getF32Type());
}

static Value nearestCode(RowBuilder &rowBuilder, Value rows) {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  // Each threshold lies just above its midpoint, so that ties go down.
  SmallVector<float> thresholds;
  const SmallVector<float> levels = listE2M1();
  for (size_t i = 1; i < levels.size() / 2; ++i) {
    const float midpoint = (levels[i - 1] + levels[i]) / 2;
    thresholds.push_back(std::nextafter(midpoint, INFINITY));
    thresholds.push_back(std::nextafter(-midpoint, INFINITY));
  }
  llvm::sort(thresholds);

  // Ranks 0 ... 6 are codes 15 ... 9, and ranks 7 ... 14 are codes 0 ... 7.
  const Value rank = rowBuilder.bucketize(rows, thresholds);
  const Value zeroRank = splatI32(b, rank, 7);
  const Value isNegative =
      arith::CmpIOp::create(b, arith::CmpIPredicate::ult, rank, zeroRank);
  const Value negative = arith::SubIOp::create(b, splatI32(b, rank, 15), rank);
  const Value positive = arith::SubIOp::create(b, rank, zeroRank);
  return arith::SelectOp::create(b, isNegative, negative, positive);
}

LogicalResult MXFP4Attr::verify(function_ref<InFlightDiagnostic()> emitError,
                                FloatAttr scaleFactor, bool roundUp) {
  if (roundUp && scaleFactor != get(scaleFactor.getContext()).getScaleFactor())
    return emitError() << "expected either a scale_factor or round_up, but got "
                          "both";
  if (scaleFactor.getType().isF32() && scaleFactor.getValue().isNormal() &&
      !scaleFactor.getValue().isNegative())
    return success();
  return emitError() << "expected a positive, finite f32 scale_factor, but got "
                     << scaleFactor;
}

LogicalResult
MXFP4Attr::verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                         int64_t headDim) const {
  if (headDim % groupSize == 0)
    return success();
  return emitError() << "expected a head size that is a multiple of "
                     << groupSize << ", the channels of one MXFP4 scale, "
                     << "but got " << headDim;
}

SmallVector<Field> MXFP4Attr::getFields(int64_t headDim) const {
  return {{"scales", IntegerType::get(getContext(), 8), headDim / groupSize}};
}

int64_t MXFP4Attr::getGroupSize(int64_t /*headDim*/) const { return groupSize; }

SmallVector<float> MXFP4Attr::getLevels(int64_t /*headDim*/) const {
  return listE2M1();
}

EncodedRows MXFP4Attr::encode(RowBuilder &rowBuilder, Value rows,
                              int64_t /*headDim*/) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const Value absmax = rowBuilder.reduce(Reduction::AbsMax, rows, groupSize);
  const Value exponent = chooseExponent(b, *this, absmax);
  const Value scaled = arith::MulFOp::create(
      b, rows, rowBuilder.broadcast(inversePowerOfTwo(b, exponent), rows));

  const Value isZero = arith::CmpFOp::create(b, arith::CmpFPredicate::OEQ,
                                             absmax, splatF32(b, absmax, 0));
  const Value isUnstorable =
      arith::CmpFOp::create(b, arith::CmpFPredicate::UGE, absmax,
                            splatF32(b, absmax, unstorableMagnitude));
  Value stored = arith::SelectOp::create(
      b, isZero, splatI32(b, exponent, getRoundUp() ? exponentBias : 0),
      exponent);
  stored = arith::SelectOp::create(b, isUnstorable,
                                   splatI32(b, stored, nanExponent), stored);
  const Value codes =
      getRoundUp()
          ? roundToE2M1(rowBuilder, scaled,
                        arith::CmpFOp::create(b, arith::CmpFPredicate::OLT,
                                              scaled, splatF32(b, scaled, 0)))
          : nearestCode(rowBuilder, scaled);
  return {codes, {convert<arith::TruncIOp>(b, stored, b.getI8Type())}};
}

DecodeFactors MXFP4Attr::decodeFactors(RowBuilder &rowBuilder,
                                       ValueRange fields) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  Value bits = convert<arith::ExtUIOp>(b, fields[0], b.getI32Type());
  bits = arith::ShLIOp::create(b, bits, splatI32(b, bits, mantissaBits));
  return {.scale = convert<arith::BitcastOp>(b, bits, b.getF32Type())};
}

} // namespace mlir::kvq
