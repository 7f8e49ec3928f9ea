// The pass: which ops become dispatches, and the program that they come from.

#include "Dispatch.h"
#include "InPlace.h"
#include "Pools.h"
#include "Weights.h"
#include "kvq/Conversion/KVQToIREE/Passes.h"
#include "kvq/Conversion/KVQToLinalg/Passes.h"
#include "kvq/Dialect/KVQ/IR/Bases.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Dialect/KVQ/Transforms/Passes.h"
#include "kvq/Dialect/Tile/IR/Tile.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/BuiltinDialect.h"
#include "mlir/Transforms/Passes.h"

namespace mlir::kvq {

#define GEN_PASS_DEF_CONVERTKVQTOIREEDISPATCHPASS
#include "kvq/Conversion/KVQToIREE/Passes.h.inc"

/// Adds a function that holds only a copy of `op`, and of what is fused into
/// it.
static void outline(Operation *op, size_t number, ModuleOp program) {
  auto b = ImplicitLocOpBuilder::atBlockEnd(op->getLoc(), program.getBody());
  const SmallVector<Value> inputs = listInputs(op);
  auto function = func::FuncOp::create(
      b, (op->getName().stripDialect() + "_" + Twine(number)).str(),
      b.getFunctionType(ValueRange(inputs).getTypes(), op->getResultTypes()));
  b.setInsertionPointToEnd(function.addEntryBlock());
  SmallVector<Value> operands(
      function.getArguments().take_front(op->getNumOperands()));
  ValueRange captures = function.getArguments().drop_front(operands.size());
  for (auto [operand, original] : llvm::zip_equal(operands, op->getOperands()))
    if (MapRowsOp fused = MapRowsOp::fusedInto(original)) {
      auto map = cast<MapRowsOp>(b.clone(*fused));
      const size_t count = map.getCaptures().size();
      map.getInputMutable().assign(operand);
      map.getCapturesMutable().assign(captures.take_front(count));
      captures = captures.drop_front(count);
      operand = map;
    }
  Operation *copy = b.clone(*op);
  copy->setOperands(operands);
  // The program has been checked, and any kvq.rotate stays behind in it.
  for (const Basis &basis : getBases(copy))
    if (!copy->hasAttr(basis.keyword))
      copy->setAttr(basis.mark, b.getUnitAttr());
  func::ReturnOp::create(b, copy->getResults());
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
    registry.insert<arith::ArithDialect, func::FuncDialect,
                    tensor::TensorDialect>();
    registry.addExtension(prepareContext);
  }

  void runOnOperation() override {
    OpPassManager inlining(ModuleOp::getOperationName());
    inlining.addPass(createCallInlinerPass());
    inlining.addPass(createUnrollLayersPass());
    inlining.addPass(createCheckFormatsPass());
    OpPassManager fusion(ModuleOp::getOperationName());
    fusion.addPass(createFuseRotationPass());
    // On the cpu, IREE's own code for rows is faster than the reference.
    if (chip != "cpu")
      fusion.addPass(createFuseRowsPass());
    OpPassManager after(ModuleOp::getOperationName());
    after.addPass(createConvertKVQToLinalgPass());
    after.addPass(createCanonicalizerPass());
    after.addPass(createCSEPass());
    if (getOperation().walk(checkSupport).wasInterrupted() ||
        failed(runPipeline(inlining, getOperation())))
      return signalPassFailure();
    // The writes are followed before fusion, which would drop an unused one.
    iree::widenSlicesToPools(getOperation());
    if (failed(iree::updateCachesInPlace(getOperation())) ||
        failed(runPipeline(fusion, getOperation())) ||
        failed(createDispatches()) ||
        failed(runPipeline(after, getOperation())) ||
        failed(iree::turnWeightsIntoParameters(getOperation())))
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
    if (needsCode(op))
      ops.push_back(op);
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
      if (failed(iree::replaceWithDispatches(op, name, entry, /*onHost=*/!gpu)))
        return failure();
  return success();
}

} // namespace mlir::kvq
