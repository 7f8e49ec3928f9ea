#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::kvq {

bool needsCode(Operation *op) {
  return isa_and_present<KVQDialect>(op->getDialect()) &&
         !isa<ViewAsCacheOp, ViewAsBytesOp, LookupOp, RowSumOp, YieldOp>(op) &&
         !(isa<MapRowsOp>(op) && MapRowsOp::fusedInto(op->getResult(0)));
}

SmallVector<Value> listInputs(Operation *op) {
  SmallVector<Value> inputs(op->getOperands());
  for (auto [index, operand] : llvm::enumerate(op->getOperands()))
    if (MapRowsOp map = MapRowsOp::fusedInto(operand)) {
      inputs[index] = map.getInput();
      llvm::append_range(inputs, map.getCaptures());
    }
  return inputs;
}

/// The ops of its regions, each with the numbers of its operands.
static Attribute describeRegions(Operation *op) {
  Builder b(op);
  SmallVector<Attribute> described;
  DenseMap<Value, int64_t> numbers;
  for (Region &region : op->getRegions()) {
    for (const Value argument : region.getArguments())
      numbers.try_emplace(argument, numbers.size());
    for (Operation &inner : region.getOps()) {
      described.append(
          {inner.getName().getIdentifier(), inner.getAttrDictionary(),
           b.getTypeArrayAttr(inner.getResultTypes()),
           b.getDenseI64ArrayAttr(llvm::map_to_vector(
               inner.getOperands(), [&](Value v) { return numbers[v]; }))});
      for (const Value result : inner.getResults())
        numbers.try_emplace(result, numbers.size());
    }
  }
  return b.getArrayAttr(described);
}

/// Everything that an op's code may depend on.
static Attribute describe(Operation *op) {
  Builder b(op);
  SmallVector<NamedAttribute> annotations;
  for (const NamedAttribute attribute : op->getDiscardableAttrs())
    if (attribute.getName().strref().starts_with(
            KVQDialect::getDialectNamespace()))
      annotations.push_back(attribute);
  // A kernel takes a repeated operand once, and writes no unused result.
  SmallVector<int64_t> wiring;
  const SmallVector<Value> inputs = listInputs(op);
  for (const Value input : inputs)
    wiring.push_back(llvm::find(inputs, input) - inputs.begin());
  SmallVector<Attribute> fused;
  for (const Value operand : op->getOperands()) {
    const MapRowsOp map = MapRowsOp::fusedInto(operand);
    fused.push_back(map ? describe(map) : b.getUnitAttr());
  }
  for (const Value result : op->getResults())
    wiring.push_back(result.use_empty() ? 0 : 1);
  const Attribute properties = op->getPropertiesAsAttribute();
  return b.getArrayAttr({op->getName().getIdentifier(),
                         TypeAttr::get(b.getFunctionType(op->getOperandTypes(),
                                                         op->getResultTypes())),
                         properties ? properties : b.getUnitAttr(),
                         b.getDictionaryAttr(annotations),
                         b.getDenseI64ArrayAttr(wiring), describeRegions(op),
                         b.getArrayAttr(fused)});
}

SmallVector<OpGroup> groupEqualOps(ArrayRef<Operation *> ops) {
  llvm::MapVector<std::pair<Operation *, Attribute>, OpGroup> groups;
  for (Operation *op : ops)
    groups[{op->getParentOfType<ModuleOp>(), describe(op)}].push_back(op);
  return llvm::to_vector(llvm::make_second_range(groups));
}

} // namespace mlir::kvq
