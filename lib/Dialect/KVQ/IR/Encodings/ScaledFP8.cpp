#include "Minifloats.h"

#include <cmath>

namespace mlir::kvq {

LogicalResult
ScaledFP8Attr::verify(function_ref<InFlightDiagnostic()> emitError,
                      int64_t group) {
  if (group >= 1)
    return success();
  return emitError() << "expected a positive group, but got " << group;
}

LogicalResult
ScaledFP8Attr::verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                             int64_t headDim) const {
  return verifyWholeGroups(emitError, getGroup(), headDim);
}

FloatType ScaledFP8Attr::getCodeType() const {
  return Float8E4M3FNType::get(getContext());
}

SmallVector<Field> ScaledFP8Attr::getFields(int64_t headDim) const {
  return {{"scales", Float32Type::get(getContext()), headDim / getGroup()}};
}

SmallVector<float> ScaledFP8Attr::getLevels(int64_t headDim) const {
  return FloatEncodingAttr::get(getCodeType()).getLevels(headDim);
}

Value ScaledFP8Attr::decodeLevels(RowBuilder &rowBuilder, Value codes,
                                  int64_t headDim) const {
  return FloatEncodingAttr::get(getCodeType())
      .decodeLevels(rowBuilder, codes, headDim);
}

EncodedRows ScaledFP8Attr::encode(RowBuilder &rowBuilder, Value rows,
                                  int64_t headDim) const {
  constexpr int32_t mantissa = (1 << mantissaBits) - 1;
  ImplicitLocOpBuilder &b = rowBuilder.builder;
  const Value absmax = rowBuilder.reduce(Reduction::AbsMax, rows, getGroup());
  Value scale =
      arith::MulFOp::create(b, absmax, splatF32(b, absmax, 1.0F / 448));
  scale = arith::MaxNumFOp::create(b, scale, splatF32(b, scale, 1e-4F));
  Value bits = convert<arith::BitcastOp>(b, scale, b.getI32Type());
  bits = arith::AddIOp::create(b, bits, splatI32(b, bits, mantissa));
  bits = arith::AndIOp::create(b, bits, splatI32(b, bits, ~mantissa));
  scale = convert<arith::BitcastOp>(b, bits, b.getF32Type());

  const Value inverse = arith::DivFOp::create(b, splatF32(b, scale, 1), scale);
  EncodedRows encoded =
      FloatEncodingAttr::get(getCodeType())
          .encode(rowBuilder,
                  arith::MulFOp::create(b, rows,
                                        rowBuilder.broadcast(inverse, rows)),
                  headDim);
  const Value isUnstorable =
      arith::CmpFOp::create(b, arith::CmpFPredicate::UGE, absmax,
                            splatF32(b, absmax, unstorableMagnitude));
  encoded.fields = {
      arith::SelectOp::create(b, isUnstorable, splatF32(b, scale, NAN), scale)};
  return encoded;
}

DecodeFactors ScaledFP8Attr::decodeFactors(RowBuilder & /*rowBuilder*/,
                                           ValueRange fields) const {
  return {.scale = fields[0]};
}

} // namespace mlir::kvq
