// From the lane level to PTX, which the driver compiles when it loads a bundle.

#include "InstructionSet.h"
#include "kvq/Conversion/GPUPasses.h"
#include "kvq/Dialect/Tile/IR/Tile.h"

#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "llvm/Support/TargetSelect.h"

namespace mlir::kvq {

static std::unique_ptr<Pass> createNVVMConversion(const Target &) {
  ConvertGpuOpsToNVVMOpsOptions options;
  options.indexBitwidth = 32;
  return createConvertGpuOpsToNVVMOps(options);
}

/// More static LDS needs PTX for this very chip, which no later one loads.
static bool fitsPortableLds(LLVM::LLVMFuncOp kernel, const Target &target,
                            SymbolTableCollection &symbols) {
  llvm::SmallDenseSet<LLVM::GlobalOp> globals;
  kernel.walk(
      [&](LLVM::AddressOfOp op) { globals.insert(op.getGlobal(symbols)); });
  int64_t bytes = 0;
  for (LLVM::GlobalOp global : globals)
    if (global && global.getAddrSpace() == tile::ldsAddressSpace)
      bytes += DataLayout().getTypeSize(global.getType());
  return bytes <= target.maxLdsBytesPerWorkgroup;
}

static Machine describeMachine(Operation *kernels, const Target &target) {
  [[maybe_unused]] static const bool initialized = [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
    return true;
  }();
  SymbolTableCollection symbols;
  bool isPortable =
      llvm::all_of(kernels->getRegion(0).getOps<LLVM::LLVMFuncOp>(),
                   [&](LLVM::LLVMFuncOp kernel) {
                     return fitsPortableLds(kernel, target, symbols);
                   });
  // PTX 8.0 loads on every CUDA 12 driver.
  return {.triple = "nvptx64-nvidia-cuda",
          .processor = target.chip.str() + (isPortable ? "" : "a"),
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
