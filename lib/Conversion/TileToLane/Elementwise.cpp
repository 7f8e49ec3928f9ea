// Distributes upstream's elementwise ops and constants.

#include "Distribution.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"

namespace mlir::kvq::tile {

/// Weights that are rounded in pairs and widened again. LLVM would round each
/// alone, and ptxas then pack them in the wrong order and swap them.
static Value keepInPairs(LaneBuilder &b, Operation *op, Value words) {
  auto rounded = op->getOperand(0).getDefiningOp<arith::TruncFOp>();
  if (!isa<arith::ExtFOp>(op) || !rounded ||
      !rounded.getIn().getDefiningOp<math::Exp2Op>())
    return words;
  return b.pin(words);
}

/// A wave's scalars that were loaded a step early. LLVM would widen them only
/// after the next step's load, and so have to copy them first.
static bool widensCarriedScalars(Operation *op, const Target &target) {
  const Layout &layout = layoutOf(op->getResult(0));
  return target.isa == Isa::AMDGPU && isa<arith::ExtFOp>(op) &&
         isa<BlockArgument>(op->getOperand(0)) &&
         getElementTypeOrSelf(op->getResult(0)).isF32() &&
         layout.registerCount() == 1 && layout.waves.empty();
}

namespace {
/// Runs an elementwise op, or a splat constant, on the lane's elements.
struct ElementwisePattern : ConversionPattern {
  ElementwisePattern(const TypeConverter &types, MLIRContext *context,
                     const KernelContext &kernel)
      : ConversionPattern(types, MatchAnyOpTypeTag(), 1, context),
        kernel(kernel) {}

  LogicalResult
  matchAndRewrite(Operation *op, ArrayRef<Value> operands,
                  ConversionPatternRewriter &rewriter) const override {
    if (op->getNumResults() != 1 || !isTile(op->getResult(0).getType()))
      return failure();
    const Layout &layout = layoutOf(op->getResult(0));
    auto type = VectorType::get(layout.registerCount(),
                                getElementTypeOrSelf(op->getResult(0)));
    LaneBuilder b(op->getLoc(), rewriter, kernel);
    if (SplatElementsAttr splat; matchPattern(op, m_Constant(&splat))) {
      rewriter.replaceOp(
          op, b.pack(arith::ConstantOp::create(b, splat.resizeSplat(type))));
      return success();
    }
    auto inOtherLayout = [&](Type operand) {
      return isa<TensorType>(operand) &&
             (!isTile(operand) || layoutOf(operand) != layout);
    };
    if (!op->hasTrait<OpTrait::Elementwise>() ||
        llvm::any_of(op->getOperandTypes(), inOtherLayout))
      return failure();
    SmallVector<Value> plain;
    for (auto [operand, tile] : llvm::zip(operands, op->getOperandTypes()))
      plain.push_back(isTile(tile) ? b.unpack(keepInPairs(b, op, operand), tile)
                                   : operand);
    Operation *clone =
        rewriter.create(op->getLoc(), op->getName().getIdentifier(), plain,
                        type, op->getAttrs());
    Value result = b.pack(clone->getResult(0));
    rewriter.replaceOp(
        op, widensCarriedScalars(op, kernel.target) ? b.pin(result) : result);
    return success();
  }

  const KernelContext &kernel;
};
} // namespace

void addElementwisePattern(Distribution &distribution) {
  distribution.addPattern<ElementwisePattern>();
}

} // namespace mlir::kvq::tile
