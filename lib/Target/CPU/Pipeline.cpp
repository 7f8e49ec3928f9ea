#include "Pipeline.h"

#include "kvq/Conversion/CPUPasses.h"
#include "kvq/Conversion/KVQToLinalg/Passes.h"
#include "kvq/Support/Locations.h"
#include "kvq/Target/CPU/CPU.h"
#include "mlir/Conversion/AffineToStandard/AffineToStandard.h"
#include "mlir/Conversion/BufferizationToMemRef/BufferizationToMemRef.h"
#include "mlir/Conversion/ConvertToLLVM/ToLLVMPass.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/MathToLibm/MathToLibm.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Dialect/Bufferization/Pipelines/Passes.h"
#include "mlir/Dialect/Bufferization/Transforms/BufferUtils.h"
#include "mlir/Dialect/Bufferization/Transforms/Passes.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Linalg/Passes.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/MemRef/Transforms/Passes.h"
#include "mlir/Transforms/Passes.h"

namespace mlir::kvq {

#define GEN_PASS_DEF_DECLARECONSTANTSPASS
#define GEN_PASS_DEF_EXPANDCOPIESPASS
#define GEN_PASS_DEF_LOCATECONSTANTSPASS
#include "kvq/Target/CPU/Passes.h.inc"

namespace {

struct DeclareConstantsPass
    : impl::DeclareConstantsPassBase<DeclareConstantsPass> {
  void runOnOperation() override {
    SymbolTableCollection symbols;
    const uint64_t alignment =
        bufferization::OneShotBufferizePassOptions().bufferAlignment;
    getOperation().walk([&](arith::ConstantOp constant) {
      // Bufferization reports a constant that can have no global. A GPU's
      // tiles lie in registers.
      auto type = dyn_cast<RankedTensorType>(constant.getType());
      if (type && MemRefType::isValidElementType(type.getElementType()) &&
          !constant->getParentOfType<gpu::GPUModuleOp>())
        std::ignore = bufferization::getGlobalFor(constant, symbols, alignment);
    });
  }
};

struct ExpandCopiesPass : impl::ExpandCopiesPassBase<ExpandCopiesPass> {
  void runOnOperation() override {
    IRRewriter rewriter(&getContext());
    getOperation()->walk([&](memref::CopyOp copy) {
      rewriter.setInsertionPoint(copy);
      rewriter.replaceOpWithNewOp<linalg::CopyOp>(copy, copy.getSource(),
                                                  copy.getTarget());
    });
  }
};

struct LocateConstantsPass
    : impl::LocateConstantsPassBase<LocateConstantsPass> {
  void runOnOperation() override { locateConstants(getOperation()); }
};

} // namespace

void addBufferization(OpPassManager &passes, bool acrossFunctions) {
  passes.addPass(createConvertKVQToLinalgPass());
  passes.addPass(createConvertElementwiseToLinalgPass());
  passes.addPass(createCanonicalizerPass());
  passes.addPass(createLocateConstantsPass());
  if (acrossFunctions)
    passes.addPass(createDeclareConstantsPass());
  bufferization::OneShotBufferizePassOptions options;
  options.bufferizeFunctionBoundaries = acrossFunctions;
  options.allowReturnAllocsFromLoops = true;
  passes.addPass(bufferization::createOneShotBufferizePass(options));
  passes.addPass(createCanonicalizerPass());
  passes.addNestedPass<func::FuncOp>(
      bufferization::createBufferLoopHoistingPass());
  bufferization::buildBufferDeallocationPipeline(passes, {});
}

void addHostLowering(OpPassManager &passes) {
  passes.addPass(createLocateConstantsPass());
  passes.addPass(createConvertBufferizationToMemRefPass());
  passes.addPass(createExpandCopiesPass());
  passes.addPass(createConvertLinalgToLoopsPass());
  passes.addPass(memref::createExpandStridedMetadataPass());
  passes.addPass(createLowerAffinePass());
  passes.addPass(createSCFToControlFlowPass());
  // What has no LLVM intrinsic, such as erf, calls libm.
  passes.addPass(createConvertMathToLLVMPass());
  passes.addPass(createConvertMathToLibmPass());
  passes.addPass(createConvertToLLVMPass());
  passes.addPass(createReconcileUnrealizedCastsPass());
}

void registerCPUPipelines() {
  registerCPUConversionPasses();
  const PassPipelineRegistration<> bufferize(
      "kvq-bufferize-for-cpu",
      "Lowers kvq ops to their reference meaning, on buffers",
      [](OpPassManager &passes) {
        addBufferization(passes, /*acrossFunctions=*/true);
      });
  const PassPipelineRegistration<> lower(
      "kvq-lower-buffers-to-llvm",
      "Lowers the bufferized reference to the LLVM dialect", addHostLowering);
}

} // namespace mlir::kvq
