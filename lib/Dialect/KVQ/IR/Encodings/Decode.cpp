// Puts together what an encoding's interface says about decoding.

#include "Support.h"

namespace mlir::kvq {

DecodedTerms decodeTerms(RowBuilder &rowBuilder, EncodingAttrInterface encoding,
                         const EncodedRows &encoded, int64_t headDim) {
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const Value levels =
      encoding.decodeLevels(rowBuilder, encoded.codes, headDim);
  auto [scale, offset, sketchScale] =
      encoding.decodeFactors(rowBuilder, encoded.fields);
  // An infinite scale, which is how MXFP4's NaN byte decodes, counts as NaN.
  if (scale)
    scale = arith::AddFOp::create(
        b, scale, arith::MulFOp::create(b, scale, splatF32(b, scale, 0)));
  if (encoding.normalizesLevels())
    scale = arith::DivFOp::create(b, scale, levelNorm(rowBuilder, levels));
  auto scaled = [&](Value rows, Value by) -> Value {
    return by ? arith::MulFOp::create(b, rows, rowBuilder.broadcast(by, rows))
              : rows;
  };
  Value rows = scaled(levels, scale);
  if (offset)
    rows = arith::AddFOp::create(b, rows, rowBuilder.broadcast(offset, rows));
  if (!encoding.hasSketch())
    return {rows};
  const Sketch sketch = encoding.getSketch(headDim);
  return {rows,
          scaled(rowBuilder.lookup(encoded.codes, sketch.levels), sketchScale)};
}

Value decodeRows(RowBuilder &rowBuilder, EncodingAttrInterface encoding,
                 const EncodedRows &encoded, int64_t headDim) {
  const auto [rows, sketch] =
      decodeTerms(rowBuilder, encoding, encoded, headDim);
  if (!sketch)
    return rows;
  return arith::AddFOp::create(
      rowBuilder.builder, rows,
      encoding.getSketch(headDim).projection.apply(rowBuilder, sketch,
                                                   /*transposed=*/true));
}

} // namespace mlir::kvq
