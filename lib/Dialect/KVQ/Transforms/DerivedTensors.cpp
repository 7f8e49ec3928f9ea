// The tensors of a signature that its caller does not supply.

#include "SignatureAnalysis.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Support/Limits.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/IR/Matchers.h"

namespace mlir::kvq {

using ::kvq::bundle::Access;
using ::kvq::bundle::Tensor;

LogicalResult SignatureAnalysis::addView(unsigned index, const View &view,
                                         Location loc) {
  Tensor &tensor = signature.tensors[index];
  const Tensor &base = signature.tensors[*signature.tensorOf(view.base)];
  const ::kvq::bundle::View described{base.name, view.offsets, view.dimensions,
                                      view.steps};
  if (tensor.dtype != base.dtype || !liesWithin(described, tensor, base))
    return emitError(loc) << "expected a part of '" << base.name
                          << "', but got one that reaches beyond it";
  tensor.origin = described;
  return success();
}

/// To its caller, a stack of caches is one cache.
LogicalResult SignatureAnalysis::describeStacks() {
  for (const BlockArgument argument : function.getArguments()) {
    const unsigned index = argument.getArgNumber();
    if (!function.getArgAttr(index, KVQDialect::viewAttribute))
      continue;
    const std::optional<View> view = readView(argument);
    if (!view || !view->base.use_empty())
      return emitError(argument.getLoc())
             << "expected kvq.view to describe a part of an earlier argument "
                "that no op uses";
    if (failed(addView(index, *view, argument.getLoc())))
      return failure();
    const Tensor &part = signature.tensors[index];
    Tensor &stack = signature.tensors[*signature.tensorOf(view->base)];
    if (part.access != Access::Read)
      stack.access = part.access;
    if (!part.cache)
      continue;
    if (stack.cache && stack.cache->format != part.cache->format)
      return emitError(argument.getLoc())
             << "expected every cache in '" << stack.name << "' to have "
             << stack.cache->format << ", but got " << part.cache->format;
    stack.cache = part.cache;
    stack.indices.emplace();
  }
  return success();
}

/// The last op with code that reads `value`, or a view of it.
static Operation *findLastReader(Value value) {
  Operation *last = value.getDefiningOp();
  for (Operation *user : value.getUsers()) {
    Operation *reader = last->getBlock()->findAncestorOpInBlock(*user);
    if (!needsCode(reader) && reader->getNumResults() == 1 &&
        isa<TensorType>(reader->getResult(0).getType()))
      reader = findLastReader(reader->getResult(0));
    if (last->isBeforeInBlock(reader))
      last = reader;
  }
  return last;
}

/// Values of one type share a tensor, unless their lives overlap.
LogicalResult SignatureAnalysis::addTemporary(Value value) {
  if (failed(addTensor(value, {}, "temporary", Access::Write, value.getLoc())))
    return failure();
  Tensor &added = signature.tensors.back();
  added.origin = ::kvq::bundle::Temporary();
  for (auto [index, reader] : lastReaders) {
    const Tensor &other = signature.tensors[index];
    if (other.dtype == added.dtype && other.shape == added.shape &&
        reader->isBeforeInBlock(value.getDefiningOp())) {
      tensorNames.erase(added.name);
      signature.tensors.pop_back();
      signature.indices[value] = index;
      break;
    }
  }
  lastReaders[signature.indices[value]] = findLastReader(value);
  return success();
}

/// Nothing unless `value` is a constant whose elements are at hand.
static std::optional<std::vector<uint8_t>> findConstantBytes(Value value) {
  Attribute elements;
  if (!matchPattern(value, m_Constant(&elements)))
    return std::nullopt;
  ArrayRef<char> data;
  int64_t repeats = 1;
  if (auto dense = dyn_cast<DenseIntOrFPElementsAttr>(elements)) {
    data = dense.getRawData();
    repeats = dense.isSplat() ? dense.getNumElements() : 1;
  } else if (auto resource = dyn_cast<DenseResourceElementsAttr>(elements)) {
    data = resource.getData();
  }
  if (data.empty() || repeats > limits::constantBytes / std::ssize(data))
    return std::nullopt;
  std::vector<uint8_t> bytes;
  while (repeats-- > 0)
    llvm::append_range(bytes, data);
  return bytes;
}

/// Leaves out a value that no kernel computes.
LogicalResult SignatureAnalysis::place(Value value, bool withTemporaries) {
  Operation *op = value.getDefiningOp();
  if (signature.tensorOf(value) || isa<CacheType>(value.getType()))
    return success();
  if (needsCode(op))
    return withTemporaries ? addTemporary(value) : success();
  auto add = [&](StringRef role) {
    return addTensor(value, {}, role, Access::Read, value.getLoc());
  };
  if (auto bytes = findConstantBytes(value)) {
    if (failed(add("constant")))
      return failure();
    signature.tensors.back().origin = ::kvq::bundle::Constant{*bytes};
    return success();
  }
  if (!isa<RankedTensorType>(value.getType()))
    return success();
  const View view = traceView(value);
  if (view.base == value)
    return success();
  if (failed(place(view.base, withTemporaries)))
    return failure();
  // A cache changes while its view is in use.
  const std::optional<unsigned> base = signature.tensorOf(view.base);
  if (!base || caches.contains(*base))
    return success();
  if (failed(add(signature.tensors[*base].name + "_part")))
    return failure();
  return addView(signature.tensors.size() - 1, view, value.getLoc());
}

LogicalResult SignatureAnalysis::placeInputs(bool withTemporaries) {
  for (Operation &op : function.getOps()) {
    if (!needsCode(&op))
      continue;
    SmallVector<Value> values = listInputs(&op);
    // In the order of their births, for which their lives are compared.
    for (const Value result : op.getResults())
      if (!result.use_empty())
        values.push_back(result);
    for (const Value value : values)
      if (failed(place(value, withTemporaries)))
        return failure();
  }
  return success();
}

} // namespace mlir::kvq
