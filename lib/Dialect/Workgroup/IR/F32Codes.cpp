// An f32 is its own code.

#include "kvq/Dialect/Workgroup/IR/Workgroup.h"
#include "kvq/Support/ArithBuilder.h"

namespace mlir::kvq::wg {

static Value reinterpret(RowBuilder &rowBuilder, Value rows, Type element) {
  return ArithBuilder(rowBuilder.builder.getLoc(), rowBuilder.builder)
      .reinterpret(rows, element);
}

unsigned F32CodesAttr::getBits() const { return getCodeType().getWidth(); }

FloatType F32CodesAttr::getCodeType() const {
  return Float32Type::get(getContext());
}

SmallVector<Field> F32CodesAttr::getFields(int64_t /*headDim*/) const {
  return {};
}

SmallVector<float> F32CodesAttr::getLevels(int64_t /*headDim*/) const {
  return {};
}

Value F32CodesAttr::decodeLevels(RowBuilder &rowBuilder, Value codes,
                                 int64_t /*headDim*/) const {
  return reinterpret(rowBuilder, codes, getCodeType());
}

EncodedRows F32CodesAttr::encode(RowBuilder &rowBuilder, Value rows,
                                 int64_t /*headDim*/) const {
  return {reinterpret(rowBuilder, rows, rowBuilder.builder.getI32Type())};
}

DecodeFactors F32CodesAttr::decodeFactors(RowBuilder & /*rowBuilder*/,
                                          ValueRange /*fields*/) const {
  return {};
}

LogicalResult
F32CodesAttr::verifyHeadDim(function_ref<InFlightDiagnostic()> /*emitError*/,
                            int64_t /*headDim*/) const {
  return success();
}

} // namespace mlir::kvq::wg
