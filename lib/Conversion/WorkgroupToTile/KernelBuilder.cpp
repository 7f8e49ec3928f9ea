#include "KernelBuilder.h"

#include <numeric>

namespace mlir::kvq::wg {

CountAttr countOf(int64_t base, int64_t factor, Value tensor, int64_t divisor) {
  return CountAttr::get(tensor.getContext(), base, factor, roleOf(tensor),
                        divisor, 0, nullptr);
}

KernelBuilder::KernelBuilder(KernelOp kernel, const Target &target)
    : TileBuilder(kernel.getLoc(), kernel), target(target), kernel(kernel) {
  function =
      gpu::GPUFuncOp::create(*this, kernel.getName(), getFunctionType({}, {}));
  function->setAttr(gpu::GPUDialect::getKernelFuncAttrName(), getUnitAttr());
  Operation *grid = kernel.getGrid();
  setInsertionPointToEnd(&function.front());
  take(kernel.getBody());
  gpu::ReturnOp::create(*this);
  setInsertionPoint(grid);
  if (target.overlapsLaunches)
    AwaitLaunchOp::create(*this);
}

void KernelBuilder::setGrid(int64_t waves, CountAttr workgroups) {
  function->setAttr(gridAttrName, workgroups);
  function.setKnownBlockSize(
      ArrayRef<int32_t>{static_cast<int32_t>(waves * target.lanes), 1, 1});
}

void KernelBuilder::runBeside() {
  for (AwaitLaunchOp op : function.getOps<AwaitLaunchOp>())
    op.setBeside(true);
}

void KernelBuilder::take(Block *body) {
  getInsertionBlock()->getOperations().splice(getInsertionPoint(),
                                              body->getOperations());
}

gpu::GPUFuncOp KernelBuilder::finish() {
  SmallVector<Operation *> expanded;
  function.walk([&](Operation *op) {
    if (isa_and_present<WorkgroupDialect>(op->getDialect())) {
      op->dropAllReferences();
      expanded.push_back(op);
    }
  });
  for (Operation *op : expanded)
    op->erase();
  kernel.erase();
  function.setType(getFunctionType(function.front().getArgumentTypes(), {}));
  function->setAttr(argumentsAttrName, getArrayAttr(arguments));
  return function;
}

Value KernelBuilder::argument(Source kind, StringRef tensor, unsigned dimension,
                              int64_t alignment) {
  Attribute wanted =
      ArgumentAttr::get(getContext(), kind, tensor, dimension, alignment);
  if (auto *known = llvm::find(arguments, wanted); known != arguments.end())
    return function.front().getArgument(known - arguments.begin());
  bool isPointer = kind == Source::Pointer || kind == Source::Scratch;
  unsigned index = isPointer ? pointerCount++ : arguments.size();
  arguments.insert(arguments.begin() + index, wanted);
  Type type = getI32Type();
  if (isPointer)
    type = LLVM::LLVMPointerType::get(getContext(), globalAddressSpace);
  return function.front().insertArgument(index, type, getLoc());
}

Value KernelBuilder::pointer(Value tensor, int64_t alignment) {
  return argument(Source::Pointer, roleOf(tensor), 0, alignment);
}

Value KernelBuilder::scratch() {
  return argument(Source::Scratch, "scratch", 0, widestAccess);
}

Value KernelBuilder::extent(Value tensor, unsigned dimension) {
  return argument(Source::Extent, roleOf(tensor), dimension, 0);
}

Value KernelBuilder::stride(Value tensor, unsigned dimension,
                            int64_t alignment) {
  return argument(Source::Stride, roleOf(tensor), dimension, alignment);
}

Value KernelBuilder::offsetOf(Value tensor, Value first, Value second) {
  Value outer = wideMul(first, matching(stride(tensor, 0), first));
  Value inner = wideMul(second, matching(stride(tensor, 1), second));
  outer = matching(outer, inner);
  return add(outer, matching(inner, outer));
}

int64_t KernelBuilder::rowAlignment(Value tensor) const {
  auto type = cast<ShapedType>(getStorageType(tensor.getType()));
  int64_t width = type.getElementTypeBitWidth() / 8;
  return target.unalignedAccess || type.getRank() == 2
             ? width
             : std::gcd(widestAccess, width * type.getShape().back());
}

static int64_t startOf(Channels channels, Value tensor) {
  return channels.first * getElementTypeOrSelf(tensor).getIntOrFloatBitWidth() /
         8;
}

Value KernelBuilder::loadHeads(Value tensor, Value token, Value head,
                               Channels channels, const Layout &layout,
                               Type element, IntegerAttr swap) {
  int64_t alignment = rowAlignment(tensor);
  int64_t skipped = startOf(channels, tensor);
  Value start = pointer(tensor, alignment);
  Value offsets = offsetOf(tensor, token, head);
  return load(start, i64(skipped), offsets, std::gcd(alignment, skipped),
              layout, element, channels.count, swap);
}

Value KernelBuilder::loadSharedRows(LoadRowsOp op, Value token) {
  auto tensor = op.getTensor();
  Type element = tensor.getType().getElementType();
  int64_t width = tensor.getType().getElementTypeBitWidth() / 8;
  int64_t alignment =
      target.unalignedAccess
          ? width
          : std::gcd(widestAccess, width * tensor.getType().getShape().back());
  Channels channels = Channels::of(op);
  int64_t skipped = startOf(channels, tensor);
  Value start = pointer(tensor, alignment);
  auto loadAt = [&](Value offsets) {
    return resize(load(start, i64(skipped), offsets,
                       std::gcd(alignment, skipped), layoutOf(op), element,
                       channels.count, op.getSwapAttr()),
                  getF32Type());
  };
  if (tensor.getType().getRank() == 1)
    return loadAt(wideMul(token, 0));
  Value tokens = extent(tensor, 0);
  Value isInside = less(token, matching(tokens, token));
  Value offsets =
      wideMul(select(isInside, token, 0), matching(stride(tensor, 0), token));
  return loadAt(offsets);
}

Value KernelBuilder::loadRows(LoadRowsOp op, Value token, Value head) {
  if (op.getShared())
    return loadSharedRows(op, token);
  Value tensor = op.getTensor();
  return resize(loadHeads(tensor, token, head, Channels::of(op), layoutOf(op),
                          getElementTypeOrSelf(tensor), op.getSwapAttr()),
                getF32Type());
}

Value KernelBuilder::loadParameter(LoadParameterOp op, Value head,
                                   int64_t heads) {
  auto tensor = op.getTensor();
  Channels channels = Channels::of(op);
  int64_t alignment = sizeof(float);
  if (tensor.getType().getRank() == 2 && !target.unalignedAccess)
    alignment = std::gcd(widestAccess, 4 * tensor.getType().getDimSize(1));
  Value start = pointer(tensor, alignment);
  Value index = div(head, heads / tensor.getType().getDimSize(0));
  Value bytes =
      tensor.getType().getRank() == 1 ? i32(sizeof(float)) : stride(tensor, 0);
  Value offsets = wideMul(index, expand(bytes, index));
  int64_t skipped = startOf(channels, tensor);
  return load(start, i64(skipped), offsets, std::gcd(alignment, skipped),
              layoutOf(op), getF32Type(), channels.count, op.getSwapAttr());
}

void KernelBuilder::checkRows(HasRowsOp op) {
  op.replaceAllUsesWith(less(i32(0), extent(op.getTensor(), 0)));
}

void KernelBuilder::lookUp(LookUpOp op) {
  auto tensor = op.getTensor();
  const Layout &layout = layoutOf(op.getElement());
  int64_t width = tensor.getType().getElementTypeBitWidth() / 8;
  Value start = pointer(tensor, width);
  Value hasElements = materialize(getI1Type(), 1);
  Value isInside = materialize(op.getInside().getType(), 1);
  Value offsets = materialize(tileType(layout, getI64Type()), 0);
  for (auto [dimension, index] : llvm::enumerate(op.getIndices())) {
    Value size = extent(tensor, dimension);
    hasElements = bitAnd(hasElements, less(i32(0), size));
    // As unsigned, a negative index lies beyond the tensor too.
    isInside = bitAnd(isInside, less(index, expand(size, layout)));
    Value bytes = dimension + 1 == op.getIndices().size()
                      ? i32(width)
                      : stride(tensor, dimension);
    offsets = add(offsets, wideMul(index, expand(bytes, layout)));
  }
  Type type = op.getElement().getType();
  Value zeros = materialize(type, 0);
  op->replaceAllUsesWith(ValueRange{
      changeIf(hasElements, zeros,
               [&]() -> SmallVector<Value> {
                 Value found = GatherOp::create(*this, type, start,
                                                select(isInside, offsets, 0));
                 return {select(isInside, found, zeros)};
               })
          .front(),
      isInside});
}

Value KernelBuilder::transform(TransformRowsOp op, Value head, int64_t heads) {
  auto tensor = op.getTensor();
  ArrayRef<int64_t> shape = tensor.getType().getShape();
  Value matrices = pointer(tensor, widestAccess);
  Value offset =
      wideMul(div(head, heads / shape[0]), sizeof(float) * shape[1] * shape[2]);
  Value matrix = LLVM::GEPOp::create(*this, matrices.getType(), getI8Type(),
                                     matrices, ValueRange(offset));
  return TransformOp::create(*this, op.getSource(), matrix,
                             getI64IntegerAttr(shape[2]), op.getTransposed());
}

void KernelBuilder::storeRows(StoreRowsOp op, Value token, Value head,
                              Value exists) {
  Value tensor = op.getTensor();
  Type element = getElementTypeOrSelf(tensor);
  Value tile = op.getSaturate() ? narrow(op.getValue(), element)
                                : resize(op.getValue(), element);
  Channels channels = Channels::of(op);
  int64_t alignment = rowAlignment(tensor);
  int64_t skipped = startOf(channels, tensor);
  Value start = pointer(tensor, alignment);
  store(tile, start, add(offsetOf(tensor, token, head), skipped), exists,
        std::gcd(alignment, skipped), channels.count);
}

} // namespace mlir::kvq::wg
