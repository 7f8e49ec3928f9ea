// --kvq-fuse-rows

#include "RowTracer.h"
#include "Views.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Dialect/KVQ/Transforms/Passes.h"
#include "kvq/Dialect/Tile/IR/Tile.h"
#include "kvq/Support/Limits.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Transforms/CSE.h"

namespace mlir::kvq {

#define GEN_PASS_DEF_FUSEROWSPASS
#include "kvq/Dialect/KVQ/Transforms/Passes.h.inc"

using Rows = TypedValue<RankedTensorType>;

/// Groups each extent of 1 in `longer` with a neighbour that `type` keeps.
static SmallVector<ReassociationIndices> groupUnits(RankedTensorType longer) {
  SmallVector<ReassociationIndices> groups(longer.getRank() > 0 ? 1 : 0);
  bool hasLong = false;
  for (auto [d, extent] : llvm::enumerate(longer.getShape())) {
    if (extent != 1 && std::exchange(hasLong, true))
      groups.emplace_back();
    groups.back().push_back(d);
  }
  return groups;
}

/// `tensor` with the extents of 1 that `shape` has, and no others.
static Value withShape(ImplicitLocOpBuilder &b, Value tensor,
                       ArrayRef<int64_t> shape) {
  const auto given = cast<RankedTensorType>(tensor.getType());
  const RankedTensorType wanted = given.clone(shape);
  const RankedTensorType least = RowTracer::withoutUnitExtents(tensor);
  if (given == wanted)
    return tensor;
  if (given.getRank() == 0)
    return tensor::ExpandShapeOp::create(b, wanted, tensor, groupUnits(given));
  if (given != least)
    tensor = tensor::CollapseShapeOp::create(b, tensor, groupUnits(given));
  if (wanted != least)
    tensor =
        tensor::ExpandShapeOp::create(b, wanted, tensor, groupUnits(wanted));
  return tensor;
}

static Value withTokensOf(ImplicitLocOpBuilder &b, Value tensor, Rows rows) {
  auto [tokens, dimension] = findExtentSource(rows, 0);
  if (dimension >= 0)
    tokens = tensor::DimOp::create(b, tokens, dimension);
  SmallVector<OpFoldResult> sizes =
      getAsIndexOpFoldResult(b.getContext(), rows.getType().getShape());
  sizes.front() = tokens;
  return tensor::ExtractSliceOp::create(
      b, tensor, SmallVector<OpFoldResult>(3, b.getIndexAttr(0)), sizes,
      SmallVector<OpFoldResult>(3, b.getIndexAttr(1)));
}

/// The earliest tensor that can be the input of a map to `rows`, or null. One
/// of their element type is better, as only then can the map be fused.
static Value chooseInput(Rows rows, DominanceInfo &dominance) {
  Value best;
  auto isSameType = [&](Value tensor) {
    return getElementTypeOrSelf(tensor) == rows.getType().getElementType();
  };
  auto isEarlier = [&](Value one, Value other) {
    return other.getDefiningOp() &&
           dominance.properlyDominates(one, other.getDefiningOp());
  };
  // What only reshapes the rows leaves nothing to map.
  DenseSet<Value> reshaped{rows};
  for (Value each = rows;
       isa_and_present<tensor::CollapseShapeOp, tensor::ExpandShapeOp,
                       tensor::ReshapeOp, linalg::TransposeOp>(
           each.getDefiningOp());)
    reshaped.insert(each = each.getDefiningOp()->getOperand(0));
  for (const Value each : RowTracer(rows, nullptr).possibleInputs)
    if (!reshaped.contains(each) &&
        (!best ||
         (isSameType(each) != isSameType(best) ? isSameType(each)
                                               : isEarlier(each, best))))
      best = each;
  return best;
}

/// Erases the ops that only served to compute `value`.
static void eraseUnused(Value value) {
  SetVector<Operation *> pending;
  pending.insert(value.getDefiningOp());
  while (!pending.empty()) {
    Operation *op = pending.pop_back_val();
    if (!isOpTriviallyDead(op))
      continue;
    op->walk([&](Operation *inner) {
      for (const Value operand : inner->getOperands())
        if (Operation *source = operand.getDefiningOp();
            source && !op->isAncestor(source) && !needsCode(source))
          pending.insert(source);
    });
    op->erase();
  }
}

static void replaceWithMap(Rows rows, DominanceInfo &dominance) {
  const Value input = chooseInput(rows, dominance);
  if (!input)
    return;
  RowTracer traced(rows, input);
  // Their number of tokens must be known without them.
  if (traced.mayDropTokens && rows.getType().isDynamicDim(0) &&
      findExtentSource(rows, 0).first == rows)
    return;
  ImplicitLocOpBuilder b(rows.getLoc(), rows.getContext());
  b.setInsertionPointAfterValue(rows);
  Value shaped = withShape(b, input, rows.getType().getShape());
  if (traced.mayDropTokens && rows.getType().isDynamicDim(0))
    shaped = withTokensOf(b, shaped, rows);
  const auto captures = llvm::map_to_vector(traced.captures, [&](Value each) {
    return each == input
               ? shaped
               : withShape(b, each, traced.typeAsCapture(each).getShape());
  });
  auto map = MapRowsOp::create(b, rows.getType(), shaped, captures);
  map.getBody().push_back(traced.body.release());
  IRRewriter rewriter(b);
  eliminateCommonSubExpressions(rewriter, dominance, map);
  for (Operation &op :
       llvm::make_early_inc_range(llvm::reverse(map.getBody().front())))
    if (isOpTriviallyDead(&op))
      op.erase();

  // A type or a divisor that no region takes leaves the ops as they are.
  const ScopedDiagnosticHandler silence(b.getContext(), [](Diagnostic &) {});
  if (failed(verify(map)))
    return map.erase();
  rows.replaceAllUsesWith(map);
  eraseUnused(rows);
}

static bool areRows(Value value) {
  const auto type = dyn_cast<RankedTensorType>(value.getType());
  return type && type.getRank() == 3 && isa<FloatType>(type.getElementType()) &&
         type.getDimSize(1) > 0 && type.getDimSize(2) > 0 &&
         type.getDimSize(2) <= limits::gpuRowChannels;
}

/// The operands that are keys, values, queries or the like.
static SmallVector<OpOperand *> listRowOperands(Operation *op) {
  if (auto attention = dyn_cast<PagedAttentionOp>(op)) {
    SmallVector<OpOperand *> operands{&attention.getQueryMutable()};
    if (attention.getChunkKey())
      operands.append({&attention.getChunkKeyMutable()[0],
                       &attention.getChunkValueMutable()[0]});
    return operands;
  }
  if (auto store = dyn_cast<StoreOp>(op))
    return {&store.getKeyMutable(), &store.getValueMutable()};
  if (isa<QuantizeOp, RotateOp>(op))
    return {&op->getOpOperand(0)};
  return {};
}

/// Each user computes the rows for itself, which costs less than their way
/// through memory.
static void fuseIntoUsers(MapRowsOp map) {
  auto hasKernels = [](Operation *op) {
    return op->hasAttr(tile::kernelsAttrName);
  };
  if (hasKernels(map) || !map.canFuse() ||
      llvm::any_of(map->getUsers(), hasKernels))
    return;
  map.setFused(true);
  OpBuilder b(map);
  while (!map->hasOneUse())
    map->use_begin()->set(b.clone(*map)->getResult(0));
}

namespace {

struct FuseRowsPass : impl::FuseRowsPassBase<FuseRowsPass> {
  void runOnOperation() override {
    SmallVector<OpOperand *> operands;
    getOperation()->walk([&](Operation *op) {
      // Its kernels take the operands that it has.
      if (!op->hasAttr(tile::kernelsAttrName))
        operands.append(listRowOperands(op));
    });
    DominanceInfo dominance;
    for (OpOperand *operand : operands) {
      Operation *producer = operand->get().getDefiningOp();
      if (producer && !isa_and_present<KVQDialect>(producer->getDialect()) &&
          areRows(operand->get()))
        replaceWithMap(cast<Rows>(operand->get()), dominance);
      if (auto map = operand->get().getDefiningOp<MapRowsOp>())
        fuseIntoUsers(map);
    }
  }
};

} // namespace
} // namespace mlir::kvq
