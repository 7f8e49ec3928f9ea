// The pass: which ops become dispatches, and the program that they come from.

#include "Dispatch.h"
#include "kvq/Conversion/KVQToIREE/Passes.h"
#include "kvq/Conversion/KVQToLinalg/Passes.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Dialect/KVQ/Transforms/Passes.h"
#include "kvq/Dialect/Tile/IR/Tile.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/BuiltinDialect.h"
#include "mlir/Transforms/Passes.h"

namespace mlir::kvq {

#define GEN_PASS_DEF_CONVERTKVQTOIREEDISPATCHPASS
#include "kvq/Conversion/KVQToIREE/Passes.h.inc"

/// Adds a function that holds only a copy of `op`.
static void outline(Operation *op, size_t number, ModuleOp program) {
  auto b = ImplicitLocOpBuilder::atBlockEnd(op->getLoc(), program.getBody());
  auto function = func::FuncOp::create(
      b, (op->getName().stripDialect() + "_" + Twine(number)).str(),
      b.getFunctionType(op->getOperandTypes(), op->getResultTypes()));
  b.setInsertionPointToEnd(function.addEntryBlock());
  Operation *copy = b.clone(*op);
  copy->setOperands(function.getArguments());
  func::ReturnOp::create(b, copy->getResults());
}

/// Tells IREE that a public function may overwrite the argument, if there is
/// one, that `cache` is a view of.
static void consumeArgument(Value cache) {
  while (isa_and_present<ViewAsCacheOp, ViewAsBytesOp>(cache.getDefiningOp()))
    cache = cache.getDefiningOp()->getOperand(0);
  auto argument = dyn_cast<BlockArgument>(cache);
  if (!argument || !argument.getOwner()->isEntryBlock())
    return;
  auto function = dyn_cast<func::FuncOp>(argument.getOwner()->getParentOp());
  if (function && function.isPublic())
    function.setArgAttr(argument.getArgNumber(), "iree.abi.consume",
                        UnitAttr::get(cache.getContext()));
}

static WalkResult checkSupport(Operation *op) {
  if (op->hasAttr(tile::kernelsAttrName))
    return op->emitOpError("has kernels already; expected graph-level IR");
  return checkInFunction(op);
}

static void prepareContext(MLIRContext *context, BuiltinDialect *) {
  context->allowUnregisteredDialects();
  // The chip's pipeline runs inside this pass, when no dialect may be loaded.
  context->loadAllAvailableDialects();
}

namespace {

class ConvertKVQToIREEDispatchPass
    : public impl::ConvertKVQToIREEDispatchPassBase<
          ConvertKVQToIREEDispatchPass> {
public:
  using Base::Base;

  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<arith::ArithDialect, cf::ControlFlowDialect,
                    func::FuncDialect, tensor::TensorDialect>();
    registry.addExtension(prepareContext);
  }

  void runOnOperation() override {
    OpPassManager before(ModuleOp::getOperationName(),
                         OpPassManager::Nesting::Implicit);
    before.addPass(createFuseRotationPass());
    OpPassManager after(ModuleOp::getOperationName());
    after.addPass(createConvertKVQToLinalgPass());
    after.addPass(createCanonicalizerPass());
    after.addPass(createCSEPass());
    if (getOperation().walk(checkSupport).wasInterrupted() ||
        failed(runPipeline(before, getOperation())) ||
        failed(createDispatches()) ||
        failed(runPipeline(after, getOperation())))
      signalPassFailure();
  }

private:
  LogicalResult createDispatches();
};

} // namespace

LogicalResult ConvertKVQToIREEDispatchPass::createDispatches() {
  ModuleOp module = getOperation();
  const std::unique_ptr<Backend> backend = createBackend(
      module.getLoc(), {.chip = chip, .pipelineOptions = pipelineOptions});
  if (!backend)
    return failure();
  const Target *gpu =
      chip == "cpu" ? nullptr : findTarget(chip, module.getLoc());

  SmallVector<Operation *> ops;
  module.walk([&](Operation *op) {
    if (!needsCode(op) || (gpu && !isa<StoreOp, PagedAttentionOp>(op)))
      return;
    ops.push_back(op);
    for (const Value operand : op->getOperands())
      if (isa<CacheType>(operand.getType()) &&
          llvm::is_contained(op->getResultTypes(), operand.getType()))
        consumeArgument(operand);
  });
  if (ops.empty())
    return success();

  // Each group of ops shares an entry.
  const SmallVector<OpGroup> groups = groupEqualOps(ops);
  OwningOpRef<ModuleOp> program = ModuleOp::create(module.getLoc());
  for (auto [number, group] : llvm::enumerate(groups))
    outline(group.front(), number, *program);

  auto b =
      ImplicitLocOpBuilder::atBlockBegin(module.getLoc(), module.getBody());
  StringAttr name = b.getStringAttr("kvq_kernels");
  for (int suffix = 2; module.lookupSymbol(name); ++suffix)
    name = b.getStringAttr("kvq_kernels_" + Twine(suffix));
  const FailureOr<iree::Entries> entries =
      gpu ? iree::createKernelExecutable(b, name, *program, *backend, gpu->isa)
          : iree::createReferenceExecutable(b, name, *program);
  if (failed(entries))
    return failure();
  for (auto [group, entry] : llvm::zip_equal(groups, *entries))
    for (Operation *op : group)
      if (failed(iree::replaceWithDispatches(op, name, entry)))
        return failure();
  return success();
}

} // namespace mlir::kvq
