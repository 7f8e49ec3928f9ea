#include "Centroids.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>

namespace mlir::kvq {

/// The planes of 3-bit codes are made of words, each for this many channels.
static constexpr int64_t channelsPerWord = 32;
/// A level is a byte over this, which keeps small rows' scales normal in f16.
static constexpr float levelUnit = 64;

namespace {
/// The positive Lloyd-Max centroids of a standard normal, as bytes.
struct Table {
  SmallVector<float> bytes;
  /// What stands for one standard deviation.
  float sigma;
};
} // namespace

static Table getTable(unsigned bits) {
  return bits == 3 ? Table{{14, 45, 79, 127}, 59}
                   : Table{{6, 18, 30, 43, 58, 74, 95, 126}, 46};
}

LogicalResult OctaveAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                 unsigned bits) {
  if (bits == 3 || bits == 4)
    return success();
  return emitError() << "expected 3 or 4 bits, but got " << bits;
}

LogicalResult
OctaveAttr::verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                          int64_t headDim) const {
  if (headDim % (2 * channelsPerWord) == 0)
    return success();
  return emitError() << "expected a head size that is a multiple of "
                     << 2 * channelsPerWord << " for Octave, but got "
                     << headDim;
}

SmallVector<Field> OctaveAttr::getFields(int64_t headDim) const {
  SmallVector<Field> fields{{"scale", Float16Type::get(getContext())}};
  if (hasBitPlanes())
    fields.push_back({"high_bits", IntegerType::get(getContext(), 32),
                      headDim / channelsPerWord});
  return fields;
}

SmallVector<float> OctaveAttr::getLevels(int64_t /*headDim*/) const {
  const Table table = getTable(getBits());
  SmallVector<float> levels;
  for (const float byte : llvm::reverse(table.bytes))
    levels.push_back(-byte / levelUnit);
  for (const float byte : table.bytes)
    levels.push_back(byte / levelUnit);
  return levels;
}

EncodedRows OctaveAttr::encode(RowBuilder &rowBuilder, Value rows,
                               int64_t headDim) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const SmallVector<float> levels = getLevels(headDim);
  auto dot = [&](Value other) {
    return rowBuilder.reduce(Reduction::Sum,
                             arith::MulFOp::create(b, rows, other), headDim);
  };
  const Value squares = dot(rows);
  Value spread = math::SqrtOp::create(
      b, arith::DivFOp::create(
             b, squares, splatF32(b, squares, static_cast<float>(headDim))));
  spread = arith::MaxNumFOp::create(b, spread, splatF32(b, spread, 1e-12F));
  const Value standard = arith::MulFOp::create(
      b, rowBuilder.divide(rows, spread),
      splatF32(b, rows, getTable(getBits()).sigma / levelUnit));

  // Each threshold lies just above its midpoint, so that ties go down.
  SmallVector<float> thresholds;
  for (auto [low, high] : llvm::zip(levels, llvm::drop_begin(levels)))
    thresholds.push_back(std::nextafter((low + high) / 2, INFINITY));
  const Value codes = rowBuilder.bucketize(standard, thresholds);
  const Value overlap = dot(rowBuilder.lookup(codes, levels));
  const Value scale = arith::DivFOp::create(
      b, squares,
      arith::MaxNumFOp::create(b, overlap, splatF32(b, overlap, 1e-30F)));
  return {codes, {toNormField(b, scale)}};
}

DecodeFactors OctaveAttr::decodeFactors(RowBuilder &rowBuilder,
                                        ValueRange fields) const {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  return {.scale = convert<arith::ExtFOp>(b, fields[0], b.getF32Type())};
}

} // namespace mlir::kvq
