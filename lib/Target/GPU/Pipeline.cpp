#include "Pipeline.h"

#include "InstructionSet.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Dialect/KVQ/Transforms/Passes.h"
#include "kvq/Dialect/Lane/IR/Lane.h"
#include "kvq/Dialect/Lane/Transforms/Passes.h"
#include "kvq/Dialect/Tile/IR/Tile.h"
#include "kvq/Dialect/Tile/Transforms/Passes.h"
#include "kvq/Dialect/Workgroup/IR/Workgroup.h"
#include "kvq/Dialect/Workgroup/Transforms/Passes.h"
#include "kvq/Target/ChipNames.h"

#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Target/LLVMIR/Dialect/GPU/GPUToLLVMIRTranslation.h"
#include "mlir/Transforms/Passes.h"

namespace mlir::kvq {

static constexpr std::array allIsas{Isa::AMDGPU, Isa::NVPTX};

const InstructionSet &instructionSetOf(Isa isa) {
  return isa == Isa::AMDGPU ? amdgpuInstructionSet : nvptxInstructionSet;
}

static OpPassManager &onKernels(OpPassManager &passes) {
  return passes.nest<gpu::GPUModuleOp>();
}

static void addScheduleSelection(OpPassManager &passes,
                                 const ScheduleOptions &options) {
  passes.addPass(createSelectSchedulePass(options.forPass(), options.tuned));
}

static void addSelection(OpPassManager &passes, const Target &target,
                         const GPUPipelineOptions &options) {
  // No kernel copies a stack of caches, whatever its result is called.
  passes.addPass(createUnstackCachesPass({.anyName = true}));
  passes.addPass(createFuseRowsPass());
  passes.addPass(createSelectLoweringPass(
      {target.chip.str(), options.key, options.value, options.pairLut,
       options.scaledMfma, options.wideMfma, options.queryTerms,
       options.productBits, options.remarks}));
  addScheduleSelection(passes, options);
}

static void addTiling(OpPassManager &passes) {
  addExpansionPasses(passes);
  OpPassManager &functions = onKernels(passes);
  functions.addPass(createAllocateLdsPass());
  functions.addPass(tile::createInsertBarriersPass());
}

static void addScheduling(OpPassManager &passes,
                          const GPUPipelineOptions &options) {
  OpPassManager &kernels = onKernels(passes);
  kernels.addPass(tile::createDivideWorkPass());
  if (options.prefetch)
    kernels.addPass(tile::createPrefetchPass());
  kernels.addPass(createCSEPass());
  kernels.addPass(tile::createOrderWideTilesPass());
}

static void addDistribution(OpPassManager &passes) {
  OpPassManager &kernels = onKernels(passes);
  kernels.addPass(createDistributeToLanesPass());
  kernels.addPass(createCSEPass());
  kernels.addPass(lane::createSinkToWavesPass());
  kernels.addPass(lane::createRecomputeIndicesPass());
  kernels.addPass(lane::createInterleaveDecodePass());
}

static void addLoweringToLLVM(OpPassManager &passes, const Target &target) {
  OpPassManager &kernels = onKernels(passes);
  kernels.addPass(createSCFToControlFlowPass());
  kernels.addPass(instructionSetOf(target.isa).createLLVMConversion(target));
  kernels.addPass(createReconcileUnrealizedCastsPass());
}

/// Whether every graph op has its kernels, and no op in them `matches`.
static bool isTiledWithout(ModuleOp module,
                           function_ref<bool(Operation *)> matches) {
  auto visit = [&](Operation *op) {
    bool isUntiled = needsCode(op) && !op->hasAttr(tile::kernelsAttrName);
    return isUntiled || matches(op) ? WalkResult::interrupt()
                                    : WalkResult::advance();
  };
  return !module.walk(visit).wasInterrupted();
}

static bool isWorkDivided(ModuleOp module) {
  return isTiledWithout(module,
                        llvm::IsaPred<tile::ForEachSplitOp, wg::KernelOp>);
}

static bool isDistributed(ModuleOp module) {
  return isTiledWithout(module, [](Operation *op) {
    return isa_and_present<tile::TileDialect, wg::WorkgroupDialect>(
        op->getDialect());
  });
}

SmallVector<Stage> getGPUStages(const Target &target,
                                const GPUPipelineOptions &options) {
  using Passes = OpPassManager &;
  return {{"lowering", [&](Passes p) { addSelection(p, target, options); }},
          {"workgroup",
           [&](Passes p) {
             p.addPass(createOutlineKernelsPass({target.chip.str()}));
           }},
          {"tile", addTiling, nullptr, isWorkDivided},
          {"scheduled", [&](Passes p) { addScheduling(p, options); }, nullptr,
           isDistributed},
          {"lane", addDistribution, nullptr, isDistributed},
          {"target",
           [&](Passes p) {
             onKernels(p).addPass(
                 instructionSetOf(target.isa).createLaneConversion());
           }},
          {"isa", [&](Passes p) { addLoweringToLLVM(p, target); }}};
}

static void registerPipeline(Isa isa) {
  auto build = [isa](OpPassManager &passes, StringRef text,
                     function_ref<LogicalResult(const Twine &)> reportError) {
    GPUPipelineOptions options;
    if (failed(options.parseFromString(text)))
      return failure();
    SmallVector<StringRef> chips;
    for (const Target &target : allTargets()) {
      if (target.isa != isa)
        continue;
      chips.push_back(target.chip);
      if (target.chip != canonicalChip(options.chip))
        continue;
      passes.addPass(createCheckFormatsPass());
      passes.addPass(createFuseRotationPass());
      for (const Stage &stage : getGPUStages(target, options))
        stage.addPasses(passes);
      return success();
    }
    return reportError("expected chip to be one of " + llvm::join(chips, ", ") +
                       ", but got '" + options.chip + "'");
  };
  registerPassPipeline(
      instructionSetOf(isa).pipelineName,
      "Lower graph-level kvq ops to GPU kernels in the LLVM dialect", build,
      [](function_ref<void(const mlir::detail::PassOptions &)> describe) {
        describe(GPUPipelineOptions());
      });
}

void registerGPUDialects(DialectRegistry &registry) {
  registry.insert<wg::WorkgroupDialect, tile::TileDialect, lane::LaneDialect>();
  registerGPUDialectTranslation(registry);
  for (Isa isa : allIsas)
    instructionSetOf(isa).registerTranslation(registry);
}

namespace {
struct ChipOption : PassPipelineOptions<ChipOption> {
  Option<std::string> chip{*this, "chip",
                           llvm::cl::desc("The GPU to compile for")};
};
} // namespace

void registerGPUPasses() {
  registerGPUConversionPasses();
  wg::registerWorkgroupPasses();
  tile::registerTilePasses();
  lane::registerLanePasses();
  for (Isa isa : allIsas)
    registerPipeline(isa);
  PassPipelineRegistration<ScheduleOptions>(
      "kvq-tile-gqa", "Choose attention's schedules, and build its kernels",
      [](OpPassManager &passes, const ScheduleOptions &options) {
        addScheduleSelection(passes, options);
        passes.addPass(createOutlineKernelsPass({.only = "paged_attention"}));
        addTiling(passes);
      });
  PassPipelineRegistration<ChipOption>(
      "kvq-tile-store", "Build the kernel of each kvq.store",
      [](OpPassManager &passes, const ChipOption &option) {
        passes.addPass(createOutlineKernelsPass({option.chip, "store"}));
        addTiling(passes);
      });
}

} // namespace mlir::kvq
