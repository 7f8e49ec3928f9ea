// --kvq-distribute-to-lanes

#include "Distribution.h"
#include "kvq/Conversion/GPUPasses.h"
#include "kvq/Support/Locations.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/SCF/Transforms/Patterns.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace mlir::kvq {
#define GEN_PASS_DEF_DISTRIBUTETOLANESPASS
#include "kvq/Conversion/GPUPasses.h.inc"

using namespace tile;

namespace {
struct DistributeToLanesPass
    : impl::DistributeToLanesPassBase<DistributeToLanesPass> {
  void runOnOperation() override;
};
} // namespace

static LogicalResult distribute(gpu::GPUFuncOp func, const Target &target) {
  FailureOr<int64_t> threads = countThreads(func, target);
  if (failed(threads))
    return failure();
  KernelContext kernel{.target = target, .threads = *threads};
  if (failed(checkAllocated(func)) || failed(declareGlobals(func, kernel)))
    return failure();

  TypeConverter types;
  types.addConversion(
      [](Type type) { return isTile(type) ? laneType(type) : type; });
  MLIRContext *context = func.getContext();
  types.addConversion([&](LdsType) {
    return LLVM::LLVMPointerType::get(context, ldsAddressSpace);
  });
  ConversionTarget legal(*context);
  legal.addIllegalDialect<TileDialect>();
  legal.addLegalOp<SpecializeOp>();
  legal.markUnknownOpDynamicallyLegal(
      [&](Operation *op) { return types.isLegal(op); });

  RewritePatternSet patterns(context);
  scf::populateSCFStructuralTypeConversionsAndLegality(types, patterns, legal);
  Distribution distribution(patterns, types, kernel);
  addElementwisePattern(distribution);
  addShapePatterns(distribution);
  addMemoryPatterns(distribution);
  addConvertLayoutPattern(distribution);
  addEncodePatterns(distribution);
  addTransformPattern(distribution);
  addLdsPatterns(distribution);
  addRingPatterns(distribution);
  addSharingPatterns(distribution);
  addRowCopyPatterns(distribution);
  addDecodePatterns(distribution);
  addFloatCodePatterns(distribution);
  addProductPatterns(distribution);
  addGroupProductPatterns(distribution);
  addNormPatterns(distribution);
  addSoftmaxPatterns(distribution);
  if (!func.getOps<AwaitLaunchOp>().empty())
    func->setAttr(overlapsAttrName, UnitAttr::get(context));
  if (failed(applyPartialConversion(func, legal, std::move(patterns))))
    return failure();
  for (SpecializeOp op : llvm::to_vector(func.getOps<SpecializeOp>()))
    branchOnRole(op, kernel);
  return success();
}

void DistributeToLanesPass::runOnOperation() {
  locateConstants(getOperation());
  const Target *target = targetOf(getOperation());
  auto check = [&](Operation *op) {
    return WalkResult(checkSupport(op, *target));
  };
  if (!target ||
      getOperation().walk<WalkOrder::PreOrder>(check).wasInterrupted())
    return signalPassFailure();
  for (gpu::GPUFuncOp func : getOperation().getOps<gpu::GPUFuncOp>())
    if (failed(distribute(func, *target)))
      return signalPassFailure();
}

} // namespace mlir::kvq
