// The cpu target's pipelines and its bundle.

#include "CodeGen.h"
#include "kvq/Conversion/KVQToLinalg/Passes.h"
#include "kvq/Target/CPU/CPU.h"
#include "kvq/Target/Linker.h"
#include "mlir/Conversion/AffineToStandard/AffineToStandard.h"
#include "mlir/Conversion/BufferizationToMemRef/BufferizationToMemRef.h"
#include "mlir/Conversion/ConvertToLLVM/ToLLVMPass.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/MathToLibm/MathToLibm.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Dialect/Bufferization/Pipelines/Passes.h"
#include "mlir/Dialect/Bufferization/Transforms/Passes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Linalg/Passes.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/MemRef/Transforms/Passes.h"
#include "mlir/Transforms/Passes.h"

namespace mlir::kvq {

#define GEN_PASS_DEF_EXPANDCOPIESPASS
#include "kvq/Target/CPU/Passes.h.inc"

namespace bundle = ::kvq::bundle;

static void addBufferization(OpPassManager &passes, bool acrossFunctions) {
  passes.addPass(createConvertKVQToLinalgPass());
  passes.addPass(createConvertElementwiseToLinalgPass());
  passes.addPass(createCanonicalizerPass());
  bufferization::OneShotBufferizePassOptions options;
  options.bufferizeFunctionBoundaries = acrossFunctions;
  options.allowReturnAllocsFromLoops = true;
  passes.addPass(bufferization::createOneShotBufferizePass(options));
  passes.addPass(createCanonicalizerPass());
  passes.addNestedPass<func::FuncOp>(
      bufferization::createBufferLoopHoistingPass());
  bufferization::buildBufferDeallocationPipeline(passes, {});
}

static void addLoweringToLLVM(OpPassManager &passes) {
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

namespace {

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

class CPUBackend final : public Backend {
public:
  SmallVector<Stage> getStages() const override {
    auto printAs = [](CodeKind kind) {
      return [kind](ModuleOp module, raw_ostream &os) {
        return emitHostCode(module, kind, os);
      };
    };
    auto addBuffers = [](OpPassManager &passes) {
      passes.addPass(createBindCPUArgumentsPass());
      // No tensor crosses a function's boundary now. Upstream's analysis across
      // functions would also make the order of constants differ between runs.
      addBufferization(passes, /*acrossFunctions=*/false);
    };
    return {{"buffers", addBuffers},
            {"llvm", addLoweringToLLVM, printAs(CodeKind::LLVM)},
            {"asm", nullptr, printAs(CodeKind::Assembly)}};
  }

  FailureOr<Bundle> finish(ModuleOp module,
                           std::vector<bundle::Entry> entries) const override {
    std::string object;
    llvm::raw_string_ostream os(object);
    if (failed(emitHostCode(module, CodeKind::Object, os)))
      return failure();
    FailureOr<std::string> library =
        linkSharedObject(module.getLoc(), object, {"libm.so.6", "libc.so.6"});
    if (failed(library))
      return failure();

    for (bundle::Entry &entry : entries) {
      entry.launches = {getCPULaunch(entry.name, entry.tensors)};
      entry.remarks = {"reference lowering: one thread, one token at a time, "
                       "in f32, with no splits"};
      emitRemark(module.getLoc()) << entry.name << ": " << entry.remarks[0];
    }
    return Bundle{{.chip = "cpu",
                   .codeObject = "kernels.so",
                   .entries = std::move(entries)},
                  std::move(*library)};
  }
};

} // namespace

void registerCPUPipelines() {
  const PassPipelineRegistration<> bufferize(
      "kvq-bufferize-for-cpu",
      "Lowers kvq ops to their reference meaning, on buffers",
      [](OpPassManager &passes) {
        addBufferization(passes, /*acrossFunctions=*/true);
      });
  const PassPipelineRegistration<> lower(
      "kvq-lower-buffers-to-llvm",
      "Lowers the bufferized reference to the LLVM dialect", addLoweringToLLVM);
}

std::unique_ptr<Backend> createCPUBackend(Location loc,
                                          const BackendOptions &options) {
  if (options.pipelineOptions.empty())
    return std::make_unique<CPUBackend>();
  emitError(loc) << "expected no --pipeline-options for cpu, but got '"
                 << options.pipelineOptions << "'";
  return nullptr;
}

} // namespace mlir::kvq
