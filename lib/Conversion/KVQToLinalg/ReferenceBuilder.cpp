#include "ReferenceBuilder.h"

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Support/ArithBuilder.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <cmath>

namespace mlir::kvq {
namespace {

/// Selects tensor[index].
struct LeadingSlice {
  LeadingSlice(Builder &b, Value tensor, Value index)
      : offsets(shapeOf(tensor).size(), b.getIndexAttr(0)),
        sizes(getAsIndexOpFoldResult(b.getContext(), shapeOf(tensor))),
        strides(shapeOf(tensor).size(), b.getIndexAttr(1)) {
    offsets.front() = index;
    sizes.front() = b.getIndexAttr(1);
  }
  SmallVector<OpFoldResult> offsets, sizes, strides;
};

} // namespace

Value ReferenceBuilder::reduce(Reduction kind, Value rows, int64_t group) {
  const Type type = builder.getF32Type();
  const int64_t count = shapeOf(rows)[0];
  const int64_t groups = shapeOf(rows)[1] / group;
  const Value grouped = make<tensor::ExpandShapeOp>(
      RankedTensorType::get({count, groups, group}, type), rows,
      ArrayRef<ReassociationIndices>{{0}, {1, 2}});
  float identity = 0;
  if (kind == Reduction::Min || kind == Reduction::Max)
    identity = kind == Reduction::Min ? INFINITY : -INFINITY;
  const Value start =
      fill(f32(identity), empty(RankedTensorType::get({count, groups}, type)));
  return generic(
      grouped, start, {{loop(0), loop(1), loop(2)}, {loop(0), loop(1)}},
      [&](ValueRange x) {
        if (kind == Reduction::Sum)
          return make<arith::AddFOp>(x[0], x[1]);
        if (kind == Reduction::AbsMax)
          return make<arith::MaximumFOp>(make<math::AbsFOp>(x[0]), x[1]);
        return kind == Reduction::Min ? make<arith::MinNumFOp>(x[0], x[1])
                                      : make<arith::MaxNumFOp>(x[0], x[1]);
      });
}

Value ReferenceBuilder::broadcast(Value groups, Value like) {
  const int64_t group = shapeOf(like)[1] / shapeOf(groups)[1];
  return generic(
      groups,
      empty(RankedTensorType::get(shapeOf(like), getElementTypeOrSelf(groups))),
      {{loop(0), loop(1).floorDiv(group)}, {loop(0), loop(1)}},
      [](ValueRange x) { return x[0]; });
}

Value ReferenceBuilder::divide(Value rows, Value groups) {
  return make<arith::DivFOp>(rows, broadcast(groups, rows));
}

Value ReferenceBuilder::bucketize(Value rows, ArrayRef<float> thresholds) {
  const Type i32 = builder.getI32Type();
  const Value counts = empty(RankedTensorType::get(shapeOf(rows), i32));
  return map(rows, counts, [&](ValueRange x) {
    Value count = integer(i32, 0);
    for (const float threshold : thresholds) {
      const Value reached =
          make<arith::CmpFOp>(arith::CmpFPredicate::OGE, x[0], f32(threshold));
      count = make<arith::AddIOp>(count, make<arith::ExtUIOp>(i32, reached));
    }
    return count;
  });
}

Value ReferenceBuilder::lookup(Value indices, ArrayRef<float> table) {
  const Type type = builder.getF32Type();
  const Value entries = constants(std::ssize(table), table);
  const Value result = empty(RankedTensorType::get(shapeOf(indices), type));
  return map(indices, result, [&](ValueRange x) {
    return extract(entries,
                   make<arith::IndexCastUIOp>(builder.getIndexType(), x[0]));
  });
}

Value ReferenceBuilder::butterfly(Value rows, int64_t size) {
  for (int64_t stride = 1; stride < size; stride *= 2) {
    rows = generate(shapeOf(rows), builder.getF32Type(), [&](ValueRange i) {
      const Value lowColumn = withConstant<arith::AndIOp>(i[1], ~stride);
      const Value highColumn = withConstant<arith::OrIOp>(i[1], stride);
      const Value low = extract(rows, {i[0], lowColumn});
      const Value high = extract(rows, {i[0], highColumn});
      const Value isLow =
          make<arith::CmpIOp>(arith::CmpIPredicate::eq, i[1], lowColumn);
      const Value sum = make<arith::AddFOp>(low, high);
      const Value difference = make<arith::SubFOp>(low, high);
      const Value mixed = make<arith::SelectOp>(isLow, sum, difference);
      return make<arith::MulFOp>(mixed, f32(HadamardAttr::stageScale));
    });
  }
  return rows;
}

Value ReferenceBuilder::scaleChannels(Value rows, ArrayRef<float> factors) {
  const Value each = constants(shapeOf(rows)[1], factors);
  return generic({rows, each}, empty(rows.getType()),
                 {{loop(0), loop(1)}, {loop(1)}, {loop(0), loop(1)}},
                 [&](ValueRange x) { return make<arith::MulFOp>(x[0], x[1]); });
}

Value ReferenceBuilder::multiply(Value rows, ArrayRef<float> matrix) {
  const int64_t size = shapeOf(rows)[1];
  const Value factor = constants({size, size}, matrix);
  const Value zero = f32(0);
  // With the sum in the middle, the innermost loop runs along memory.
  return generic({rows, factor}, fill(zero, empty(rows.getType())),
                 {{loop(0), loop(1)}, {loop(1), loop(2)}, {loop(0), loop(2)}},
                 [&](ValueRange x) {
                   return make<arith::AddFOp>(make<arith::MulFOp>(x[0], x[1]),
                                              x[2]);
                 });
}

Value ReferenceBuilder::transposeColumns(Value rows, int64_t outer,
                                         int64_t inner, int64_t unit) {
  return generate(shapeOf(rows), getElementTypeOrSelf(rows), [&](ValueRange i) {
    auto digit = [&](int64_t place, int64_t base) {
      return withConstant<arith::RemUIOp>(
          withConstant<arith::DivUIOp>(i[1], place), base);
    };
    const Value down = withConstant<arith::MulIOp>(digit(unit * inner, outer),
                                                   unit * (inner - 1));
    const Value up =
        withConstant<arith::MulIOp>(digit(unit, inner), unit * (outer - 1));
    return extract(
        rows, {i[0], make<arith::SubIOp>(make<arith::AddIOp>(i[1], up), down)});
  });
}

Value ReferenceBuilder::interleave(Value rows, int64_t ways, int64_t length) {
  return transposeColumns(rows, length, ways, /*unit=*/1);
}

Value ReferenceBuilder::constants(ArrayRef<int64_t> shape,
                                  ArrayRef<float> elements) {
  return make<arith::ConstantOp>(DenseElementsAttr::get(
      RankedTensorType::get(shape, builder.getF32Type()), elements));
}

Value ReferenceBuilder::convertFloat(Value value, Type element) {
  if (getElementTypeOrSelf(value) == element)
    return value;
  auto tensor = dyn_cast<ShapedType>(value.getType());
  const Type type = tensor ? tensor.clone(element) : element;
  return element.isF32() ? make<arith::ExtFOp>(type, value)
                         : make<arith::TruncFOp>(type, value);
}

Value ReferenceBuilder::narrow(Value rows, Type element) {
  const auto type = cast<ShapedType>(rows.getType()).clone(element);
  return map(rows, empty(type), [&](ValueRange x) {
    return ArithBuilder(builder.getLoc(), builder).narrow(x[0], element);
  });
}

Value ReferenceBuilder::extract(Value tensor, ValueRange indices) {
  return make<tensor::ExtractOp>(tensor, indices);
}

Value ReferenceBuilder::extent(Value tensor, int64_t dimension) {
  return builder.createOrFold<tensor::DimOp>(tensor, dimension);
}

Value ReferenceBuilder::empty(Type type, Value leadingLike) {
  Values sizes;
  if (cast<ShapedType>(type).isDynamicDim(0))
    sizes.push_back(extent(leadingLike, 0));
  return make<tensor::EmptyOp>(type, sizes);
}

Value ReferenceBuilder::fill(Value scalar, Value destination) {
  return linalg::FillOp::create(builder, scalar, destination).getResult(0);
}

Value ReferenceBuilder::slice(Value tensor, Value index) {
  const LeadingSlice at(builder, tensor, index);
  return make<tensor::ExtractSliceOp>(
      RankedTensorType::get(shapeOf(tensor).drop_front(),
                            getElementTypeOrSelf(tensor)),
      tensor, at.offsets, at.sizes, at.strides);
}

Value ReferenceBuilder::insertSlice(Value slice, Value tensor, Value index) {
  const LeadingSlice at(builder, tensor, index);
  return make<tensor::InsertSliceOp>(slice, tensor, at.offsets, at.sizes,
                                     at.strides);
}

Value ReferenceBuilder::generate(ArrayRef<int64_t> shape, Type type,
                                 function_ref<Value(ValueRange)> element) {
  return map({}, empty(RankedTensorType::get(shape, type)), [&](ValueRange) {
    Values indices;
    for (size_t i = 0; i < shape.size(); ++i)
      indices.push_back(make<linalg::IndexOp>(i));
    return element(indices);
  });
}

Value ReferenceBuilder::generic(ValueRange inputs, Value destination,
                                ArrayRef<ArrayRef<AffineExpr>> indexing,
                                function_ref<Value(ValueRange)> body) {
  const SmallVector<AffineMap> maps =
      AffineMap::inferFromExprList(indexing, builder.getContext());
  SmallVector<utils::IteratorType> iterators;
  for (unsigned i = 0; i < maps.back().getNumDims(); ++i)
    iterators.push_back(maps.back().isFunctionOfDim(i)
                            ? utils::IteratorType::parallel
                            : utils::IteratorType::reduction);
  return linalg::GenericOp::create(
             builder, destination.getType(), inputs, destination, maps,
             iterators,
             [&](OpBuilder &, Location, ValueRange elements) {
               linalg::YieldOp::create(builder, body(elements));
             })
      .getResult(0);
}

Value ReferenceBuilder::map(ValueRange inputs, Value destination,
                            function_ref<Value(ValueRange)> body) {
  const AffineMap identity =
      builder.getMultiDimIdentityMap(shapeOf(destination).size());
  const SmallVector<ArrayRef<AffineExpr>> indexing(inputs.size() + 1,
                                                   identity.getResults());
  return generic(inputs, destination, indexing, body);
}

ReferenceBuilder::Values
ReferenceBuilder::repeat(Value count, ValueRange state,
                         function_ref<Values(Value, ValueRange)> body) {
  return repeat(index(0), count, state, body);
}

ReferenceBuilder::Values
ReferenceBuilder::repeat(Value first, Value end, ValueRange state,
                         function_ref<Values(Value, ValueRange)> body) {
  const Value one = index(1);
  return scf::ForOp::create(
             builder, first, end, one, state,
             [&](OpBuilder &, Location, Value index, ValueRange current) {
               scf::YieldOp::create(builder, body(index, current));
             })
      .getResults();
}

ReferenceBuilder::Values
ReferenceBuilder::updateIf(Value condition, ValueRange state,
                           function_ref<Values()> body) {
  return scf::IfOp::create(
             builder, condition,
             [&](OpBuilder &, Location) {
               scf::YieldOp::create(builder, body());
             },
             [&](OpBuilder &, Location) {
               scf::YieldOp::create(builder, state);
             })
      .getResults();
}

} // namespace mlir::kvq
