#include "Dispatch.h"

#include "IndexChecks.h"
#include "kvq/Conversion/KVQToLinalg/Passes.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Support/Limits.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <numeric>

namespace mlir::kvq::iree {

using Kind = bundle::Argument::Kind;
using Predicate = arith::CmpIPredicate;

/// IREE's default for --iree-stream-resource-min-offset-alignment.
constexpr int64_t bufferAlignment = 64;

/// What the dense byte stride of `dimension` is a multiple of.
static int64_t getStaticStrideFactor(Type type, int64_t dimension) {
  auto tensor = cast<ShapedType>(type);
  int64_t bytes = llvm::divideCeil(tensor.getElementTypeBitWidth(), 8);
  for (const int64_t extent : tensor.getShape().drop_front(dimension + 1))
    bytes *= ShapedType::isStatic(extent) ? extent : 1;
  return bytes;
}

static bool isStorageCast(Operation *op) {
  return isa_and_present<UnrealizedConversionCastOp>(op) &&
         op->getNumOperands() == 1 && op->getNumResults() == 1 &&
         getStorageType(op->getOperand(0).getType()) ==
             getStorageType(op->getResult(0).getType());
}

/// What the address of `tensor` is a multiple of. IREE aligns its buffers, but
/// passes a contiguous slice as a pointer into its source.
static int64_t getKnownAlignment(Value tensor) {
  Operation *op = tensor.getDefiningOp();
  if (isa_and_present<tensor::BitcastOp, tensor::CastOp, tensor::ReshapeOp,
                      tensor::CollapseShapeOp, tensor::ExpandShapeOp,
                      ViewAsCacheOp, ViewAsBytesOp>(op) ||
      isStorageCast(op))
    return getKnownAlignment(op->getOperand(0));
  auto slice = dyn_cast_if_present<tensor::ExtractSliceOp>(op);
  if (!slice)
    return bufferAlignment;
  int64_t alignment = getKnownAlignment(slice.getSource());
  for (auto [dimension, offset] : llvm::enumerate(slice.getMixedOffsets()))
    alignment = std::gcd(
        alignment, getConstantIntValue(offset).value_or(1) *
                       getStaticStrideFactor(slice.getSourceType(), dimension));
  return alignment;
}

namespace {

class Dispatcher {
public:
  Dispatcher(Operation *op, const bundle::Entry &entry)
      : op(op), entry(entry), b(op->getLoc(), op) {}

  LogicalResult run(StringAttr executable, bool onHost);

private:
  void bindTensors();
  void checkSpans(const bundle::Tensor &cache, const bundle::PagedRead &read);
  void checkExtents();
  LogicalResult checkAlignment();
  void dispatch(StringAttr executable, const bundle::Launch &launch);

  template <typename Op, typename... Arguments>
  Value make(Arguments... arguments) {
    return b.createOrFold<Op>(arguments...);
  }
  Value index(int64_t value) { return make<arith::ConstantIndexOp>(value); }
  void require(Predicate predicate, Value lhs, Value rhs,
               const Twine &expected);
  Value getExtent(const bundle::Extent &extent);
  Value getScalar(const bundle::Argument &argument);
  Value evaluate(const bundle::Formula &formula);
  SmallVector<Value> getGrid(const bundle::Launch &launch);

  Operation *op;
  const bundle::Entry &entry;
  ImplicitLocOpBuilder b;
  /// In the order of `tensorIndexOf`.
  SmallVector<Buffer> buffers;
  SmallVector<size_t> resultBuffers;
  llvm::StringMap<Value> namedExtents;
  /// Each index that has been checked, as an i32.
  DenseMap<Value, Value> scalars;
};

} // namespace

void Dispatcher::require(Predicate predicate, Value lhs, Value rhs,
                         const Twine &expected) {
  iree::require(b, op, make<arith::CmpIOp>(predicate, lhs, rhs), expected);
}

Value Dispatcher::getExtent(const bundle::Extent &extent) {
  if (const auto *name = std::get_if<std::string>(&extent))
    return namedExtents.at(*name);
  return index(std::get<int64_t>(extent));
}

Value Dispatcher::evaluate(const bundle::Formula &formula) {
  Value sum = index(formula.constant + formula.divisor - 1);
  for (const auto &[name, factor] : formula.factors)
    sum = make<arith::AddIOp>(
        sum, make<arith::MulIOp>(namedExtents.at(name), index(factor)));
  return make<arith::DivUIOp>(make<arith::MaxSIOp>(sum, index(0)),
                              index(formula.divisor));
}

void Dispatcher::bindTensors() {
  for (auto [operand, tensor] : llvm::zip(listInputs(op), entry.tensors)) {
    Buffer &buffer = buffers.emplace_back();
    buffer.value = castStorage(b, getStorageType(operand.getType()), operand);
    for (auto [dimension, extent] : llvm::enumerate(tensor.shape)) {
      const auto *name = std::get_if<std::string>(&extent);
      if (!name)
        continue;
      const Value actual = make<tensor::DimOp>(buffer.value, index(dimension));
      buffer.extents.push_back(actual);
      const Value first = namedExtents.try_emplace(*name, actual).first->second;
      require(Predicate::eq, actual, first,
              "dimension " + Twine(dimension) + " of '" + tensor.name +
                  "' to be the " + *name + " of the other operands");
    }
  }

  auto addEmpty = [&](Type type, ArrayRef<Value> extents) {
    buffers.push_back(
        {allocate(b, type, extents), SmallVector<Value>(extents)});
  };
  for (const Type type : op->getResultTypes()) {
    if (isa<CacheType>(type)) {
      resultBuffers.push_back(llvm::find(op->getOperandTypes(), type) -
                              op->getOperandTypes().begin());
      continue;
    }
    resultBuffers.push_back(buffers.size());
    SmallVector<Value> extents;
    for (const bundle::Extent &extent : entry.tensors[buffers.size()].shape)
      if (std::holds_alternative<std::string>(extent))
        extents.push_back(getExtent(extent));
    addEmpty(getStorageType(type), extents);
  }
  addEmpty(RankedTensorType::get(ShapedType::kDynamic, b.getI8Type()),
           evaluate(entry.scratchBytes));
}

void Dispatcher::checkSpans(const bundle::Tensor &cache,
                            const bundle::PagedRead &read) {
  const auto &table =
      std::ranges::find(entry.tensors, read.blockTable, &bundle::Tensor::name)
          ->shape;
  Value tokens =
      make<arith::MulIOp>(getExtent(table[1]), getExtent(cache.shape[1]));
  require(Predicate::ule, tokens, index(limits::sequence),
          "the rows of '" + read.blockTable + "' to span at most " +
              Twine(limits::sequence) + " tokens");
  const Value rows = getExtent(read.queryRows.value_or(int64_t{0}));
  if (read.rawChunk)
    tokens = make<arith::AddIOp>(tokens, rows);
  const Value segments = make<arith::AddIOp>(
      getExtent(table[0]),
      make<arith::DivUIOp>(rows, index(limits::segmentRows)));
  require(Predicate::ule, make<arith::MulIOp>(segments, tokens),
          index(limits::attendedTokens),
          "all segments together to span at most " +
              Twine(limits::attendedTokens) + " tokens");
}

void Dispatcher::checkExtents() {
  for (const bundle::Tensor &tensor : entry.tensors) {
    // Kernels may redirect an index that is out of range to a block that
    // exists.
    if (tensor.cache)
      require(Predicate::ne, getExtent(tensor.shape[0]), index(0),
              "'" + tensor.name + "' to have at least one block");
    if (tensor.indices)
      for (const bundle::PagedRead &read : tensor.indices->pagedReads)
        checkSpans(tensor, read);
    if (tensor.queryStarts)
      require(Predicate::eq, getExtent(tensor.shape[0]),
              make<arith::AddIOp>(getExtent(tensor.queryStarts->sequences),
                                  index(1)),
              "'" + tensor.name + "' to have batch + 1 elements");
  }
}

LogicalResult Dispatcher::checkAlignment() {
  auto check = [&](const Twine &what, int64_t needed, int64_t known) {
    if (known % needed == 0)
      return success();
    return LogicalResult(op->emitOpError()
                         << "expected " << what << " to be a multiple of "
                         << needed << " bytes, but got a multiple of "
                         << std::gcd(known, needed));
  };
  for (auto [tensor, buffer] : llvm::zip(entry.tensors, buffers))
    if (failed(check("the address of '" + tensor.name + "'", tensor.alignment,
                     getKnownAlignment(buffer.value))))
      return failure();
  for (const bundle::Launch &launch : entry.launches) {
    for (const bundle::Argument &argument : launch.arguments) {
      if (argument.kind != Kind::ByteStride)
        continue;
      const size_t position = tensorIndexOf(entry, argument);
      const bundle::Tensor &tensor = entry.tensors[position];
      if (failed(check("the stride of '" + tensor.name + "' in dimension " +
                           Twine(argument.dimension),
                       argument.dimension == 0
                           ? tensor.alignment
                           : tensor.innerAlignment.value_or(tensor.alignment),
                       getStaticStrideFactor(buffers[position].value.getType(),
                                             argument.dimension))))
        return failure();
    }
  }
  return check("the address of the scratch", entry.scratchAlignment,
               bufferAlignment);
}

Value Dispatcher::getScalar(const bundle::Argument &argument) {
  const size_t position = tensorIndexOf(entry, argument);
  const ArrayRef<bundle::Extent> shape = entry.tensors[position].shape;
  Value scalar = getExtent(shape[argument.dimension]);
  if (argument.kind == Kind::ByteStride) {
    scalar = index(getStaticStrideFactor(buffers[position].value.getType(),
                                         shape.size() - 1));
    for (const bundle::Extent &inner : shape.drop_front(argument.dimension + 1))
      scalar = make<arith::MulIOp>(scalar, getExtent(inner));
  }
  Value &narrowed = scalars[scalar];
  if (!narrowed) {
    require(Predicate::ule, scalar,
            index(argument.kind == Kind::ByteStride ? limits::byteStride
                                                    : limits::extent),
            "the extents and byte strides of '" + argument.tensor +
                "' to fit in 32 bits");
    narrowed = make<arith::IndexCastUIOp>(b.getI32Type(), scalar);
  }
  return narrowed;
}

SmallVector<Value> Dispatcher::getGrid(const bundle::Launch &launch) {
  SmallVector<Value> grid;
  Value isLaunched = index(1);
  for (auto [formula, size] : llvm::zip_equal(launch.grid, launch.workgroup)) {
    grid.push_back(evaluate(formula));
    require(Predicate::ule, grid.back(), index(limits::workItems / size),
            "the work-items of " + launch.kernel + " to fit in 32 bits");
    isLaunched = make<arith::MinUIOp>(isLaunched, grid.back());
  }
  // IREE skips a dispatch only if all three counts are zero.
  for (Value &count : grid)
    count = make<arith::MulIOp>(count, isLaunched);
  return grid;
}

void Dispatcher::dispatch(StringAttr executable, const bundle::Launch &launch) {
  DispatchBuilder builder;
  for (const bundle::Argument &argument : launch.arguments) {
    if (!isBinding(argument))
      builder.addScalar(getScalar(argument));
    else if (isWritable(entry, argument))
      builder.addWritten(buffers[tensorIndexOf(entry, argument)]);
    else
      builder.addInput(buffers[tensorIndexOf(entry, argument)]);
  }
  builder.create(b, executable, launch.kernel, getGrid(launch));
}

LogicalResult Dispatcher::run(StringAttr executable, bool onHost) {
  bindTensors();
  checkExtents();
  if (failed(checkAlignment()))
    return failure();
  if (onHost)
    checkIndices(b, op, buffers, executable);
  for (const bundle::Launch &launch : entry.launches)
    dispatch(executable, launch);
  for (auto [result, position] :
       llvm::zip_equal(op->getResults(), resultBuffers))
    result.replaceAllUsesWith(
        castStorage(b, result.getType(), buffers[position].value));
  const SmallVector<Value> fused =
      llvm::filter_to_vector(op->getOperands(), MapRowsOp::fusedInto);
  op->erase();
  for (const Value rows : fused)
    rows.getDefiningOp()->erase();
  return success();
}

LogicalResult replaceWithDispatches(Operation *op, StringAttr executable,
                                    const bundle::Entry &entry, bool onHost) {
  return Dispatcher(op, entry).run(executable, onHost);
}

} // namespace mlir::kvq::iree
