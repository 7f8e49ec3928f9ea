#include "Centroids.h"

#include <cmath>

namespace mlir::kvq {

LogicalResult CodebookAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                   unsigned bits, NormMode /*norm*/,
                                   DenseF32ArrayAttr centroids) {
  if (failed(verifyBits(emitError, bits)))
    return failure();
  if (!centroids)
    return success();
  const ArrayRef<float> own = centroids;
  if (own.size() != 1U << bits)
    return emitError() << "expected " << (1U << bits) << " centroids for "
                       << bits << " bits, but got " << own.size();
  for (auto [index, centroid] : llvm::enumerate(own)) {
    if (!(std::abs(centroid) <= 1))
      return emitError() << "expected centroids from -1 to 1, as they stand "
                         << "for a unit vector's channels, but got "
                         << centroid;
    if (index > 0 && centroid <= own[index - 1])
      return emitError() << "expected ascending centroids, but got " << centroid
                         << " after " << own[index - 1];
  }
  return success();
}

LogicalResult
CodebookAttr::verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                            int64_t headDim) const {
  return verifyWholeBytes(emitError, getBits(), headDim);
}

SmallVector<Field> CodebookAttr::getFields(int64_t /*headDim*/) const {
  return {{"norm", Float16Type::get(getContext())}};
}

SmallVector<float> CodebookAttr::getLevels(int64_t headDim) const {
  return getCentroids() ? SmallVector<float>(getCentroids().asArrayRef())
                        : solveCentroids(getBits(), headDim);
}

EncodedRows CodebookAttr::encode(RowBuilder &rowBuilder, Value rows,
                                 int64_t headDim) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const SmallVector<float> levels = getLevels(headDim);
  auto [norm, unit, codes] = encodeUnit(rowBuilder, rows, levels);
  if (getNorm() == NormMode::Folded)
    norm = arith::DivFOp::create(
        b, norm, levelNorm(rowBuilder, rowBuilder.lookup(codes, levels)));
  return {codes, {toNormField(b, norm)}};
}

DecodeFactors CodebookAttr::decodeFactors(RowBuilder &rowBuilder,
                                          ValueRange fields) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  return {.scale = convert<arith::ExtFOp>(b, fields[0], b.getF32Type())};
}

} // namespace mlir::kvq
