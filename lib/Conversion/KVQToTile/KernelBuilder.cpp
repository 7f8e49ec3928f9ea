#include "KernelBuilder.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::kvq::tile {

static constexpr StringLiteral moduleName = "kvq_kernels";

static gpu::GPUModuleOp findKernelModule(ModuleOp top) {
  for (auto module : top.getOps<gpu::GPUModuleOp>())
    if (module->hasAttr(chipAttrName))
      return module;
  return {};
}

LogicalResult checkChip(ModuleOp top, const Target &target) {
  gpu::GPUModuleOp module = findKernelModule(top);
  StringRef chip =
      module ? module->getAttrOfType<StringAttr>(chipAttrName).getValue()
             : target.chip;
  if (chip != target.chip)
    return emitError(module.getLoc()) << "expected the program's chip " << chip
                                      << ", but got " << target.chip;
  return success();
}

static FailureOr<gpu::GPUModuleOp> getKernelModule(Operation *op,
                                                   const Target &target) {
  auto top = op->getParentOfType<ModuleOp>();
  if (failed(checkChip(top, target)))
    return failure();
  if (gpu::GPUModuleOp module = findKernelModule(top))
    return module;
  OpBuilder builder(top.getContext());
  auto module = gpu::GPUModuleOp::create(builder, top.getLoc(), moduleName);
  module->setAttr(chipAttrName, builder.getStringAttr(target.chip));
  SymbolTable(top).insert(module);
  return module;
}

FailureOr<KernelSource> KernelSource::get(Operation *op, const Target &target) {
  auto func = dyn_cast<func::FuncOp>(op->getParentOp());
  if (!func)
    return op->emitOpError() << "expected to be directly in a function, but is "
                                "in "
                             << op->getParentOp()->getName();
  FailureOr<Signature> signature = analyzeSignature(func);
  if (failed(signature))
    return failure();
  for (OpOperand &operand : op->getOpOperands())
    if (!signature->tensorOf(operand.get()))
      return op->emitOpError()
             << "expected operand " << operand.getOperandNumber()
             << " to be an argument or a result of the function, but it is an "
                "intermediate value, which no GPU kernel produces";
  for (OpResult result : op->getResults())
    if (!result.use_empty() && !signature->tensorOf(result))
      return op->emitOpError()
             << "expected the function to return result "
             << result.getResultNumber() << ", but it is only used inside";
  FailureOr<gpu::GPUModuleOp> module = getKernelModule(op, target);
  if (failed(module))
    return failure();
  return KernelSource{op, &target, std::move(*signature), *module};
}

StringRef KernelSource::nameOf(Value tensor) const {
  return signature.tensors[*signature.tensorOf(tensor)].name;
}

CountAttr KernelSource::count(int64_t base, int64_t factor, Value tensor,
                              int64_t divisor) const {
  return CountAttr::get(op->getContext(), base, factor, nameOf(tensor), divisor,
                        0, nullptr);
}

LogicalResult checkCache(Operation *op, CacheType cache) {
  if (cache.getHeadDim() % 16 != 0 || cache.getHeadDim() > 256)
    return op->emitOpError() << "expected a head size that is a multiple of "
                                "16, up to 256, on a GPU, but got "
                             << cache.getHeadDim();
  if (cache.getBlockSize() % 16 != 0)
    return op->emitOpError() << "expected blocks of a multiple of 16 tokens on "
                                "a GPU, but got "
                             << cache.getBlockSize();
  return success();
}

/// Assemblers take fewer names than MLIR does.
static std::string kernelName(StringRef function, StringRef purpose) {
  std::string name = ("kvq_" + function + "_" + purpose).str();
  std::ranges::replace_if(name, [](char c) { return !llvm::isAlnum(c); }, '_');
  return name;
}

KernelBuilder::KernelBuilder(const KernelSource &source, StringRef purpose,
                             int64_t waves, CountAttr workgroups)
    : TileBuilder(source.op->getLoc(), source.op->getContext()),
      target(*source.target), source(source) {
  auto func = cast<func::FuncOp>(source.op->getParentOp());
  kernel = gpu::GPUFuncOp::create(*this, kernelName(func.getName(), purpose),
                                  getFunctionType({}, {}));
  kernel->setAttr(gpu::GPUDialect::getKernelFuncAttrName(), getUnitAttr());
  kernel->setAttr(gridAttrName, workgroups);
  kernel.setKnownBlockSize(
      ArrayRef<int32_t>{static_cast<int32_t>(waves * target.lanes), 1, 1});
  SymbolTable(source.module).insert(kernel);

  SmallVector<Attribute> kernels;
  if (auto earlier = source.op->getAttrOfType<ArrayAttr>(kernelsAttrName))
    llvm::append_range(kernels, earlier);
  kernels.push_back(kernel.getNameAttr());
  source.op->setAttr(kernelsAttrName, getArrayAttr(kernels));

  setInsertionPointToEnd(&kernel.front());
  setInsertionPoint(gpu::ReturnOp::create(*this));
}

KernelBuilder::~KernelBuilder() {
  kernel.setType(getFunctionType(kernel.front().getArgumentTypes(), {}));
  kernel->setAttr(argumentsAttrName, getArrayAttr(arguments));
}

Value KernelBuilder::argument(Source kind, StringRef tensor, unsigned dimension,
                              int64_t alignment) {
  Attribute wanted =
      ArgumentAttr::get(getContext(), kind, tensor, dimension, alignment);
  if (auto *known = llvm::find(arguments, wanted); known != arguments.end())
    return kernel.front().getArgument(known - arguments.begin());
  bool isPointer = kind == Source::Pointer || kind == Source::Scratch;
  unsigned index = isPointer ? pointerCount++ : arguments.size();
  arguments.insert(arguments.begin() + index, wanted);
  Type type = getI32Type();
  if (isPointer)
    type = LLVM::LLVMPointerType::get(getContext(), globalAddressSpace);
  return kernel.front().insertArgument(index, type, getLoc());
}

Value KernelBuilder::pointer(Value tensor, int64_t alignment) {
  return argument(Source::Pointer, source.nameOf(tensor), 0, alignment);
}

Value KernelBuilder::scratch() {
  return argument(Source::Scratch, "scratch", 0, widestAccess);
}

Value KernelBuilder::extent(Value tensor, unsigned dimension) {
  return argument(Source::Extent, source.nameOf(tensor), dimension, 0);
}

Value KernelBuilder::stride(Value tensor, unsigned dimension,
                            int64_t alignment) {
  return argument(Source::Stride, source.nameOf(tensor), dimension, alignment);
}

Value KernelBuilder::matching(Value scalar, Value other) {
  bool spreads = isTile(other.getType()) && !isTile(scalar.getType());
  return spreads ? expand(scalar, other) : scalar;
}

Value KernelBuilder::offsetOf(Value tensor, Value first, Value second) {
  Value outer = wideMul(first, matching(stride(tensor, 0), first));
  Value inner = wideMul(second, matching(stride(tensor, 1), second));
  outer = matching(outer, inner);
  return add(outer, matching(inner, outer));
}

int64_t KernelBuilder::rowAlignment(Value tensor) const {
  return target.unalignedAccess
             ? getElementTypeOrSelf(tensor).getIntOrFloatBitWidth() / 8
             : widestAccess;
}

Value KernelBuilder::loadHeads(Value tensor, Value first, Value second,
                               const Layout &layout, Type element) {
  int64_t alignment = rowAlignment(tensor);
  Value start = pointer(tensor, alignment);
  Value offsets = offsetOf(tensor, first, second);
  return load(start, i64(0), offsets, alignment, layout, element,
              cast<ShapedType>(tensor.getType()).getDimSize(2));
}

Value KernelBuilder::loadHeads(Value tensor, Value first, Value second,
                               const Layout &layout) {
  return resize(
      loadHeads(tensor, first, second, layout, getElementTypeOrSelf(tensor)),
      getF32Type());
}

} // namespace mlir::kvq::tile
