#include "Support.h"
#include "mlir/Dialect/Math/IR/Math.h"

namespace mlir::kvq {

LogicalResult UniformAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                  unsigned bits, std::optional<int64_t> group) {
  if (bits != 8 && (bits < 2 || bits > 4))
    return emitError() << "expected 2, 3, 4 or 8 bits, but got " << bits;
  if (group.value_or(1) < 1)
    return emitError() << "expected a positive group, but got "
                       << group.value_or(1);
  return success();
}

LogicalResult
UniformAttr::verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                           int64_t headDim) const {
  if (failed(verifyWholeGroups(emitError, getGroupSize(headDim), headDim)))
    return failure();
  return verifyWholeBytes(emitError, getBits(), headDim);
}

SmallVector<Field> UniformAttr::getFields(int64_t headDim) const {
  const Type f16 = Float16Type::get(getContext());
  const int64_t groups = headDim / getGroupSize(headDim);
  return {{"scale", f16, groups}, {"zero", f16, groups}};
}

SmallVector<float> UniformAttr::getLevels(int64_t /*headDim*/) const {
  SmallVector<float> levels;
  for (unsigned code = 0; code < 1U << getBits(); ++code)
    levels.push_back(static_cast<float>(code));
  return levels;
}

Value UniformAttr::decodeLevels(RowBuilder &rowBuilder, Value codes,
                                int64_t /*headDim*/) const {
  return convert<arith::SIToFPOp>(rowBuilder.builder, codes,
                                  rowBuilder.builder.getF32Type());
}

EncodedRows UniformAttr::encode(RowBuilder &rowBuilder, Value rows,
                                int64_t headDim) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const int64_t group = getGroupSize(headDim);
  // A sum of magnitudes is NaN just when one of them is.
  const Value magnitudes =
      rowBuilder.reduce(Reduction::Sum, math::AbsFOp::create(b, rows), group);
  rows = arith::MaxNumFOp::create(b, rows, splatF32(b, rows, -largestF16));
  rows = arith::MinNumFOp::create(b, rows, splatF32(b, rows, largestF16));
  const Value low = rowBuilder.reduce(Reduction::Min, rows, group);
  const Value high = rowBuilder.reduce(Reduction::Max, rows, group);

  const auto largestCode = static_cast<float>((1U << getBits()) - 1);
  Value scale = arith::SubFOp::create(b, high, low);
  scale = arith::DivFOp::create(b, scale, splatF32(b, scale, largestCode));
  scale = arith::MaxNumFOp::create(b, scale, splatF32(b, scale, 1e-8F));

  // The rows are finite now, so the quotient is within a rounding error of
  // 0 ... largestCode and the code needs no clamp.
  Value steps = rowBuilder.divide(
      arith::SubFOp::create(b, rows, rowBuilder.broadcast(low, rows)), scale);
  steps = arith::AddFOp::create(b, steps, splatF32(b, steps, 0.5F));
  scale = arith::SelectOp::create(b, isNaN(b, magnitudes), magnitudes, scale);
  return {convert<arith::FPToSIOp>(b, steps, b.getI32Type()),
          {convert<arith::TruncFOp>(b, scale, b.getF16Type()),
           convert<arith::TruncFOp>(b, low, b.getF16Type())}};
}

DecodeFactors UniformAttr::decodeFactors(RowBuilder &rowBuilder,
                                         ValueRange fields) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  return {convert<arith::ExtFOp>(b, fields[0], b.getF32Type()),
          convert<arith::ExtFOp>(b, fields[1], b.getF32Type())};
}

} // namespace mlir::kvq
