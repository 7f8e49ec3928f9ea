#include "Centroids.h"

#include <cmath>
#include <numbers>

namespace mlir::kvq {

LogicalResult QJLAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                              unsigned bits, Projection /*projection*/,
                              uint64_t /*seed*/) {
  return verifyBits(emitError, bits);
}

LogicalResult
QJLAttr::verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                       int64_t headDim) const {
  if (failed(verifyWholeBytes(emitError, getBits(), headDim)))
    return failure();
  return getProjection() == Projection::Hadamard
             ? HadamardAttr::get(getContext()).verifyHeadDim(emitError, headDim)
             : verifyMatrixSize(emitError, headDim);
}

SmallVector<Field> QJLAttr::getFields(int64_t /*headDim*/) const {
  const Type f16 = Float16Type::get(getContext());
  return {{"norm", f16}, {"residual", f16}};
}

SmallVector<float> QJLAttr::getLevels(int64_t headDim) const {
  const SmallVector<float> centroids = solveCentroids(getBits() - 1, headDim);
  SmallVector<float> levels = centroids;
  levels.append(centroids);
  return levels;
}

/// The signs' weight makes the expected sketch of a unit vector that vector.
Sketch QJLAttr::getSketch(int64_t headDim) const {
  const auto size = static_cast<double>(headDim);
  Sketch sketch;
  double weight =
      std::exp(std::lgamma((size + 1) / 2) - std::lgamma(size / 2)) /
      (size * std::numbers::inv_sqrtpi);
  switch (getProjection()) {
  case Projection::Gaussian:
    sketch.projection = ChannelMap::gaussian(headDim, getSeed());
    weight = std::sqrt(std::numbers::pi / 2) / size;
    break;
  case Projection::Orthogonal:
    sketch.projection = ChannelMap::orthogonal(headDim, getSeed());
    break;
  case Projection::Hadamard:
    sketch.projection = ChannelMap::hadamard(headDim, getSeed());
    break;
  }
  for (const double level : {weight, -weight})
    sketch.levels.append(1U << (getBits() - 1), static_cast<float>(level));
  return sketch;
}

EncodedRows QJLAttr::encode(RowBuilder &rowBuilder, Value rows,
                            int64_t headDim) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const SmallVector<float> centroids = solveCentroids(getBits() - 1, headDim);
  const auto [norm, unit] = normalize(rowBuilder, rows);
  const Value codes = nearest(rowBuilder, unit, centroids);
  const Value residual =
      arith::SubFOp::create(b, unit, rowBuilder.lookup(codes, centroids));
  const Value projected = getSketch(headDim).projection.apply(
      rowBuilder, residual, /*transposed=*/false);
  const Value isNegative = arith::CmpFOp::create(
      b, arith::CmpFPredicate::OLT, projected, splatF32(b, projected, 0));
  const Value marked =
      arith::OrIOp::create(b, codes, splatI32(b, codes, 1 << (getBits() - 1)));
  return {
      arith::SelectOp::create(b, isNegative, marked, codes),
      {toNormField(b, norm), toNormField(b, rowNorm(rowBuilder, residual))}};
}

DecodeFactors QJLAttr::decodeFactors(RowBuilder &rowBuilder,
                                     ValueRange fields) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const Value norm = convert<arith::ExtFOp>(b, fields[0], b.getF32Type());
  const Value residual = convert<arith::ExtFOp>(b, fields[1], b.getF32Type());
  return {.scale = norm,
          .sketchScale = arith::MulFOp::create(b, norm, residual)};
}

} // namespace mlir::kvq
