// The maps that rotations and sketches are made of. What a seed gives is part
// of the cache's format.

#include "kvq/Dialect/KVQ/IR/RowBuilder.h"

#include <cmath>
#include <map>
#include <numbers>
#include <numeric>

namespace mlir::kvq {

/// The next output of SplitMix64.
static uint64_t nextRandom(uint64_t &state) {
  uint64_t bits = state += 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

/// By Box and Muller's method.
static std::vector<double> drawNormals(int64_t count, uint64_t state) {
  auto uniform = [&] {
    return static_cast<double>(nextRandom(state) >> 11) * 0x1p-53;
  };
  std::vector<double> normals(count);
  for (double &normal : normals) {
    const double radius = std::sqrt(-2 * std::log(uniform() + 0x1p-53));
    normal = radius * std::cos(2 * std::numbers::pi * uniform());
  }
  return normals;
}

static ChannelMap fromMatrix(int64_t headDim, ArrayRef<double> matrix) {
  return {.headDim = headDim, .matrix = {matrix.begin(), matrix.end()}};
}

ChannelMap ChannelMap::hadamard(int64_t headDim, std::optional<uint64_t> seed) {
  ChannelMap map{.headDim = headDim};
  for (int64_t channel = 0; seed && channel < headDim; ++channel)
    map.signs.push_back(nextRandom(*seed) >> 63 != 0 ? -1 : 1);
  return map;
}

ChannelMap ChannelMap::gaussian(int64_t headDim, uint64_t seed) {
  return fromMatrix(headDim, drawNormals(headDim * headDim, seed));
}

/// By Gram and Schmidt's method, in cubic time.
static ChannelMap drawOrthogonal(int64_t headDim, uint64_t seed) {
  std::vector<double> matrix = drawNormals(headDim * headDim, seed);
  auto dot = [&](const double *left, const double *right) {
    return std::inner_product(left, left + headDim, right, 0.0);
  };
  for (int64_t index = 0; index < headDim; ++index) {
    double *row = &matrix[index * headDim];
    for (const double *done = matrix.data(); done != row; done += headDim) {
      const double overlap = dot(row, done);
      for (int64_t i = 0; i < headDim; ++i)
        row[i] -= overlap * done[i];
    }
    const double length = std::sqrt(dot(row, row));
    for (int64_t i = 0; i < headDim; ++i)
      row[i] /= length;
  }
  return fromMatrix(headDim, matrix);
}

ChannelMap ChannelMap::orthogonal(int64_t headDim, uint64_t seed) {
  // Each kernel of each layer asks for the same few. The bound is for a process
  // that compiles many programs.
  constexpr size_t mostKept = 8;
  thread_local std::map<std::pair<int64_t, uint64_t>, ChannelMap> kept;
  if (const auto found = kept.find({headDim, seed}); found != kept.end())
    return found->second;
  if (kept.size() == mostKept)
    kept.clear();
  return kept[{headDim, seed}] = drawOrthogonal(headDim, seed);
}

Value ChannelMap::apply(RowBuilder &rowBuilder, Value rows,
                        bool transposed) const {
  if (!matrix.empty()) {
    SmallVector<float, 0> factor = matrix;
    for (int64_t i = 0; !transposed && i < std::ssize(matrix); ++i)
      factor[i] = matrix[i % headDim * headDim + i / headDim];
    return rowBuilder.multiply(rows, factor);
  }
  if (!signs.empty() && !transposed)
    rows = rowBuilder.scaleChannels(rows, signs);
  if (interleaves && transposed)
    rows = rowBuilder.interleave(rows, /*ways=*/4, /*length=*/2);
  rows = rowBuilder.butterfly(rows, headDim & -headDim);
  if (interleaves && !transposed)
    rows = rowBuilder.interleave(rows, /*ways=*/2, /*length=*/4);
  return !signs.empty() && transposed ? rowBuilder.scaleChannels(rows, signs)
                                      : rows;
}

} // namespace mlir::kvq
