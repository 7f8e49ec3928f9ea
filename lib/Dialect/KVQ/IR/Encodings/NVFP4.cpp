#include "Minifloats.h"

#include <cmath>

namespace mlir::kvq {

static constexpr int64_t groupSize = 16;
/// Transposed, the scales form this many runs.
static constexpr int64_t scaleRuns = 4;
static constexpr int32_t nanScale = 0x7F;

LogicalResult
NVFP4Attr::verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                         int64_t headDim) const {
  if (headDim % groupSize != 0)
    return emitError() << "expected a head size that is a multiple of "
                       << groupSize << ", the channels of one NVFP4 scale, "
                       << "but got " << headDim;
  if (getTransposed() &&
      (!llvm::isPowerOf2_64(headDim) || headDim < scaleRuns * groupSize))
    return emitError() << "expected a head size that is a power of two, at "
                       << "least " << scaleRuns * groupSize
                       << ", for transposed scales, but got " << headDim;
  return success();
}

SmallVector<Field> NVFP4Attr::getFields(int64_t headDim) const {
  return {{"scales", IntegerType::get(getContext(), 8), headDim / groupSize}};
}

int64_t NVFP4Attr::getGroupSize(int64_t /*headDim*/) const { return groupSize; }

SmallVector<float> NVFP4Attr::getLevels(int64_t /*headDim*/) const {
  return listE2M1();
}

EncodedRows NVFP4Attr::encode(RowBuilder &rowBuilder, Value rows,
                              int64_t headDim) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const auto e4m3 = b.getType<Float8E4M3FNType>();
  const Value absmax = rowBuilder.reduce(Reduction::AbsMax, rows, groupSize);
  Value wanted =
      arith::MulFOp::create(b, absmax, splatF32(b, absmax, 1.0F / 6));
  wanted = arith::MaxNumFOp::create(b, wanted, splatF32(b, wanted, 0x1p-9F));
  wanted = arith::MinNumFOp::create(b, wanted, splatF32(b, wanted, 448));
  Value scales = roundToE4M3(b, wanted, e4m3);
  const Value inverse = arith::DivFOp::create(b, splatF32(b, wanted, 1),
                                              extendE4M3(b, scales, e4m3));
  const Value isNegative = arith::CmpIOp::create(
      b, arith::CmpIPredicate::slt,
      convert<arith::BitcastOp>(b, rows, b.getI32Type()), splatI32(b, rows, 0));
  const Value codes = roundToE2M1(
      rowBuilder,
      arith::MulFOp::create(b, rows, rowBuilder.broadcast(inverse, rows)),
      isNegative);

  scales = arith::SelectOp::create(b, isNaN(b, absmax),
                                   splatI32(b, scales, nanScale), scales);
  if (getTransposed())
    scales = rowBuilder.interleave(scales, headDim / groupSize / scaleRuns,
                                   scaleRuns);
  return {codes, {convert<arith::TruncIOp>(b, scales, b.getI8Type())}};
}

DecodeFactors NVFP4Attr::decodeFactors(RowBuilder &rowBuilder,
                                       ValueRange fields) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  Value codes = convert<arith::ExtUIOp>(b, fields[0], b.getI32Type());
  const Value nan = splatI32(b, codes, nanScale);
  codes = arith::AndIOp::create(b, codes, nan);
  // Unlike a NaN, an infinity survives the maximum over a row's groups.
  const Value scales = arith::SelectOp::create(
      b, arith::CmpIOp::create(b, arith::CmpIPredicate::eq, codes, nan),
      splatF32(b, codes, INFINITY),
      extendE4M3(b, codes, b.getType<Float8E4M3FNType>()));
  return {.scale = getTransposed()
                       ? rowBuilder.interleave(scales, scaleRuns,
                                               columnsOf(scales) / scaleRuns)
                       : scales};
}

} // namespace mlir::kvq
