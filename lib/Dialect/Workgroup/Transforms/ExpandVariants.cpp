// --kvq-expand-variants

#include "kvq/Dialect/Workgroup/Transforms/Passes.h"
#include "kvq/Dialect/Workgroup/Transforms/Visibility.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::kvq::wg {
#define GEN_PASS_DEF_EXPANDVARIANTSPASS
#include "kvq/Dialect/Workgroup/Transforms/Passes.h.inc"

namespace {
/// Maps each scalar of a score region to a constant, or to a tile with a row
/// for each token, a column for each query, or both.
class RegionExpander {
public:
  explicit RegionExpander(MapLogitsOp op)
      : op(op), b(op.getLoc(), op), whole(shapeOf(op)),
        beforeLoop(
            op.getQueries().getParentBlock()->findAncestorOpInBlock(*op)) {}

  Value run();

private:
  void mapArguments();
  /// The operands as tiles of one shape. Moves to where they are all at hand.
  SmallVector<Value> alignOperands(Operation *user, ValueRange operands);

  MapLogitsOp op;
  TileBuilder b;
  TileShape whole;
  Operation *beforeLoop;
  IRMapping tiles;
};
} // namespace

void RegionExpander::mapArguments() {
  Block &body = op.getRegion().front();
  auto map = [&](ScoreArgument which, function_ref<Value()> build) {
    if (Value argument = body.getArgument(static_cast<unsigned>(which));
        !argument.use_empty())
      tiles.map(argument, build());
  };
  b.setInsertionPoint(beforeLoop);
  Segment segment =
      Segment::of(b, op.getQueries().getDefiningOp<QueriesOp>().getSplit());
  TileShape perQuery = perColumn(whole);
  auto index = [&](bool isHead) -> Value {
    return RowIndexOp::create(b, tileType(perQuery, b.getI32Type()),
                              op.getQueries(), isHead);
  };
  auto rowsFrom = [&](Value first) {
    return b.add(index(/*isHead=*/false), b.expand(first, perQuery));
  };
  map(ScoreArgument::Logit, [&] { return op.getLogits(); });
  map(ScoreArgument::Sequence,
      [&] { return b.expand(segment.sequence, perQuery); });
  map(ScoreArgument::Head, [&] { return index(/*isHead=*/true); });
  map(ScoreArgument::Row, [&] { return rowsFrom(segment.firstRow); });
  map(ScoreArgument::Position,
      [&] { return rowsFrom(b.sub(segment.horizon, segment.count)); });
  b.setInsertionPoint(op);
  map(ScoreArgument::Token, [&] {
    Value first = op.getTokens().getDefiningOp<TokensOp>().getFirst();
    Value token = b.iota(perRow(whole), Axis::Row);
    Sweep sweep = Sweep::around(op);
    return Visibility(b, sweep, segment)
        .positionOf(b.add(token, b.expand(first, token)));
  });
  tiles.map(body.getArguments().take_back(op.getCaptures().size()),
            op.getCaptures());
}

SmallVector<Value> RegionExpander::alignOperands(Operation *user,
                                                 ValueRange operands) {
  TileShape shape(1, 1);
  for (Value operand : operands)
    if (Value tile = tiles.lookupOrNull(operand)) {
      shape.rows = std::max(shape.rows, shapeOf(tile).rows);
      shape.columns = std::max(shape.columns, shapeOf(tile).columns);
    }
  if (shape.rows == 1)
    shape = perColumn(whole);
  b.setInsertionPoint(shape.rows == 1 ? beforeLoop : op.getOperation());
  b.setLoc(user->getLoc());
  return llvm::map_to_vector(operands, [&](Value operand) {
    return b.spread(tiles.lookupOrDefault(operand), shape);
  });
}

Value RegionExpander::run() {
  mapArguments();
  Block &body = op.getRegion().front();
  SmallVector<Value> insides;
  for (Operation &inner : body.without_terminator()) {
    if (isa<arith::ConstantOp>(inner))
      continue;
    auto lookup = dyn_cast<kvq::LookupOp>(inner);
    SmallVector<Value> operands = alignOperands(
        &inner, lookup ? lookup.getIndices() : inner.getOperands());
    if (!lookup) {
      tiles.map(inner.getResult(0), b.applyToTiles(inner, operands));
      continue;
    }
    TileShape shape = shapeOf(operands.front());
    auto found = LookUpOp::create(b, tileType(shape, lookup.getType()),
                                  tileType(shape, b.getI1Type()),
                                  tiles.lookup(lookup.getTensor()), operands);
    tiles.map(lookup.getResult(), found.getElement());
    insides.push_back(found.getInside());
  }
  b.setInsertionPoint(op);
  Value result = b.spread(
      tiles.lookupOrDefault(body.getTerminator()->getOperand(0)), whole);
  for (Value isInside : insides)
    result = b.select(b.expand(isInside, whole), result, NAN);
  return result;
}

namespace {
struct ExpandVariantsPass : impl::ExpandVariantsPassBase<ExpandVariantsPass> {
  void runOnOperation() override {
    for (KernelOp kernel : getOperation().getOps<KernelOp>())
      kernel.walk([](MapLogitsOp op) {
        op.replaceAllUsesWith(RegionExpander(op).run());
        op.erase();
      });
  }
};
} // namespace

} // namespace mlir::kvq::wg
