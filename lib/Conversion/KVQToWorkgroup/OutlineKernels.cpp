// --kvq-outline-kernels

#include "KernelOutliner.h"
#include "kvq/Conversion/GPUPasses.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Dialect/KVQ/Transforms/Signature.h"
#include "kvq/Support/Limits.h"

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

/// `neighbour` makes or uses a value of `op`.
static LogicalResult refuseNeighbour(Operation *neighbour, Operation *op) {
  InFlightDiagnostic error = neighbour->emitOpError();
  error << "has no GPU kernel; expected only kvq ops, on constants of at most "
        << limits::constantBytes
        << " bytes, slices at constant offsets, and rows that --kvq-fuse-rows "
           "takes (--chip cpu runs any program)";
  error.attachNote(op->getLoc())
      << "it shares the value with this " << op->getName();
  return error;
}

/// The op that takes `value`, or a view of it, where no kernel can go.
static Operation *findForeignUser(Value value) {
  for (Operation *user : value.getUsers()) {
    if (isa<func::ReturnOp, tensor::DimOp>(user) ||
        isa_and_present<KVQDialect>(user->getDialect()))
      continue;
    if (!isa<tensor::CollapseShapeOp, tensor::ExpandShapeOp,
             tensor::ExtractSliceOp>(user) ||
        llvm::any_of(user->getUsers(), llvm::IsaPred<func::ReturnOp>))
      return user;
    if (Operation *later = findForeignUser(user->getResult(0)))
      return later;
  }
  return nullptr;
}

static LogicalResult checkTensors(Operation *op, const Signature &signature) {
  for (Value input : listInputs(op)) {
    if (signature.tensorOf(input))
      continue;
    // An argument is a tensor of the signature, and so is every view of one.
    Operation *producer = input.getDefiningOp();
    while (OpOperand *cache = isa<ViewAsCacheOp>(producer)
                                  ? &producer->getOpOperand(0)
                                  : findCacheOperand(producer)) {
      if (!cache->get().getDefiningOp())
        break;
      producer = cache->get().getDefiningOp();
    }
    return refuseNeighbour(producer, op);
  }
  for (OpResult result : op->getResults())
    if (Operation *user = findForeignUser(result))
      return refuseNeighbour(user, op);
  return success();
}

/// Checks that all the tensors of each op have a place.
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
      signature = analyzeSignature(function, OtherValues::Place);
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
