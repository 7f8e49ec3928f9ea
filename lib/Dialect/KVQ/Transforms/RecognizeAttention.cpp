// --kvq-recognize-attention

#include "DenseAttention.h"
#include "kvq/Dialect/KVQ/IR/Presets.h"
#include "kvq/Dialect/KVQ/Transforms/Call.h"
#include "kvq/Dialect/KVQ/Transforms/Passes.h"
#include "kvq/Support/ArithBuilder.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::kvq {
#define GEN_PASS_DEF_RECOGNIZEATTENTIONPASS
#include "kvq/Dialect/KVQ/Transforms/Passes.h.inc"

namespace {
/// Sequence s has the blocks from s · `width` on, in order.
class PagedRewriter : public ArithBuilder {
public:
  PagedRewriter(const DenseAttention &dense, CacheType type)
      : ArithBuilder(dense.op->getLoc(), dense.op), dense(dense), type(type),
        batch(dense.sequence.extent), rows(dense.row.extent),
        width(llvm::divideCeil(dense.position.extent, type.getBlockSize())) {}

  LogicalResult run();

private:
  Value reshape(Value tensor, ArrayRef<int64_t> shape);
  /// Trades the two middle dimensions of `tensor`, which is read as `shape`.
  Value swapMiddle(Value tensor, std::array<int64_t, 4> shape);
  /// From a row for each sequence, head and query, to kvq's order.
  Value toRows(Value tensor, int64_t heads, int64_t channels);
  /// `body` gets the i64 indices, and the element of `input` at `subscripts`.
  Value generate(ArrayRef<int64_t> shape, Type element, Value input,
                 ArrayRef<AffineExpr> subscripts,
                 function_ref<Value(ValueRange, Value)> body);

  Value findSlots();
  Value findBias();
  Value findLengths(Value bias);
  FailureOr<Value> call(Call described, Type result,
                        ArrayRef<std::pair<StringRef, Value>> inputs);
  void replaceCaches(Value cache, Value updated);

  const DenseAttention &dense;
  CacheType type;
  int64_t batch, rows, width;
};
} // namespace

Value PagedRewriter::reshape(Value tensor, ArrayRef<int64_t> shape) {
  auto whole = [](int64_t rank) {
    return SmallVector<ReassociationIndices>(
        rank == 0 ? 0 : 1, llvm::to_vector<2>(llvm::seq(rank)));
  };
  auto from = cast<RankedTensorType>(tensor.getType());
  if (from.getRank() > 1)
    tensor =
        tensor::CollapseShapeOp::create(*this, tensor, whole(from.getRank()));
  if (from.getRank() != 0 && shape.size() == 1)
    return tensor;
  return tensor::ExpandShapeOp::create(
      *this, from.clone(shape), tensor,
      whole(from.getRank() == 0 ? 0 : std::ssize(shape)));
}

Value PagedRewriter::swapMiddle(Value tensor, std::array<int64_t, 4> shape) {
  tensor = reshape(tensor, shape);
  std::swap(shape[1], shape[2]);
  const Value empty =
      tensor::EmptyOp::create(*this, shape, getElementTypeOrSelf(tensor));
  return linalg::TransposeOp::create(*this, tensor, empty,
                                     ArrayRef<int64_t>{0, 2, 1, 3})
      .getResult()[0];
}

Value PagedRewriter::toRows(Value tensor, int64_t heads, int64_t channels) {
  return reshape(swapMiddle(tensor, {batch, heads, rows, channels}),
                 {batch * rows, heads, channels});
}

Value PagedRewriter::generate(ArrayRef<int64_t> shape, Type element,
                              Value input, ArrayRef<AffineExpr> subscripts,
                              function_ref<Value(ValueRange, Value)> body) {
  const Value empty = tensor::EmptyOp::create(*this, shape, element);
  SmallVector<AffineMap> maps{getMultiDimIdentityMap(shape.size())};
  if (input)
    maps.insert(maps.begin(),
                AffineMap::get(shape.size(), 0, subscripts, getContext()));
  auto build = [&](OpBuilder &, Location, ValueRange elements) {
    SmallVector<Value> indices;
    for (const size_t loop : llvm::seq(shape.size()))
      indices.push_back(arith::IndexCastOp::create(
          *this, getI64Type(), linalg::IndexOp::create(*this, loop)));
    linalg::YieldOp::create(*this, resize(body(indices, elements[0]), element));
  };
  return linalg::GenericOp::create(
             *this, empty.getType(), input ? ValueRange(input) : ValueRange(),
             empty, maps,
             SmallVector<utils::IteratorType>(shape.size(),
                                              utils::IteratorType::parallel),
             build)
      .getResult(0);
}

/// A position outside the dense cache gets a slot past the paged one.
Value PagedRewriter::findSlots() {
  const int64_t each = width * type.getBlockSize();
  auto slotOf = [&](ValueRange i, Value position) {
    position = toI64(position);
    const Value isInside = less(position, dense.position.extent);
    return select(isInside, add(mul(i[0], each), position), batch * each);
  };
  const Value positions = reshape(dense.keys.positions, rows);
  return reshape(generate({batch, rows}, getI64Type(), positions,
                          getAffineDimExpr(1), slotOf),
                 batch * rows);
}

/// `[batch, rows, heads, positions]`, with one head if the mask has no more.
Value PagedRewriter::findBias() {
  SmallVector<Digit> loops{dense.sequence, dense.row, dense.kvHead,
                           dense.member, dense.position};
  bool hasHeads = false;
  SmallVector<AffineExpr> subscripts;
  for (const Subscript &subscript : dense.mask.subscripts) {
    AffineExpr index = getAffineConstantExpr(0);
    for (const Digit digit : subscript) {
      index = index * digit.extent +
              getAffineDimExpr(llvm::find(loops, digit) - loops.begin());
      hasHeads |= digit == dense.kvHead || digit == dense.member;
    }
    subscripts.push_back(index);
  }
  auto shape = llvm::map_to_vector(loops, std::mem_fn(&Digit::extent));
  if (!hasHeads)
    shape[2] = shape[3] = 1;
  auto biasOf = [&](ValueRange, Value element) {
    return element.getType().isInteger(1) ? select(element, f32(0), -INFINITY)
                                          : element;
  };
  return reshape(
      generate(shape, getF32Type(), dense.mask.tensor, subscripts, biasOf),
      {batch, rows, shape[2] * shape[3], shape[4]});
}

/// Up to the last position that the mask shows, so that the empty end of a
/// cache is not read. No query row may come before the sequence's start.
Value PagedRewriter::findLengths(Value bias) {
  const Value least = generate(batch, getI32Type(), {}, {}, [&](auto...) {
    return i32(bias ? rows : dense.position.extent);
  });
  if (!bias)
    return least;
  auto extend = [&](OpBuilder &, Location, ValueRange x) {
    const Value position = arith::IndexCastOp::create(
        *this, getI32Type(), linalg::IndexOp::create(*this, 3));
    const Value end = max(x[1], add(position, 1));
    linalg::YieldOp::create(*this, select(equal(x[0], -INFINITY), x[1], end));
  };
  SmallVector<utils::IteratorType> loops(4, utils::IteratorType::reduction);
  loops.front() = utils::IteratorType::parallel;
  const AffineMap all = getMultiDimIdentityMap(4);
  return linalg::GenericOp::create(*this, least.getType(), bias, least,
                                   ArrayRef{all, all.getMajorSubMap(1)}, loops,
                                   extend)
      .getResult(0);
}

FailureOr<Value>
PagedRewriter::call(Call described, Type result,
                    ArrayRef<std::pair<StringRef, Value>> inputs) {
  SmallVector<Value> operands;
  for (auto [name, value] : inputs)
    if (value) {
      described.inputs.push_back({name.str(), value.getType()});
      operands.push_back(value);
    }
  described.results = {{"output", result}};
  described.format = type.getFormat();
  const FailureOr<ValueRange> results = buildCall(*this, described, operands);
  return failed(results) ? FailureOr<Value>() : results->front();
}

/// The keys' argument and result become the paged cache, and the values' go.
void PagedRewriter::replaceCaches(Value cache, Value updated) {
  auto function = cast<func::FuncOp>(dense.op->getParentOp());
  Operation *returnOp = *llvm::find_if(dense.keys.scatter->getUsers(),
                                       llvm::IsaPred<func::ReturnOp>);
  returnOp->setOperand(dense.keys.result, updated);
  returnOp->eraseOperand(dense.values.result);
  std::array reads{dense.op->getOperand(1), dense.op->getOperand(2)};
  dense.op->erase();
  for (Value read : reads)
    while (read) {
      Operation *dead = read.getDefiningOp();
      read = findRearranged(read);
      dead->erase();
    }
  BlockArgument argument = dense.keys.argument;
  argument.setType(cache.getType());
  cache.replaceAllUsesWith(argument);
  cache.getDefiningOp()->erase();

  SmallVector<Type> results(function.getResultTypes());
  results[dense.keys.result] = updated.getType();
  function.setType(
      getFunctionType(function.front().getArgumentTypes(), results));
  std::ignore = function.eraseArgument(dense.values.argument.getArgNumber());
  std::ignore = function.eraseResult(dense.values.result);
}

LogicalResult PagedRewriter::run() {
  const int64_t kvHeads = dense.kvHead.extent;
  const int64_t heads = kvHeads * dense.member.extent;
  SmallVector<int64_t> shape(type.getStorageType().getShape());
  shape[0] = batch * width;
  const auto storage = RankedTensorType::get(shape, getI8Type());
  // It stands for the argument, until that has its new type.
  const Value cache = tensor::EmptyOp::create(*this, storage, ValueRange());
  const FailureOr<Value> updated = call(
      {.op = "store"}, storage,
      {{"cache", cache},
       {"key", toRows(dense.keys.rows, kvHeads, dense.keys.channels)},
       {"value", toRows(dense.values.rows, kvHeads, dense.values.channels)},
       {"slot_mapping", findSlots()}});
  if (failed(updated))
    return failure();

  // Every row sees every position, and the mask alone hides some.
  Call attention{.op = "paged_attention", .scale = dense.scale};
  Value starts;
  if (rows > 1) {
    attention.maxQueryLength = rows;
    attention.lookahead = rows - 1;
    starts = generate(batch + 1, getI32Type(), {}, {},
                      [&](ValueRange i, Value) { return mul(i[0], rows); });
  }
  Value bias = dense.mask.tensor ? findBias() : Value();
  const Value lengths = findLengths(bias);
  if (bias) {
    const ArrayRef<int64_t> shape = cast<ShapedType>(bias.getType()).getShape();
    bias = reshape(bias, {batch * rows, shape[2], shape[3]});
  }
  const Value table =
      generate({batch, width}, getI32Type(), {}, {}, [&](ValueRange i, Value) {
        return add(mul(i[0], width), i[1]);
      });
  Value result = dense.op->getResult(0);
  auto resultType = cast<RankedTensorType>(result.getType());
  const FailureOr<Value> output = call(
      attention, resultType.clone({batch * rows, heads, dense.values.channels}),
      {{"query", toRows(dense.query, heads, dense.keys.channels)},
       {"cache", *updated},
       {"block_table", table},
       {"seq_lens", lengths},
       {"query_start_loc", starts},
       {"bias", bias}});
  if (failed(output))
    return failure();
  result.replaceAllUsesWith(
      reshape(swapMiddle(*output, {batch, rows, heads, dense.values.channels}),
              resultType.getShape()));
  replaceCaches(cache, *updated);
  return success();
}

static LogicalResult rewrite(Operation *op, int64_t blockSize) {
  llvm::Expected<DenseAttention> dense = DenseAttention::match(op);
  if (!dense) {
    emitWarning(op->getLoc()) << "this attention keeps its dense cache: "
                              << toString(dense.takeError());
    return success();
  }
  auto report = [&] { return emitError(op->getLoc()); };
  const FailureOr<FormatFields> fields = getPreset(
      report, op->getContext(),
      getElementTypeOrSelf(dense->query).isF16() ? "f16" : "bf16", {});
  const auto type = CacheType::getChecked(
      report, op->getContext(), FormatAttr::get(op->getContext(), *fields),
      blockSize, dense->kvHead.extent, dense->keys.channels,
      std::optional(dense->values.channels));
  return type ? PagedRewriter(*dense, type).run() : failure();
}

namespace {
struct RecognizeAttentionPass
    : impl::RecognizeAttentionPassBase<RecognizeAttentionPass> {
  using Base::Base;

  void runOnOperation() override {
    SmallVector<Operation *> ops;
    getOperation().walk([&](Operation *op) {
      if (DenseAttention::isAttention(op))
        ops.push_back(op);
    });
    for (Operation *op : ops) {
      auto function = dyn_cast<func::FuncOp>(op->getParentOp());
      if (function &&
          (!function.isPublic() || !function.getBody().hasOneBlock()))
        emitWarning(op->getLoc())
            << "this attention keeps its dense cache: expected a public "
               "function of one block (--inline removes calls)";
      else if (failed(rewrite(op, blockSize)))
        return signalPassFailure();
    }
  }
};
} // namespace

} // namespace mlir::kvq
