#include "OpFunctions.h"

#include "kvq/Conversion/KVQToLinalg/Passes.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Dialect/Tile/IR/Tile.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::kvq {

using ::kvq::bundle::Access;

Value readValue(ImplicitLocOpBuilder &b, Value buffer, Type type,
                bool writable) {
  return castStorage(
      b, type,
      bufferization::ToTensorOp::create(b, getStorageType(type), buffer,
                                        /*restrict=*/true, writable));
}

void writeValue(ImplicitLocOpBuilder &b, Value value, Value buffer) {
  bufferization::MaterializeInDestinationOp::create(
      b, TypeRange(), castStorage(b, getStorageType(value.getType()), value),
      buffer,
      /*restrict=*/false, /*writable=*/true);
}

static bool isCache(Value value) { return isa<CacheType>(value.getType()); }

/// Null if the op has none.
static Value cacheOf(Operation *op) {
  const OpOperand *found = findCacheOperand(op);
  return found ? found->get() : Value();
}

static MemRefType getDenseType(Type type) {
  auto storage = cast<ShapedType>(getStorageType(type));
  return MemRefType::get(storage.getShape(), storage.getElementType());
}

/// It admits every stride that a caller may choose.
static MemRefType getParameterType(Type type) {
  const MemRefType dense = getDenseType(type);
  SmallVector<int64_t> strides = dense.getStridesAndOffset().first;
  auto cache = dyn_cast<CacheType>(type);
  const bool hasDenseBlocks =
      cache && cache.getFormat().getLayout() == CacheLayout::SoA;
  std::fill_n(strides.begin(), hasDenseBlocks ? 1 : strides.size() - 1,
              ShapedType::kDynamic);
  return MemRefType::Builder(dense).setLayout(
      StridedLayoutAttr::get(type.getContext(), 0, strides));
}

OpFunctions::OpFunctions(ModuleOp module) : symbols(module) {
  SmallVector<Operation *> ops;
  DenseMap<Block *, int64_t> counts;
  for (auto function : module.getOps<func::FuncOp>())
    for (Operation &op : function.getOps())
      if (function.isPublic() && needsCode(&op)) {
        ops.push_back(&op);
        ++counts[op.getBlock()];
      }
  for (const OpGroup &group : groupEqualOps(ops)) {
    if (group.size() == 1 && counts[group.front()->getBlock()] == 1 &&
        !group.front()->hasAttr(tile::kernelsAttrName))
      continue;
    for (Operation *op : group)
      indices[op] = functions.size();
    functions.emplace_back();
  }
}

/// It takes the operands and then the results, but updates a cache in place.
func::FuncOp OpFunctions::getFunction(Operation *op) {
  const size_t index = indices.at(op);
  func::FuncOp &function = functions[index];
  if (function)
    return function;
  ImplicitLocOpBuilder b(op->getLoc(), op->getContext());
  function = func::FuncOp::create(
      b, (op->getName().getStringRef() + "." + Twine(index)).str(),
      b.getFunctionType({}, {}));
  function.setPrivate();
  function->setAttr("llvm.linkage",
                    b.getAttr<LLVM::LinkageAttr>(LLVM::Linkage::Internal));
  // LLVM's time grows faster than the size of a function.
  function->setAttr("passthrough", b.getStrArrayAttr({"noinline"}));
  Block *body = function.addEntryBlock();
  b.setInsertionPointToEnd(body);
  auto addBuffer = [&](Value value) {
    return body->addArgument(getParameterType(value.getType()), b.getLoc());
  };

  const bool writesCache = llvm::any_of(op->getResults(), isCache);
  SmallVector<Value> operands;
  Value cacheBuffer;
  for (const Value operand : op->getOperands()) {
    const Value buffer = addBuffer(operand);
    const bool isWritten = writesCache && isCache(operand);
    cacheBuffer = isWritten ? buffer : cacheBuffer;
    operands.push_back(readValue(b, buffer, operand.getType(), isWritten));
  }
  Operation *copy = b.clone(*op);
  copy->setOperands(operands);
  for (const Value result : copy->getResults())
    writeValue(b, result, writesCache ? cacheBuffer : addBuffer(result));
  func::ReturnOp::create(b);
  function.setFunctionType(b.getFunctionType(body->getArgumentTypes(), {}));
  symbols.insert(function);
  return function;
}

static Value copyToNewBuffer(ImplicitLocOpBuilder &b, Value value) {
  const MemRefType type = getDenseType(value.getType());
  value = castStorage(b, getStorageType(value.getType()), value);
  const Value buffer = memref::AllocOp::create(
      b, tensor::getMixedSizes(b, b.getLoc(), value), type.getElementType());
  writeValue(b, value, buffer);
  return buffer;
}

/// Only the leading extent of a result can be dynamic. It is that of `rows`.
static Value allocateResult(ImplicitLocOpBuilder &b, Type result, Value rows) {
  const MemRefType type = getDenseType(result);
  SmallVector<Value> extents;
  if (type.isDynamicDim(0))
    extents.push_back(memref::DimOp::create(b, rows, 0));
  return memref::AllocOp::create(b, type, extents);
}

DenseSet<unsigned> OpFunctions::replaceOps(func::FuncOp entry,
                                           const Signature &signature,
                                           ImplicitLocOpBuilder &b,
                                           ReadBuffer readBuffer) {
  auto isArgument = [&](Value value) {
    const std::optional<unsigned> tensor = signature.tensorOf(value);
    return tensor && signature.tensors[*tensor].access != Access::Write;
  };
  DenseSet<unsigned> written;
  llvm::MapVector<Value, Value> resultBuffers;
  SmallVector<Operation *> replaced;
  for (Operation &op : entry.front()) {
    // Only the caller's caches are sure to be updated in place.
    if (!indices.contains(&op) || (cacheOf(&op) && !isArgument(cacheOf(&op))))
      continue;
    b.setLoc(op.getLoc());
    b.setInsertionPoint(&op);
    SmallVector<Value> buffers;
    Value rows;
    for (const Value operand : op.getOperands()) {
      Value buffer = resultBuffers.lookup(operand);
      if (isArgument(operand))
        buffer = readBuffer(*signature.tensorOf(operand), operand.getType());
      buffers.push_back(buffer ? buffer : copyToNewBuffer(b, operand));
      rows = rows || isCache(operand) ? rows : buffers.back();
    }
    for (const Value result : op.getResults()) {
      const std::optional<unsigned> tensor = signature.tensorOf(result);
      if (tensor)
        written.insert(*tensor);
      if (isCache(result))
        continue;
      buffers.push_back(tensor ? readBuffer(*tensor, result.getType())
                               : allocateResult(b, result.getType(), rows));
      resultBuffers[result] = buffers.back();
    }
    func::FuncOp function = getFunction(&op);
    for (auto [buffer, type] :
         llvm::zip_equal(buffers, function.getArgumentTypes()))
      buffer = b.createOrFold<memref::CastOp>(type, buffer);
    func::CallOp::create(b, function, buffers);
    replaced.push_back(&op);
  }

  // Not before, as the signature refers to their results.
  for (Operation *op : replaced) {
    b.setInsertionPoint(op);
    for (Value result : op->getResults())
      result.replaceAllUsesWith(isCache(result)
                                    ? cacheOf(op)
                                    : readValue(b, resultBuffers[result],
                                                result.getType(),
                                                /*writable=*/false));
    indices.erase(op);
    op->erase();
  }
  return written;
}

} // namespace mlir::kvq
