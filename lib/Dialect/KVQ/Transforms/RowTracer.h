// Writes the body of a kvq.map_rows, from the ops that compute its rows.

#ifndef KVQ_LIB_DIALECT_KVQ_TRANSFORMS_ROWTRACER_H
#define KVQ_LIB_DIALECT_KVQ_TRANSFORMS_ROWTRACER_H

#include "kvq/Support/ArithBuilder.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/SetVector.h"

#include <map>

namespace mlir::kvq {

class RowTracer {
public:
  /// Traces `rows` back to `input`, which may be null, and to tensors whose ops
  /// no region can do the work of.
  RowTracer(TypedValue<RankedTensorType> rows, Value input);

  static RankedTensorType withoutUnitExtents(Value tensor);
  /// It differs from the tensor's own type only in extents of 1.
  RankedTensorType typeAsCapture(Value tensor) const;

  std::unique_ptr<Block> body;
  llvm::SetVector<Value> captures;
  /// The tensors of the rows' shape whose own element the body needs.
  SmallVector<Value> possibleInputs;
  /// Whether a slice on the way may leave out the input's last tokens.
  bool mayDropTokens = false;

private:
  /// As i32.
  using Indices = SmallVector<Value>;

  Value elementOf(Value tensor, const Indices &at);
  /// These give null if the tensor must be captured.
  Value compute(Value tensor, const Indices &at);
  Value compute(linalg::LinalgOp op, const Indices &at);
  Value compute(tensor::ConcatOp op, const Indices &at);
  Value compute(tensor::ExtractSliceOp op, const Indices &at);
  Value computeReshape(Operation *op, const Indices &at);

  Value capture(Value tensor, const Indices &at);
  bool isOwnElement(Value tensor, const Indices &at);
  Indices apply(AffineMap map, const Indices &loops);
  Value apply(AffineExpr expression, const Indices &loops);
  Value applyScalar(Operation &op, ValueRange operands, const Indices &loops);
  Value constant(TypedAttr value);
  Value index(int64_t value) { return constant(b.getI32IntegerAttr(value)); }
  Value multiplyAdd(Value value, int64_t factor, Value addend);

  TypedValue<RankedTensorType> rows;
  Value input;
  ArithBuilder b;
  std::map<SmallVector<const void *>, Value> known;
  DenseMap<Attribute, Value> constants;
  /// How many tensor.extract ops lead here. Their tensors may be longer.
  int gathers = 0;
};

} // namespace mlir::kvq

#endif // KVQ_LIB_DIALECT_KVQ_TRANSFORMS_ROWTRACER_H
