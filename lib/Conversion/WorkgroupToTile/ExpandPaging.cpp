// --kvq-expand-paging

#include "SweepPlan.h"
#include "kvq/Conversion/GPUPasses.h"
#include "kvq/Dialect/Tile/Transforms/Passes.h"
#include "kvq/Dialect/Workgroup/Transforms/OpChecks.h"
#include "kvq/Dialect/Workgroup/Transforms/Passes.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/ADT/TypeSwitch.h"

#include <map>

namespace mlir::kvq {
#define GEN_PASS_DEF_EXPANDPAGINGPASS
#include "kvq/Conversion/GPUPasses.h.inc"

using namespace wg;

static LogicalResult checkReady(KernelOp kernel, const Target &target) {
  if (failed(expectExpanded(kernel)))
    return failure();
  for (BatchOp batch : kernel.getOps<BatchOp>())
    if (batch.getLoweringAttr().getChip() != target.chip)
      return batch.emitOpError()
             << "expected the program's chip " << target.chip << ", but got "
             << batch.getLoweringAttr().getChip();
  auto check = [&](Operation *op) -> WalkResult {
    if (!isa_and_present<WorkgroupDialect>(op->getDialect()))
      return WalkResult::advance();
    SmallVector<Value> values(op->getOperands());
    llvm::append_range(values, op->getResults());
    for (Value value : values)
      if (isTileOfKernel(value) &&
          (!hasLayout(value.getType()) ||
           1 << layoutOf(value).lanes.size() != target.lanes))
        return op->emitOpError() << "expected a layout for " << target.lanes
                                 << " lanes from --kvq-assign-layouts, but got "
                                 << value.getType();
    return WalkResult::advance();
  };
  return failure(kernel.walk(check).wasInterrupted());
}

static gpu::GPUFuncOp expandKernel(KernelOp kernel, const Target &target) {
  Operation *grid = kernel.getGrid();
  KernelBuilder b(kernel, target);
  TypeSwitch<Operation *>(grid)
      .Case<ForEachRowTileOp, SegmentsOp, wg::ForEachSplitOp, MergeOp>(
          [&](auto op) { expandGrid(b, op); });
  return b.finish();
}

static size_t hashBody(gpu::GPUFuncOp kernel) {
  llvm::hash_code hash = 0;
  kernel.getBody().walk([&](Operation *op) {
    hash =
        llvm::hash_combine(hash, OperationEquivalence::computeHash(
                                     op, OperationEquivalence::ignoreHashValue,
                                     OperationEquivalence::ignoreHashValue,
                                     OperationEquivalence::IgnoreLocations));
  });
  return hash;
}

static bool differOnlyInName(gpu::GPUFuncOp lhs, gpu::GPUFuncOp rhs) {
  NamedAttrList renamed(lhs->getAttrDictionary());
  renamed.set(SymbolTable::getSymbolAttrName(), rhs.getNameAttr());
  return renamed.getDictionary(lhs.getContext()) == rhs->getAttrDictionary() &&
         OperationEquivalence::isRegionEquivalentTo(
             &lhs.getBody(), &rhs.getBody(),
             OperationEquivalence::IgnoreLocations);
}

/// Ops that differ may still have a kernel in common, such as their merge.
/// Gives the name that stands for each kernel that is dropped for an equal one.
static DenseMap<Attribute, Attribute> expandKernels(gpu::GPUModuleOp module,
                                                    const Target &target) {
  DenseMap<Attribute, Attribute> newNames;
  std::multimap<size_t, gpu::GPUFuncOp> byHash;
  for (KernelOp kernel : llvm::to_vector(module.getOps<KernelOp>())) {
    gpu::GPUFuncOp function = expandKernel(kernel, target);
    size_t hash = hashBody(function);
    auto [first, last] = byHash.equal_range(hash);
    auto equal = std::find_if(first, last, [&](const auto &known) {
      return differOnlyInName(known.second, function);
    });
    if (equal == last) {
      byHash.emplace(hash, function);
      continue;
    }
    newNames[function.getNameAttr()] = equal->second.getNameAttr();
    function.erase();
  }
  return newNames;
}

static LogicalResult reserveScratch(Operation *op, const SymbolTable &symbols) {
  SmallVector<KernelOp> kernels;
  for (auto name :
       op->getAttrOfType<ArrayAttr>(kernelsAttrName).getAsRange<StringAttr>())
    if (auto kernel = symbols.lookup<KernelOp>(name))
      kernels.push_back(kernel);
  if (failed(checkKernelsOf(op, kernels)))
    return failure();
  for (KernelOp kernel : kernels)
    if (auto merge = dyn_cast<MergeOp>(kernel.getGrid())) {
      SweepPlan last = SweepPlan::list(merge.getBatch()).back();
      op->setAttr(scratchAttrName, last.scratch.end.toCount(last.batch));
    }
  return success();
}

static LogicalResult expandPaging(gpu::GPUModuleOp module) {
  if (module.getOps<KernelOp>().empty())
    return success();
  const Target *target = targetOf(module);
  if (!target)
    return failure();
  for (KernelOp kernel : module.getOps<KernelOp>())
    if (failed(checkReady(kernel, *target)))
      return failure();

  SmallVector<Operation *> users;
  module->getParentOp()->walk([&](Operation *op) {
    if (op->hasAttr(kernelsAttrName) &&
        op->getParentOfType<ModuleOp>() == module->getParentOp())
      users.push_back(op);
  });
  SymbolTable symbols(module);
  for (Operation *op : users)
    if (failed(reserveScratch(op, symbols)))
      return failure();

  DenseMap<Attribute, Attribute> newNames = expandKernels(module, *target);
  for (Operation *op : users) {
    auto names = llvm::map_to_vector(
        op->getAttrOfType<ArrayAttr>(kernelsAttrName),
        [&](Attribute name) { return newNames.lookup_or(name, name); });
    op->setAttr(kernelsAttrName, ArrayAttr::get(op->getContext(), names));
  }
  return success();
}

namespace {
struct ExpandPagingPass : impl::ExpandPagingPassBase<ExpandPagingPass> {
  void runOnOperation() override {
    auto expand = [](gpu::GPUModuleOp module) {
      return WalkResult(expandPaging(module));
    };
    if (getOperation().walk(expand).wasInterrupted())
      signalPassFailure();
  }
};
} // namespace

static void addCleanUp(OpPassManager &kernels) {
  kernels.addPass(createLoopInvariantCodeMotionPass());
  kernels.addPass(createCSEPass());
}

void addExpansionPasses(OpPassManager &passes) {
  OpPassManager &kernels = passes.nest<gpu::GPUModuleOp>();
  kernels.addPass(createExpandVariantsPass());
  kernels.addPass(createExpandSoftmaxPass());
  kernels.addPass(createExpandCodesPass());
  kernels.addPass(createAssignLayoutsPass());
  addCleanUp(kernels);
  kernels.addPass(createStageInLdsPass());
  passes.addPass(createExpandPagingPass());
  OpPassManager &functions = passes.nest<gpu::GPUModuleOp>();
  addCleanUp(functions);
  functions.addPass(createCopyToLdsPass());
  functions.addPass(createSpecializeWavesPass());
  functions.addPass(createShareStepsPass());
}

} // namespace mlir::kvq
