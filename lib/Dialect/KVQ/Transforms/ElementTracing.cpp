#include "ElementTracing.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::kvq {

std::optional<SmallVector<Subscript>> spreadDigits(ArrayRef<Digit> digits,
                                                   ArrayRef<int64_t> shape) {
  const auto counting = llvm::filter_to_vector(
      digits, [](const Digit &digit) { return digit.extent != 1; });
  const Digit *next = counting.begin();
  SmallVector<Subscript> subscripts;
  for (const int64_t extent : shape) {
    Subscript &subscript = subscripts.emplace_back();
    int64_t covered = 1;
    for (; covered < extent && next != counting.end(); ++next) {
      subscript.push_back(*next);
      covered *= next->extent;
    }
    if (covered != extent)
      return std::nullopt;
  }
  return next == counting.end() ? std::optional(subscripts) : std::nullopt;
}

/// The input that `op` copies, or null.
static OpOperand *findCopied(linalg::LinalgOp op) {
  if (!op || op->getNumResults() != 1 || op.getNumReductionLoops() != 0 ||
      !op.getIndexingMapsArray().back().isPermutation())
    return nullptr;
  auto yielded = dyn_cast<BlockArgument>(op.getBlock()->back().getOperand(0));
  if (!yielded || yielded.getOwner() != op.getBlock())
    return nullptr;
  OpOperand *input = op.getMatchingOpOperand(yielded);
  return op.isDpsInput(input) &&
                 op.getMatchingIndexingMap(input).isProjectedPermutation(
                     /*allowZeroInResults=*/true)
             ? input
             : nullptr;
}

Value findRearranged(Value tensor) {
  Operation *op = tensor.getDefiningOp();
  Value source;
  if (isa_and_present<tensor::CollapseShapeOp, tensor::ExpandShapeOp>(op))
    source = op->getOperand(0);
  else if (OpOperand *input =
               findCopied(dyn_cast_if_present<linalg::LinalgOp>(op)))
    source = input->get();
  auto type = source ? dyn_cast<RankedTensorType>(source.getType()) : nullptr;
  return type && type.hasStaticShape() ? source : Value();
}

static std::optional<SmallVector<Subscript>>
findSourceSubscripts(const Elements &elements, Value source) {
  auto op = elements.tensor.getDefiningOp<linalg::LinalgOp>();
  if (!op) {
    Subscript all;
    for (const Subscript &subscript : elements.subscripts)
      all.append(subscript);
    return spreadDigits(all, cast<ShapedType>(source.getType()).getShape());
  }
  const AffineMap ofResult = op.getIndexingMapsArray().back();
  SmallVector<Subscript> subscripts;
  for (const AffineExpr loop :
       op.getMatchingIndexingMap(findCopied(op)).getResults()) {
    const std::optional<unsigned> position = ofResult.getResultPosition(loop);
    subscripts.push_back(position ? elements.subscripts[*position]
                                  : Subscript());
  }
  return subscripts;
}

Elements traceElements(Elements elements) {
  while (const Value source = findRearranged(elements.tensor)) {
    auto subscripts = findSourceSubscripts(elements, source);
    if (!subscripts)
      break;
    elements = {source, std::move(*subscripts)};
  }
  return elements;
}

} // namespace mlir::kvq
