// From the lane level to an HSA code object.

#include "InstructionSet.h"
#include "PackedFp32.h"
#include "ScalarSpills.h"
#include "kvq/Conversion/GPUPasses.h"
#include "kvq/Target/Linker.h"

#include "mlir/Conversion/GPUToROCDL/GPUToROCDLPass.h"
#include "mlir/Target/LLVMIR/Dialect/ROCDL/ROCDLToLLVMIRTranslation.h"
#include "llvm/BinaryFormat/MsgPackDocument.h"
#include "llvm/IR/Module.h"
#include "llvm/Object/ELF.h"
#include "llvm/Support/TargetSelect.h"

namespace mlir::kvq {

static std::unique_ptr<Pass> createROCDLConversion(const Target &target) {
  ConvertGpuOpsToROCDLOpsOptions options;
  options.chipset = target.chip;
  options.indexBitwidth = 32;
  return createConvertGpuOpsToROCDLOps(options);
}

static int64_t countThreads(const llvm::Function &kernel) {
  StringRef range =
      kernel.getFnAttribute("amdgpu-flat-work-group-size").getValueAsString();
  int64_t most = 0;
  return range.split(',').second.getAsInteger(10, most) ? INT64_MAX : most;
}

static void prepareKernels(llvm::Module &module) {
  constexpr int64_t threadsOfAllSimds = 4 * 64;
  // Version 5 loads on every ROCm that knows these chips.
  module.addModuleFlag(llvm::Module::Error, "amdhsa_code_object_version", 500);
  for (llvm::Function &kernel : module) {
    if (kernel.isDeclaration())
      continue;
    kernel.addFnAttr("amdgpu-no-implicitarg-ptr");
    // IEEE mode only tells signalling NaNs from quiet ones. It costs a maximum
    // an extra instruction for each operand that may be either.
    kernel.addFnAttr("amdgpu-ieee", "false");
    // In ordinary registers, MFMA results need no copy before the softmax. Only
    // a workgroup of one wave for each SIMD has room for the other kind too.
    if (countThreads(kernel) > threadsOfAllSimds)
      kernel.addFnAttr("amdgpu-agpr-alloc", "0");
  }
}

/// What an object file, which LLVM has just written, says of each kernel.
static llvm::msgpack::ArrayDocNode
readKernels(StringRef object, llvm::msgpack::Document &document) {
  auto file = cantFail(llvm::object::ELF64LEFile::create(object));
  for (const auto &section : cantFail(file.sections())) {
    if (section.sh_type != llvm::ELF::SHT_NOTE)
      continue;
    llvm::Error error = llvm::Error::success();
    for (const auto &note : file.notes(section, error))
      if (note.getType() == llvm::ELF::NT_AMDGPU_METADATA)
        document.readFromBlob(note.getDescAsStringRef(section.sh_addralign),
                              /*Multi=*/false);
    cantFail(std::move(error));
  }
  return document.getRoot().getMap(/*Convert=*/true)["amdhsa.kernels"].getArray(
      /*Convert=*/true);
}

/// LLVM's scheduler fills all registers, and the allocator may then lack a few.
/// Such a kernel tries the other schedulers, and ends with the usual one.
static bool rescheduleKernelsThatSpill(llvm::Module &module, StringRef object) {
  constexpr uint64_t mostCurableSpills = 32;
  constexpr StringLiteral attribute = "amdgpu-sched-strategy";
  constexpr std::array<StringLiteral, 5> strategies{
      "", "max-ilp", "iterative-maxocc", "iterative-minreg", "max-occupancy"};
  bool isChanged = false;
  llvm::msgpack::Document document;
  for (auto &entry : readKernels(object, document)) {
    llvm::Function *kernel =
        module.getFunction(entry.getMap()[".name"].getString());
    uint64_t spills = entry.getMap()[".vgpr_spill_count"].getUInt();
    const auto *tried = llvm::find(
        strategies, kernel->getFnAttribute(attribute).getValueAsString());
    if (spills == 0 || tried == &strategies.back() ||
        (tried->empty() && spills > mostCurableSpills))
      continue;
    kernel->addFnAttr(attribute, *std::next(tried));
    isChanged = true;
  }
  return isChanged;
}

static bool relieveScalarRegisters(llvm::Module &module, StringRef object) {
  constexpr StringLiteral isRelieved = "kvq-rereads-arguments";
  bool isChanged = false;
  llvm::msgpack::Document document;
  for (auto &entry : readKernels(object, document)) {
    llvm::Function *kernel =
        module.getFunction(entry.getMap()[".name"].getString());
    if (entry.getMap()[".sgpr_spill_count"].getUInt() == 0 ||
        kernel->hasFnAttribute(isRelieved))
      continue;
    rereadArguments(*kernel);
    kernel->addFnAttr(isRelieved);
    isChanged = true;
  }
  return isChanged;
}

static Machine describeMachine(Operation * /*kernels*/, const Target &target) {
  [[maybe_unused]] static const bool initialized = [] {
    LLVMInitializeAMDGPUTargetInfo();
    LLVMInitializeAMDGPUTarget();
    LLVMInitializeAMDGPUTargetMC();
    LLVMInitializeAMDGPUAsmPrinter();
    return true;
  }();
  Machine machine = {.triple = "amdgcn-amd-amdhsa",
                     .processor = target.chip.str(),
                     .optimizeFully = true,
                     .vectorPieceBits = 64,
                     .prepare = prepareKernels};
  if (target.hasPackedFp32Fault)
    machine.complete = [](llvm::Module &module) {
      hideHighHalves(module);
      return success();
    };
  machine.revise = [&target](llvm::Module &module, StringRef object) {
    return (target.hasPackedFp32Fault &&
            unpackKernelsWithOpSel(module, object)) ||
           relieveScalarRegisters(module, object) ||
           rescheduleKernelsThatSpill(module, object);
  };
  return machine;
}

static Resources readResources(llvm::msgpack::MapDocNode &kernel,
                               const Target &target) {
  auto read = [&](StringRef key) {
    return static_cast<int64_t>(kernel[key].getUInt());
  };
  constexpr int64_t registerGranule = 8;
  int64_t registers = read(".vgpr_count");
  int64_t lds = read(".group_segment_fixed_size");
  int64_t waves = read(".max_flat_workgroup_size") / target.lanes;
  int64_t wavesPerSimd = std::min<int64_t>(
      target.maxWavesPerSimd,
      target.registersPerSimd /
          llvm::alignTo(std::max<int64_t>(registers, 1), registerGranule));
  int64_t workgroups = wavesPerSimd * target.simdsPerUnit / waves;
  if (lds > 0)
    workgroups = std::min(workgroups, target.ldsBytesPerUnit / lds);
  return {{"vgprs", registers},
          {"sgprs", read(".sgpr_count")},
          {"lds_bytes", lds},
          {"spills", read(".vgpr_spill_count") + read(".sgpr_spill_count")},
          {"private_bytes", read(".private_segment_fixed_size")},
          {"waves_per_cu", workgroups * waves}};
}

static FailureOr<CodeObject> buildCodeObject(Operation *kernels,
                                             const Target &target) {
  std::string object;
  llvm::raw_string_ostream os(object);
  if (failed(emitCode(kernels, describeMachine(kernels, target),
                      CodeKind::Object, os)))
    return failure();
  FailureOr<std::string> linked = linkSharedObject(kernels->getLoc(), object);
  if (failed(linked))
    return failure();
  CodeObject result{.fileName = "kernels.hsaco", .bytes = std::move(*linked)};

  llvm::msgpack::Document document;
  for (auto &kernel : readKernels(result.bytes, document))
    result.resources[kernel.getMap()[".name"].getString().str()] =
        readResources(kernel.getMap(), target);
  return result;
}

const InstructionSet amdgpuInstructionSet{
    .pipelineName = "kvq-to-rocdl",
    .registerTranslation = registerROCDLDialectTranslation,
    .createLaneConversion = createConvertKVQToAMDGPUPass,
    .createLLVMConversion = createROCDLConversion,
    .describeMachine = describeMachine,
    .buildCodeObject = buildCodeObject};

} // namespace mlir::kvq
