#include "Slice.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::kvq::tile {

namespace {
class Slice {
public:
  explicit Slice(Operation *top) : top(top) {}

  void add(Operation *op);
  void clone(OpBuilder &b, Operation &op);

private:
  void add(Value value);
  /// Of `values`, those in the places of `op`'s results that are needed.
  SmallVector<Value> pick(Operation &op, ValueRange values) const;

  Operation *top;
  DenseSet<Operation *> ops;
  DenseSet<Value> values;
  IRMapping copies;
};
} // namespace

/// Each of these ops' results depends on one operand of its terminators.
static bool isDivisible(Operation *op) {
  return isa<scf::ForOp, scf::IfOp>(op);
}

void Slice::add(Operation *op) {
  if (!top->isAncestor(op) || !ops.insert(op).second)
    return;
  add(op->getParentOp());
  auto loop = dyn_cast<scf::ForOp>(op);
  for (Value operand :
       op->getOperands().drop_back(loop ? loop.getNumResults() : 0))
    add(operand);
  for (Region &region : op->getRegions())
    for (Block &block : region)
      if (!isDivisible(op) && block.mightHaveTerminator())
        add(block.getTerminator());
}

void Slice::add(Value value) {
  if (!values.insert(value).second)
    return;
  if (auto carried = dyn_cast<BlockArgument>(value)) {
    auto loop = dyn_cast<scf::ForOp>(carried.getOwner()->getParentOp());
    if (Value result = loop ? loop.getTiedLoopResult(carried) : nullptr)
      add(result);
    return;
  }
  Operation *op = value.getDefiningOp();
  add(op);
  if (!isDivisible(op) || !top->isAncestor(op))
    return;
  unsigned index = cast<OpResult>(value).getResultNumber();
  for (Region &region : op->getRegions())
    add(region.front().getTerminator()->getOperand(index));
  if (auto loop = dyn_cast<scf::ForOp>(op))
    add(loop.getInitArgs()[index]);
}

SmallVector<Value> Slice::pick(Operation &op, ValueRange from) const {
  SmallVector<Value> picked;
  for (auto [result, value] : llvm::zip(op.getResults(), from))
    if (!isDivisible(&op) || values.contains(result))
      picked.push_back(value);
  return picked;
}

void Slice::clone(OpBuilder &b, Operation &op) {
  Operation *parent = op.getParentOp();
  bool yields = isa<scf::YieldOp>(op) && isDivisible(parent);
  if (!yields && !ops.contains(&op))
    return;
  auto loop = dyn_cast<scf::ForOp>(op);
  SmallVector<Value> operands(op.getOperands());
  if (yields)
    operands = pick(*parent, op.getOperands());
  if (loop) {
    operands.truncate(loop.getNumControlOperands());
    operands.append(pick(op, loop.getInitArgs()));
  }
  for (Value &operand : operands)
    operand = copies.lookupOrDefault(operand);
  SmallVector<Value> results = pick(op, op.getResults());
  Operation *copy = b.insert(Operation::create(
      op.getLoc(), op.getName(), ValueRange(results).getTypes(), operands,
      op.getDiscardableAttrDictionary(), op.getPropertiesStorage(), {},
      op.getNumRegions()));
  copies.map(results, copy->getResults());

  OpBuilder::InsertionGuard guard(b);
  for (auto [from, to] : llvm::zip(op.getRegions(), copy->getRegions()))
    for (Block &block : from) {
      SmallVector<Value> arguments(block.getArguments());
      if (loop) {
        arguments.truncate(1);
        arguments.append(pick(op, loop.getRegionIterArgs()));
      }
      Block *body = b.createBlock(&to);
      for (Value argument : arguments)
        copies.map(argument,
                   body->addArgument(argument.getType(), argument.getLoc()));
      for (Operation &inner : block)
        clone(b, inner);
    }
}

bool hasOwnEffect(Operation *op) {
  return op->getNumRegions() == 0 && !op->hasTrait<OpTrait::IsTerminator>() &&
         !wouldOpBeTriviallyDead(op);
}

void cloneSlice(OpBuilder &b, Operation *top,
                function_ref<bool(Operation *)> isWanted) {
  Slice slice(top);
  top->walk([&](Operation *op) {
    if (isWanted(op))
      slice.add(op);
  });
  slice.clone(b, *top);
}

} // namespace mlir::kvq::tile
