// The arithmetic between a step's scores and its softmax.

#include "Numerics.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"

#include <numbers>

namespace mlir::kvq::wg {

/// Null unless `product` multiplies by a modest constant.
static std::optional<double> findModestFactor(arith::MulFOp product) {
  APFloat constant(0.0);
  if (!product || !matchPattern(product.getRhs(), m_ConstantFloat(&constant)))
    return std::nullopt;
  double factor = constant.convertToDouble();
  return isModest(factor) ? std::optional(factor) : std::nullopt;
}

bool arePlain(Value logits) {
  Operation *op = logits.getDefiningOp();
  if (isa_and_present<arith::AddFOp>(op))
    return llvm::all_of(op->getOperands(), [](Value term) {
      return term.getDefiningOp<ScoresOp>() ||
             (term.hasOneUse() && arePlain(term));
    });
  if (isa_and_present<math::TanhOp>(op) ||
      findModestFactor(logits.getDefiningOp<arith::MulFOp>()))
    return arePlain(op->getOperand(0));
  return isa_and_present<ScoresOp>(op);
}

Value scalePlain(TileBuilder &b, Value tile, double factor, Value addend) {
  if (auto sum = tile.getDefiningOp<arith::AddFOp>())
    return scalePlain(b, sum.getLhs(), factor,
                      scalePlain(b, sum.getRhs(), factor, addend));
  auto product = tile.getDefiningOp<arith::MulFOp>();
  if (std::optional<double> inner = findModestFactor(product);
      inner && std::abs(std::ilogb(factor)) < 32)
    return scalePlain(b, product.getLhs(), factor * *inner, addend);
  Value factors;
  if (auto perQuery =
          product ? product.getRhs().getDefiningOp<BroadcastOp>() : nullptr) {
    tile = product.getLhs();
    // Beside its source, as nothing moves it out of a step's branches.
    TileBuilder early(b.getLoc(), b.getContext());
    early.setInsertionPointAfterValue(perQuery.getSource());
    factors = b.expand(early.mul(perQuery.getSource(), factor), tile);
  } else {
    factors = b.materialize(tile.getType(), factor);
  }
  return addend ? b.fma(tile, factors, addend) : b.mul(tile, factors);
}

Value withoutPadding(TileBuilder &b, const Sweep &sweep, Value tile,
                     double filler) {
  IntegerAttr used = sweep.usedQueries();
  if (!used)
    return tile;
  // An instruction's queries are a constant for each register.
  TileShape shape = shapeOf(tile);
  int64_t n = sweep.instruction->n();
  Value instruction =
      b.iota(shape.reducedTo(1, shape.columns / n), Axis::Column);
  return b.select(b.less(b.expand(instruction, shape), used.getInt() / n), tile,
                  filler);
}

Value expandTanh(TileBuilder &b, Value x, bool isPlain, bool mayCancel) {
  // tanh(x) = 1 - 2 / (exp(2x) + 1)
  constexpr double toExponent = 2 * std::numbers::log2e;
  Value growth = b.exp2(isPlain ? scalePlain(b, x, toExponent, /*addend=*/{})
                                : b.mul(x, toExponent));
  Value tanh = b.fma(b.reciprocal(b.add(growth, 1)), -2, 1);
  if (mayCancel)
    return tanh;
  // That difference cancels for a small x, where tanh(x) = x - x^3 / 3.
  Value square = b.mul(x, x);
  return b.select(b.less(square, 0x1p-10), b.mul(x, b.fma(square, -1.0 / 3, 1)),
                  tanh);
}

} // namespace mlir::kvq::wg
