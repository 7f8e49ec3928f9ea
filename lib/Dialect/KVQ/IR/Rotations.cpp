#include "Encodings/Support.h"

#include <cmath>
#include <numeric>

namespace mlir::kvq {

/// Any product of two rows may be this far from 0 or 1.
static constexpr double productTolerance = 1e-4;
/// The larger errors of one row may have this norm together. Rounding to f16
/// moves a row by up to 2^-11, and a product takes that from both its rows.
static constexpr double rowTolerance = 0x1p-9;

LogicalResult HadamardAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                   std::optional<uint64_t> seed,
                                   StringAttr signs, bool /*interleaved*/) {
  if (seed && signs)
    return emitError() << "expected either a seed or signs, but got both";
  if (signs && !signs.strref().trim("+-").empty())
    return emitError() << "expected signs of only + and -, but got " << signs;
  return success();
}

LogicalResult
HadamardAttr::verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                            int64_t headDim) const {
  if (getSigns() && std::ssize(getSigns()) != headDim)
    return emitError() << "expected a head size of " << getSigns().size()
                       << ", one channel for each sign, but got " << headDim;
  if (getInterleaved() && headDim % 8 != 0)
    return emitError() << "expected a head size that is a multiple of 8 to "
                       << "interleave, but got " << headDim;
  if (llvm::isPowerOf2_64(headDim) || headDim % 16 == 0)
    return success();
  return emitError() << "expected a head size that is a power of two or a "
                     << "multiple of 16, for Hadamard blocks, but got "
                     << headDim;
}

ChannelMap HadamardAttr::getMap(int64_t headDim) const {
  ChannelMap map = ChannelMap::hadamard(headDim, getSeed());
  for (const char sign : getSigns() ? getSigns().strref() : "")
    map.signs.push_back(sign == '-' ? -1 : 1);
  map.interleaves = getInterleaved();
  return map;
}

static LogicalResult
verifyOrthonormal(function_ref<InFlightDiagnostic()> emitError,
                  DenseElementsAttr matrix) {
  const int64_t size = matrix.getType().getDimSize(0);
  const SmallVector<double, 0> elements(matrix.getValues<float>());
  for (int64_t row = 0; row < size; ++row) {
    double squaredError = 0;
    for (int64_t other = 0; other <= row; ++other) {
      const double *first = &elements[row * size];
      const double product =
          std::inner_product(first, first + size, &elements[other * size], 0.0);
      const int expected = row == other ? 1 : 0;
      const double error = std::abs(product - expected);
      squaredError += error <= productTolerance ? 0 : error * error;
      if (!(squaredError <= rowTolerance * rowTolerance))
        return emitError() << "expected rows " << other << " and " << row
                           << " of an orthogonal matrix to have the product "
                           << expected << ", but got " << product
                           << "; it needs at least the precision of f16";
    }
  }
  return success();
}

LogicalResult
OrthogonalAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                       std::optional<uint64_t> seed, DenseElementsAttr matrix) {
  if (seed.has_value() == static_cast<bool>(matrix))
    return emitError() << "expected either a seed or a matrix, but got "
                       << (seed ? "both" : "neither");
  if (!matrix)
    return success();
  const ShapedType type = matrix.getType();
  if (type.getRank() != 2 || type.getDimSize(0) != type.getDimSize(1) ||
      !type.getElementType().isF32())
    return emitError() << "expected a square matrix of f32, but got " << type;
  return success(succeeded(verifyMatrixSize(emitError, type.getDimSize(0))) &&
                 succeeded(verifyOrthonormal(emitError, matrix)));
}

LogicalResult
OrthogonalAttr::verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                              int64_t headDim) const {
  if (getMatrix() && getMatrix().getType().getDimSize(0) != headDim)
    return emitError() << "expected the head size "
                       << getMatrix().getType().getDimSize(0)
                       << " of the orthogonal matrix, but got " << headDim;
  return verifyMatrixSize(emitError, headDim);
}

ChannelMap OrthogonalAttr::getMap(int64_t headDim) const {
  if (const std::optional<uint64_t> seed = getSeed())
    return ChannelMap::orthogonal(headDim, *seed);
  return {.headDim = headDim,
          .matrix = SmallVector<float, 0>(getMatrix().getValues<float>())};
}

} // namespace mlir::kvq
