#include "Centroids.h"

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

Value rowNorm(RowBuilder &rowBuilder, Value rows) {
  return math::SqrtOp::create(rowBuilder.builder,
                              sumOfSquares(rowBuilder, rows));
}

SmallVector<float> solveCentroids(unsigned bits, int64_t headDim) {
  const SmallVector<double> positive = solvePositiveCentroids(
      1U << (bits - 1), std::sqrt(1.0 / static_cast<double>(headDim)));
  SmallVector<float> centroids;
  for (const double centroid : llvm::reverse(positive))
    centroids.push_back(static_cast<float>(-centroid));
  for (const double centroid : positive)
    centroids.push_back(static_cast<float>(centroid));
  return centroids;
}

Direction normalize(RowBuilder &rowBuilder, Value rows) {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const Value norm = rowNorm(rowBuilder, rows);
  return {norm,
          rowBuilder.divide(
              rows, arith::AddFOp::create(b, norm, splatF32(b, norm, 1e-8F)))};
}

Value nearest(RowBuilder &rowBuilder, Value rows, ArrayRef<float> centroids) {
  SmallVector<float> midpoints;
  for (size_t i = 1; i < centroids.size(); ++i)
    midpoints.push_back((centroids[i - 1] + centroids[i]) / 2);
  return rowBuilder.bucketize(rows, midpoints);
}

Value toNormField(ImplicitLocOpBuilder &b, Value norm) {
  const Value saturated =
      arith::MinNumFOp::create(b, norm, splatF32(b, norm, largestF16));
  // Zero times the norm is NaN if that is NaN or infinite. Such a row has lost
  // its direction, so saturating it would store a plausible but wrong one.
  const Value marker = arith::MulFOp::create(b, norm, splatF32(b, norm, 0));
  return convert<arith::TruncFOp>(
      b, arith::AddFOp::create(b, saturated, marker), b.getF16Type());
}

} // namespace mlir::kvq
