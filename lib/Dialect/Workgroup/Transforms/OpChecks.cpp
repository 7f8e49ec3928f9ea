#include "kvq/Dialect/Workgroup/Transforms/OpChecks.h"

#include "kvq/Dialect/KVQ/Transforms/Signature.h"
#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::wg {

StringRef roleOf(Value tensor) {
  auto kernel = cast<KernelOp>(findLister(tensor));
  unsigned index = cast<BlockArgument>(tensor).getArgNumber();
  return cast<StringAttr>(kernel.getRoles()[index]);
}

static LogicalResult checkRoles(Operation *op, KernelOp kernel) {
  Roles roles = listRoles(op);
  for (Value tensor : kernel.getBody()->getArguments()) {
    StringRef name = roleOf(tensor);
    const Role *role = std::ranges::find(roles, name, &Role::name);
    if (role == roles.end())
      return kernel.emitOpError()
             << "expected a tensor of " << op->getName() << ", one of "
             << llvm::join(llvm::map_range(roles, std::mem_fn(&Role::name)),
                           ", ")
             << ", but got '" << name << "'";
    if (role->value.getType() != tensor.getType())
      return kernel.emitOpError()
             << "expected '" << name << "' to be " << role->value.getType()
             << ", as in the op that names the kernel, but got "
             << tensor.getType();
  }
  return success();
}

static StringRef nameGrid(Operation *grid) {
  auto splits = dyn_cast<ForEachSplitOp>(grid);
  return splits ? splits.getSweep() : grid->getName().stripDialect();
}

/// The kernels of an attention op hand each other results through the scratch,
/// whose layout follows from their batch.
static LogicalResult checkBatches(Operation *op, ArrayRef<KernelOp> kernels) {
  SmallVector<BatchOp> batches;
  SmallVector<StringRef> grids;
  for (KernelOp kernel : kernels)
    if (Operation *grid = kernel.getGrid(); !isa<ForEachRowTileOp>(grid)) {
      batches.push_back(grid->getOperand(0).getDefiningOp<BatchOp>());
      grids.push_back(nameGrid(grid));
    }
  if (batches.empty())
    return success();
  BatchOp first = batches.front();
  for (BatchOp batch : batches) {
    if (batch.getLoweringAttr() != op->getAttr(loweringAttrName) ||
        batch.getSchedules() != op->getAttr(schedulesAttrName))
      return batch.emitOpError("expected the lowering and the schedules of the "
                               "op that names its kernel");
    if (batch.getProperties() != first.getProperties() ||
        !llvm::equal(llvm::map_range(batch->getOperands(), roleOf),
                     llvm::map_range(first->getOperands(), roleOf)))
      return batch
                 .emitOpError("expected the same batch in each kernel of an op")
                 .attachNote(first.getLoc())
             << "this one differs";
  }

  auto sweeps = Sweep::list(first);
  auto expected =
      llvm::map_to_vector(inLaunchOrder(*sweeps), std::mem_fn(&Sweep::name));
  if (sweeps->front().kind != SweepKind::Only)
    expected.insert(expected.begin(), "segments");
  expected.push_back("merge");
  if (!llvm::equal(grids, expected))
    return op->emitOpError()
           << "expected kernels for " << llvm::join(expected, ", ")
           << ", but got them for " << llvm::join(grids, ", ");
  return success();
}

LogicalResult checkKernelsOf(Operation *op, ArrayRef<KernelOp> kernels) {
  for (KernelOp kernel : kernels)
    if (failed(checkRoles(op, kernel)))
      return failure();
  return checkBatches(op, kernels);
}

} // namespace mlir::kvq::wg
