// Loops and linalg ops in the few forms that the reference needs.

#ifndef KVQ_LIB_CONVERSION_KVQTOLINALG_REFERENCEBUILDER_H
#define KVQ_LIB_CONVERSION_KVQTOLINALG_REFERENCEBUILDER_H

#include "kvq/Dialect/KVQ/IR/RowBuilder.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

namespace mlir::kvq {

/// Every callback builds at this builder's own insertion point.
class ReferenceBuilder final : public RowBuilder {
public:
  using RowBuilder::RowBuilder;
  using Values = SmallVector<Value>;

  Value reduce(Reduction kind, Value rows, int64_t group) override;
  Value broadcast(Value groups, Value like) override;
  Value divide(Value rows, Value groups) override;
  Value bucketize(Value rows, ArrayRef<float> thresholds) override;
  Value lookup(Value indices, ArrayRef<float> table) override;
  Value butterfly(Value rows, int64_t size) override;
  Value scaleChannels(Value rows, ArrayRef<float> factors) override;
  Value multiply(Value rows, ArrayRef<float> matrix) override;
  Value interleave(Value rows, int64_t ways, int64_t length) override;
  /// Reads each run of `outer * inner * unit` columns as an `inner` by `outer`
  /// matrix of `unit` columns each, and transposes it.
  Value transposeColumns(Value rows, int64_t outer, int64_t inner,
                         int64_t unit);

  template <typename Op, typename... Arguments>
  Value make(Arguments &&...arguments) {
    return Op::create(builder, std::forward<Arguments>(arguments)...);
  }
  Value index(int64_t value) { return make<arith::ConstantIndexOp>(value); }
  Value f32(float value) {
    return make<arith::ConstantOp>(builder.getF32FloatAttr(value));
  }
  Value integer(Type type, int64_t value) {
    return make<arith::ConstantOp>(builder.getIntegerAttr(type, value));
  }
  /// `Op` on an integer or index and a constant of its type.
  template <typename Op>
  Value withConstant(Value lhs, int64_t rhs) {
    return builder.createOrFold<Op>(lhs, integer(lhs.getType(), rhs));
  }
  Value constants(ArrayRef<int64_t> shape, ArrayRef<float> elements);
  /// Extends or rounds a float, or a tensor of floats.
  Value convertFloat(Value value, Type element);
  /// `ArithBuilder::narrow`, for a static tensor of decoded values.
  Value narrow(Value rows, Type element);

  Value extract(Value tensor, ValueRange indices);
  Value extent(Value tensor, int64_t dimension);
  /// If the leading extent of `type` is dynamic, it is that of `leadingLike`.
  Value empty(Type type, Value leadingLike = {});
  Value fill(Value scalar, Value destination);
  /// tensor[index], of one rank less.
  Value slice(Value tensor, Value index);
  Value insertSlice(Value slice, Value tensor, Value index);

  /// A static tensor whose element at `indices` is `element(indices)`.
  Value generate(ArrayRef<int64_t> shape, Type type,
                 function_ref<Value(ValueRange indices)> element);

  /// One linalg.generic. `indexing` has the inputs' subscripts and then the
  /// destination's; a loop that the destination lacks is a reduction. `body`
  /// gets the elements in the same order.
  Value generic(ValueRange inputs, Value destination,
                ArrayRef<ArrayRef<AffineExpr>> indexing,
                function_ref<Value(ValueRange elements)> body);
  /// A `generic` whose operands all have the same subscripts.
  Value map(ValueRange inputs, Value destination,
            function_ref<Value(ValueRange elements)> body);
  AffineExpr loop(unsigned position) {
    return builder.getAffineDimExpr(position);
  }

  /// Threads `state` through `body` for 0 ... count - 1.
  Values repeat(Value count, ValueRange state,
                function_ref<Values(Value index, ValueRange state)> body);
  /// The same for first ... end - 1, compared as signed.
  Values repeat(Value first, Value end, ValueRange state,
                function_ref<Values(Value index, ValueRange state)> body);
  /// `body()` if `condition` holds, or else `state`.
  Values updateIf(Value condition, ValueRange state,
                  function_ref<Values()> body);
};

inline ArrayRef<int64_t> shapeOf(Value tensor) {
  return cast<ShapedType>(tensor.getType()).getShape();
}

} // namespace mlir::kvq

#endif // KVQ_LIB_CONVERSION_KVQTOLINALG_REFERENCEBUILDER_H
