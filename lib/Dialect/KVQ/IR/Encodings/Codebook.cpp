#include "Centroids.h"

#include "kvq/Dialect/KVQ/IR/CentroidSpread.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>

namespace mlir::kvq {

LogicalResult CodebookAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                   unsigned bits, NormMode /*norm*/,
                                   DenseF32ArrayAttr centroids, bool learned) {
  if (failed(verifyBits(emitError, bits)))
    return failure();
  if (centroids && learned)
    return emitError() << "expected either centroids or learned, but got both";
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

LogicalResult checkCentroidSpread(function_ref<InFlightDiagnostic()> report,
                                  EncodingAttrInterface encoding,
                                  int64_t headDim) {
  auto codebook = dyn_cast<CodebookAttr>(encoding);
  if (!codebook || !codebook.getCentroids())
    return success();
  const ArrayRef<float> own = codebook.getCentroids();
  if (own.front() != -1 || own.back() != 1)
    return success();
  // In a very short vector, a channel does come near 1.
  const float outermost = solveCentroids(codebook.getBits(), headDim).back();
  if (outermost > 0.5F)
    return success();
  return report() << llvm::formatv(
             "expected centroids for the channels of a unit vector, which span "
             "about -{0:F3} to {0:F3} at head size {1}, but got -1 to 1, as in "
             "a table for blocks scaled by their largest element; multiply "
             "them by {0:F3}",
             outermost, headDim);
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

Value CodebookAttr::decodeLevels(RowBuilder &rowBuilder, Value codes,
                                 int64_t headDim) const {
  return getLearned() ? rowBuilder.lookupLearned(codes)
                      : rowBuilder.lookup(codes, getLevels(headDim));
}

Value RowBuilder::lookupLearned(Value indices) {
  ImplicitLocOpBuilder &b = builder;
  Value levels = splatF32(b, indices, 0);
  for (auto [code, level] : llvm::enumerate(learnedLevels)) {
    const Value isIt =
        arith::CmpIOp::create(b, arith::CmpIPredicate::eq, indices,
                              splatI32(b, indices, static_cast<int32_t>(code)));
    levels = arith::SelectOp::create(b, isIt, broadcast(level, levels), levels);
  }
  return levels;
}

/// For each element, the number of its row's midpoints that it reaches.
static Value nearestLearned(RowBuilder &rowBuilder, Value unit) {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const ArrayRef<Value> levels = rowBuilder.learnedLevels;
  Value codes = splatI32(b, unit, 0);
  for (auto [low, high] : llvm::zip(levels, levels.drop_front())) {
    const Value midpoint = arith::MulFOp::create(
        b, arith::AddFOp::create(b, low, high), splatF32(b, low, 0.5F));
    const Value reached =
        arith::CmpFOp::create(b, arith::CmpFPredicate::OGE, unit,
                              rowBuilder.broadcast(midpoint, unit));
    codes = arith::AddIOp::create(
        b, codes, convert<arith::ExtUIOp>(b, reached, b.getI32Type()));
  }
  return codes;
}

EncodedRows CodebookAttr::encode(RowBuilder &rowBuilder, Value rows,
                                 int64_t headDim) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  auto [norm, unit] = normalize(rowBuilder, rows);
  const Value codes = getLearned()
                          ? nearestLearned(rowBuilder, unit)
                          : nearest(rowBuilder, unit, getLevels(headDim));
  if (getNorm() == NormMode::Folded)
    norm = arith::DivFOp::create(
        b, norm,
        levelNorm(rowBuilder, decodeLevels(rowBuilder, codes, headDim)));
  return {codes, {toNormField(b, norm)}};
}

DecodeFactors CodebookAttr::decodeFactors(RowBuilder &rowBuilder,
                                          ValueRange fields) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  return {.scale = convert<arith::ExtFOp>(b, fields[0], b.getF32Type())};
}

} // namespace mlir::kvq
