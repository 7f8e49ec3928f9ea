#include "Support.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>

namespace mlir::kvq {

/// The mean of a centred normal over [low, high], by the trapezoid rule.
static double cellMean(double low, double high, double sigma) {
  constexpr int trapezoids = 200;
  double moment = 0;
  double mass = 0;
  for (int i = 0; i <= trapezoids; ++i) {
    const double x = low + ((high - low) * i / trapezoids);
    const double weight = i == 0 || i == trapezoids ? 0.5 : 1.0;
    const double density = weight * std::exp(-x * x / (2 * sigma * sigma));
    moment += x * density;
    mass += density;
  }
  return moment / mass;
}

/// The positive half of the Lloyd-Max centroids. The iteration stops before it
/// converges, so every constant here is part of the format.
static SmallVector<double> solvePositiveCentroids(unsigned count,
                                                  double sigma) {
  SmallVector<double> centroids;
  for (unsigned i = 0; i < count; ++i)
    centroids.push_back(3.5 * sigma * (i + 0.5) / count);
  for (int round = 0; round < 200; ++round) {
    SmallVector<double> next;
    double largestMove = 0;
    double low = 0;
    for (unsigned i = 0; i < count; ++i) {
      const double high =
          i + 1 < count ? (centroids[i] + centroids[i + 1]) / 2 : 10.5 * sigma;
      next.push_back(cellMean(low, high, sigma));
      largestMove = std::max(largestMove, std::abs(next[i] - centroids[i]));
      low = high;
    }
    if (largestMove < 1e-10)
      break;
    centroids = next;
  }
  return centroids;
}

static Value sumOfSquares(RowBuilder &rowBuilder, Value rows) {
  return rowBuilder.reduce(
      Reduction::Sum, arith::MulFOp::create(rowBuilder.builder, rows, rows),
      columnsOf(rows));
}

Value levelNorm(RowBuilder &rowBuilder, Value levels) {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const Value sum = sumOfSquares(rowBuilder, levels);
  return math::SqrtOp::create(
      b, arith::AddFOp::create(b, sum, splatF32(b, sum, levelNormEpsilon)));
}

LogicalResult CodebookAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                   unsigned bits, NormMode /*norm*/) {
  return verifyBits(emitError, bits);
}

LogicalResult
CodebookAttr::verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                            int64_t headDim) const {
  return verifyWholeBytes(emitError, getBits(), headDim);
}

SmallVector<Field> CodebookAttr::getFields(int64_t /*headDim*/) const {
  return {{"norm", Float16Type::get(getContext())}};
}

int64_t CodebookAttr::getGroupSize(int64_t headDim) const { return headDim; }

SmallVector<float> CodebookAttr::getLevels(int64_t headDim) const {
  const SmallVector<double> positive = solvePositiveCentroids(
      1U << (getBits() - 1), std::sqrt(1.0 / static_cast<double>(headDim)));
  SmallVector<float> levels;
  for (const double centroid : llvm::reverse(positive))
    levels.push_back(static_cast<float>(-centroid));
  for (const double centroid : positive)
    levels.push_back(static_cast<float>(centroid));
  return levels;
}

bool CodebookAttr::normalizesLevels() const {
  return getNorm() == NormMode::Corrected;
}

EncodedRows CodebookAttr::encode(RowBuilder &rowBuilder, Value rows) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const SmallVector<float> levels = getLevels(columnsOf(rows));
  SmallVector<float> midpoints;
  for (size_t i = 1; i < levels.size(); ++i)
    midpoints.push_back((levels[i - 1] + levels[i]) / 2);

  Value norm = math::SqrtOp::create(b, sumOfSquares(rowBuilder, rows));
  const Value unit = rowBuilder.divide(
      rows, arith::AddFOp::create(b, norm, splatF32(b, norm, 1e-8F)));
  const Value codes = rowBuilder.bucketize(unit, midpoints);
  if (getNorm() == NormMode::Folded)
    norm = arith::DivFOp::create(
        b, norm, levelNorm(rowBuilder, rowBuilder.lookup(codes, levels)));
  norm = arith::MinNumFOp::create(b, norm, splatF32(b, norm, largestF16));
  return {codes, {convert<arith::TruncFOp>(b, norm, b.getF16Type())}};
}

DecodeFactors CodebookAttr::decodeFactors(RowBuilder &rowBuilder,
                                          ValueRange fields) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  return {convert<arith::ExtFOp>(b, fields[0], b.getF32Type()), nullptr};
}

} // namespace mlir::kvq
