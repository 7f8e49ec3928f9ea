#include "Views.h"

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Support/Limits.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Interfaces/DestinationStyleOpInterface.h"

namespace mlir::kvq {

static ArrayRef<int64_t> shapeOf(Value tensor) {
  return cast<RankedTensorType>(tensor.getType()).getShape();
}

std::optional<SmallVector<int64_t>> matchDimensions(Type from, Type to) {
  auto source = dyn_cast<RankedTensorType>(from);
  auto result = dyn_cast<RankedTensorType>(to);
  if (!source || !result || source.getNumDynamicDims() > 1)
    return std::nullopt;
  auto isLong = [](int64_t extent) { return extent != 1; };
  if (!llvm::equal(llvm::make_filter_range(source.getShape(), isLong),
                   llvm::make_filter_range(result.getShape(), isLong)))
    return std::nullopt;
  SmallVector<int64_t> matches;
  const int64_t *next = source.getShape().begin();
  for (const int64_t extent : result.getShape()) {
    if (isLong(extent))
      next = std::find_if(next, source.getShape().end(), isLong);
    matches.push_back(isLong(extent) ? next++ - source.getShape().begin() : -1);
  }
  return matches;
}

static std::pair<Value, int64_t> findSizeSource(Value size) {
  auto dim = size.getDefiningOp<tensor::DimOp>();
  const auto type =
      dim ? dyn_cast<RankedTensorType>(dim.getSource().getType()) : nullptr;
  const int64_t index = type ? dim.getConstantIndex().value_or(-1) : -1;
  if (index < 0 || index >= type.getRank() || !type.isDynamicDim(index))
    return {size, -1};
  return findExtentSource(dim.getSource(), index);
}

/// Its one dynamic extent, if the reshape `op` only copies it.
static std::optional<int64_t> findCopiedExtent(Operation *op) {
  auto from = dyn_cast<RankedTensorType>(op->getOperand(0).getType());
  auto to = cast<RankedTensorType>(op->getResult(0).getType());
  auto countFixed = [](RankedTensorType type) {
    return llvm::product_of(
        llvm::make_filter_range(type.getShape(), ShapedType::isStatic));
  };
  if (!from || from.getNumDynamicDims() != 1 || to.getNumDynamicDims() != 1 ||
      countFixed(from) != countFixed(to))
    return std::nullopt;
  return llvm::find_if(from.getShape(), ShapedType::isDynamic) -
         from.getShape().begin();
}

std::pair<Value, int64_t> findExtentSource(Value tensor, int64_t dimension) {
  auto from = [&](Value source, int64_t index) {
    auto type = dyn_cast<RankedTensorType>(source.getType());
    return type && type.isDynamicDim(index) ? findExtentSource(source, index)
                                            : std::pair(tensor, dimension);
  };
  if (auto argument = dyn_cast<BlockArgument>(tensor)) {
    const std::optional<View> view = readView(argument);
    return view ? from(view->base, view->dimensions[dimension])
                : std::pair(tensor, dimension);
  }
  Operation *op = tensor.getDefiningOp();
  const unsigned position =
      cast<ShapedType>(tensor.getType()).getDynamicDimIndex(dimension);
  if (auto empty = dyn_cast<tensor::EmptyOp>(op))
    return findSizeSource(empty.getDynamicSizes()[position]);
  if (auto slice = dyn_cast<tensor::ExtractSliceOp>(op))
    return findSizeSource(slice.getSizes()[position]);
  if (auto styled = dyn_cast<DestinationStyleOpInterface>(op))
    return from(styled.getTiedOpOperand(cast<OpResult>(tensor))->get(),
                dimension);
  if (auto concat = dyn_cast<tensor::ConcatOp>(op);
      concat && std::cmp_not_equal(concat.getDim(), dimension))
    return from(concat.getInputs().front(), dimension);
  if (isa<tensor::CollapseShapeOp, tensor::ExpandShapeOp, tensor::ReshapeOp>(
          op))
    if (const std::optional<int64_t> copied = findCopiedExtent(op))
      return from(op->getOperand(0), *copied);
  return {tensor, dimension};
}

bool isExtentOf(Value size, Value tensor, int64_t dimension) {
  return ShapedType::isDynamic(shapeOf(tensor)[dimension]) &&
         findSizeSource(size) == findExtentSource(tensor, dimension);
}

View View::of(Value tensor) {
  const int64_t rank = std::ssize(shapeOf(tensor));
  const auto each = llvm::seq(rank);
  return {tensor,
          std::vector<int64_t>(rank, 0),
          {each.begin(), each.end()},
          std::vector<int64_t>(rank, 1)};
}

std::optional<View> View::slice(Value tensor, OffsetSizeAndStrideOpInterface op,
                                const llvm::SmallBitVector &dropped) const {
  View part{base, offsets};
  for (auto [d, given, size, stride] : llvm::enumerate(
           op.getMixedOffsets(), op.getMixedSizes(), op.getStaticStrides())) {
    const int64_t offset = getConstantIntValue(given).value_or(-1);
    const auto dynamicSize = dyn_cast<Value>(size);
    const bool isGood = ShapedType::isDynamic(shapeOf(tensor)[d])
                            ? offset == 0 && stride == 1 && dynamicSize &&
                                  isExtentOf(dynamicSize, tensor, d)
                            : offset >= 0 && offset <= limits::extent &&
                                  stride >= 1 && stride <= limits::extent &&
                                  !dynamicSize;
    if (!isGood)
      return std::nullopt;
    part.offsets[dimensions[d]] += offset * steps[d];
    if (!dropped.test(d)) {
      part.dimensions.push_back(dimensions[d]);
      part.steps.push_back(steps[d] * stride);
    }
  }
  return part;
}

static std::optional<View> reshape(const View &source, Operation *op) {
  const Value result = op->getResult(0);
  const ArrayRef<int64_t> shape = shapeOf(result);
  View view{source.base, source.offsets};
  if (const auto matches =
          matchDimensions(op->getOperand(0).getType(), result.getType());
      matches && !source.steps.empty()) {
    for (const int64_t match : *matches) {
      view.dimensions.push_back(source.dimensions[std::max<int64_t>(match, 0)]);
      view.steps.push_back(match < 0 ? 1 : source.steps[match]);
    }
    return view;
  }
  auto expand = dyn_cast<tensor::ExpandShapeOp>(op);
  if (!expand)
    return std::nullopt;
  for (auto [d, group] : llvm::enumerate(expand.getReassociationIndices())) {
    const ArrayRef<int64_t> extents = shape.slice(group.front(), group.size());
    if (group.size() > 1 && ShapedType::isDynamicShape(extents))
      return std::nullopt;
    for (const size_t i : llvm::seq(group.size())) {
      view.dimensions.push_back(source.dimensions[d]);
      view.steps.push_back(source.steps[d] *
                           llvm::product_of(extents.drop_front(i + 1)));
    }
  }
  return view;
}

View traceView(Value tensor) {
  Operation *op = tensor.getDefiningOp();
  std::optional<View> view;
  if (auto slice = dyn_cast_if_present<tensor::ExtractSliceOp>(op))
    view = traceView(slice.getSource())
               .slice(slice.getSource(), slice, slice.getDroppedDims());
  else if (isa_and_present<tensor::CollapseShapeOp, tensor::ExpandShapeOp>(op))
    view = reshape(traceView(op->getOperand(0)), op);
  return view ? *view : View::of(tensor);
}

DictionaryAttr writeView(const View &view) {
  Builder b(view.base.getContext());
  const unsigned base = cast<BlockArgument>(view.base).getArgNumber();
  return b.getDictionaryAttr(
      {{"base", b.getI64IntegerAttr(base)},
       {"offsets", b.getDenseI64ArrayAttr(view.offsets)},
       {"dimensions", b.getDenseI64ArrayAttr(view.dimensions)},
       {"steps", b.getDenseI64ArrayAttr(view.steps)}});
}

std::optional<View> readView(BlockArgument argument) {
  auto function = dyn_cast<func::FuncOp>(argument.getOwner()->getParentOp());
  if (!function || !argument.getOwner()->isEntryBlock())
    return std::nullopt;
  const auto fields = function.getArgAttrOfType<DictionaryAttr>(
      argument.getArgNumber(), KVQDialect::viewAttribute);
  const auto number = fields ? fields.getAs<IntegerAttr>("base") : nullptr;
  if (!number || number.getValue().uge(argument.getArgNumber()))
    return std::nullopt;
  View view{function.getArgument(number.getValue().getZExtValue())};
  auto base = dyn_cast<RankedTensorType>(view.base.getType());
  auto own = dyn_cast<RankedTensorType>(argument.getType());
  auto read = [&](StringRef name, std::vector<int64_t> &list, int64_t count,
                  int64_t least, int64_t most) {
    const auto array = fields.getAs<DenseI64ArrayAttr>(name);
    list = array ? array.asArrayRef().vec() : list;
    return std::ssize(list) == count && llvm::all_of(list, [&](int64_t each) {
             return least <= each && each <= most;
           });
  };
  if (!base || !own ||
      !read("offsets", view.offsets, base.getRank(), 0, limits::extent) ||
      !read("dimensions", view.dimensions, own.getRank(), 0,
            base.getRank() - 1) ||
      !read("steps", view.steps, own.getRank(), 1, limits::extent))
    return std::nullopt;
  return view;
}

} // namespace mlir::kvq
