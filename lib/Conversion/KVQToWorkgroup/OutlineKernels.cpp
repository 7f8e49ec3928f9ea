// --kvq-outline-kernels

#include "KernelOutliner.h"
#include "kvq/Conversion/GPUPasses.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Dialect/KVQ/Transforms/Signature.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::kvq {
#define GEN_PASS_DEF_OUTLINEKERNELSPASS
#include "kvq/Conversion/GPUPasses.h.inc"

using namespace wg;

static constexpr StringLiteral moduleName = "kvq_kernels";

LogicalResult wg::checkChip(ModuleOp top, const Target &target) {
  for (KernelOp kernel : top.getOps<KernelOp>())
    return emitError(kernel.getLoc())
           << "expected the program's chip cpu, but got " << target.chip;
  for (auto module : top.getOps<gpu::GPUModuleOp>())
    if (auto chip = module->getAttrOfType<StringAttr>(chipAttrName);
        chip && chip != target.chip)
      return emitError(module.getLoc())
             << "expected the program's chip " << chip.getValue()
             << ", but got " << target.chip;
  return success();
}

static gpu::GPUModuleOp getKernelModule(ModuleOp top, const Target &target) {
  for (auto module : top.getOps<gpu::GPUModuleOp>())
    if (module->hasAttr(chipAttrName))
      return module;
  OpBuilder builder(top.getContext());
  auto module = gpu::GPUModuleOp::create(builder, top.getLoc(), moduleName);
  module->setAttr(chipAttrName, builder.getStringAttr(target.chip));
  SymbolTable(top).insert(module);
  return module;
}

/// `neighbour` makes or uses a value of `op` that has no memory on a GPU.
static LogicalResult refuseIntermediate(Operation *neighbour, Operation *op) {
  InFlightDiagnostic error = neighbour->emitOpError();
  if (isa_and_present<KVQDialect>(neighbour->getDialect()))
    error << "has an intermediate value; expected the function to take or "
             "return every tensor that is left after --kvq-fuse-rotation";
  else
    error << "has no GPU kernel; expected only kvq ops";
  error << " (--chip cpu runs any program)";
  error.attachNote(op->getLoc())
      << "it shares the value with this " << op->getName();
  return error;
}

static LogicalResult checkTensors(Operation *op, const Signature &signature) {
  for (Value operand : op->getOperands()) {
    if (signature.tensorOf(operand))
      continue;
    // An argument is a tensor of the signature, and so is every view of one.
    Operation *producer = operand.getDefiningOp();
    while (isa<ViewAsCacheOp, ViewAsBytesOp>(producer))
      producer = producer->getOperand(0).getDefiningOp();
    return refuseIntermediate(producer, op);
  }
  for (OpResult result : op->getResults())
    if (!result.use_empty() && !signature.tensorOf(result)) {
      Operation *user = *result.user_begin();
      return needsCode(user) ? refuseIntermediate(op, user)
                             : refuseIntermediate(user, op);
    }
  return success();
}

/// Checks that the caller of each op's function supplies all of its tensors.
static LogicalResult checkTensors(ArrayRef<Operation *> ops) {
  DenseMap<Operation *, FailureOr<Signature>> signatures;
  for (Operation *op : ops) {
    auto function = dyn_cast<func::FuncOp>(op->getParentOp());
    if (!function)
      return op->emitOpError()
             << "expected to be directly in a function, but is in "
             << op->getParentOp()->getName();
    FailureOr<Signature> &signature = signatures[function];
    if (failed(signature))
      signature = analyzeSignature(function);
    if (failed(signature) || failed(checkTensors(op, *signature)))
      return failure();
  }
  return success();
}

namespace {
struct OutlineKernelsPass : impl::OutlineKernelsPassBase<OutlineKernelsPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(outlineAll()))
      signalPassFailure();
  }
  LogicalResult outlineAll();
  LogicalResult outline(Operation *op, SymbolTableCollection &symbols);
};
} // namespace

LogicalResult OutlineKernelsPass::outline(Operation *op,
                                          SymbolTableCollection &symbols) {
  auto attention = dyn_cast<PagedAttentionOp>(op);
  const Target *target = findTarget(
      attention ? Batch(attention).lowering.getChip() : chip, op->getLoc());
  auto top = op->getParentOfType<ModuleOp>();
  if (!target || failed(checkChip(top, *target)))
    return failure();
  SymbolTable &kernels = symbols.getSymbolTable(getKernelModule(top, *target));
  return attention ? outlineAttention(attention, kernels)
                   : outlineRows(op, target, kernels);
}

LogicalResult OutlineKernelsPass::outlineAll() {
  ModuleOp top = getOperation();
  std::string onlyName = "kvq." + only;
  if (!only.empty() && !getContext().isOperationRegistered(onlyName))
    return emitError(top.getLoc())
           << "expected only to name an op of the kvq dialect, but got '"
           << only << "'";
  if (onlyName != PagedAttentionOp::getOperationName())
    if (const Target *target = findTarget(chip, top.getLoc());
        !target || failed(checkChip(top, *target)))
      return failure();

  SmallVector<Operation *> pending;
  top.walk([&](Operation *op) {
    if (needsCode(op) && !op->hasAttr(kernelsAttrName) &&
        (only.empty() || op->getName().getStringRef() == onlyName) &&
        (!isa<PagedAttentionOp>(op) || op->hasAttr(loweringAttrName)))
      pending.push_back(op);
  });
  if (failed(checkTensors(pending)))
    return failure();
  SymbolTableCollection symbols;
  for (const OpGroup &group : groupEqualOps(pending)) {
    if (failed(outline(group.front(), symbols)))
      return failure();
    for (Operation *op : llvm::drop_begin(group))
      op->setAttr(kernelsAttrName, group.front()->getAttr(kernelsAttrName));
  }
  return success();
}

} // namespace mlir::kvq
