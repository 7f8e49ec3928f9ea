// From the lane level to PTX, which the driver compiles when it loads a bundle.

#include "InstructionSet.h"
#include "kvq/Conversion/GPUPasses.h"

#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "llvm/Support/TargetSelect.h"

namespace mlir::kvq {

static std::unique_ptr<Pass> createNVVMConversion(const Target &) {
  ConvertGpuOpsToNVVMOpsOptions options;
  options.indexBitwidth = 32;
  return createConvertGpuOpsToNVVMOps(options);
}

static Machine describeMachine(const Target &target) {
  [[maybe_unused]] static const bool initialized = [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
    return true;
  }();
  // PTX 8.0 loads on every CUDA 12 driver.
  return {.triple = "nvptx64-nvidia-cuda",
          .processor = target.chip.str(),
          .features = "+ptx80",
          .optimizeFully = true,
          .vectorPieceBits = 32};
}

static FailureOr<CodeObject> buildCodeObject(Operation *kernels,
                                             const Target &target) {
  CodeObject result{.fileName = "kernels.ptx"};
  llvm::raw_string_ostream os(result.bytes);
  if (failed(
          emitCode(kernels, describeMachine(target), CodeKind::Assembly, os)))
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
