// From the lane level to PTX, which the driver compiles when it loads a bundle.

#include "InstructionSet.h"
#include "kvq/Conversion/GPUPasses.h"

#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "llvm/Support/TargetSelect.h"

namespace mlir::kvq {

static std::unique_ptr<Pass> createNVVMConversion(const Target &) {
  ConvertGpuOpsToNVVMOpsOptions options;
  options.indexBitwidth = 32;
  return createConvertGpuOpsToNVVMOps(options);
}

/// Those need PTX for this very chip, which no later one loads.
static bool hasGroupInstructions(Operation *kernels) {
  auto check = [](Operation *op) {
    auto text = dyn_cast<LLVM::InlineAsmOp>(op);
    return WalkResult(failure(isa<NVVM::SetMaxRegisterOp>(op) ||
                              (text && text.getAsmString().contains("wgmma"))));
  };
  return kernels->walk(check).wasInterrupted();
}

static Machine describeMachine(Operation *kernels, const Target &target) {
  [[maybe_unused]] static const bool initialized = [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
    return true;
  }();
  // PTX 8.0 loads on every CUDA 12 driver.
  return {.triple = "nvptx64-nvidia-cuda",
          .processor =
              target.chip.str() + (hasGroupInstructions(kernels) ? "a" : ""),
          .features = "+ptx80",
          .optimizeFully = true,
          .vectorPieceBits = 32};
}

static FailureOr<CodeObject> buildCodeObject(Operation *kernels,
                                             const Target &target) {
  CodeObject result{.fileName = "kernels.ptx"};
  llvm::raw_string_ostream os(result.bytes);
  if (failed(emitCode(kernels, describeMachine(kernels, target),
                      CodeKind::Assembly, os)))
    return failure();
  return result;
}

const InstructionSet nvptxInstructionSet{
    .pipelineName = "kvq-to-nvvm",
    .registerTranslation = registerNVVMDialectTranslation,
    .createLaneConversion = createConvertKVQToNVVMPass,
    .createLLVMConversion = createNVVMConversion,
    .describeMachine = describeMachine,
    .buildCodeObject = buildCodeObject};

} // namespace mlir::kvq
