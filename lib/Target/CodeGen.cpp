#include "kvq/Target/CodeGen.h"

#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/Transforms/Scalar/Scalarizer.h"
#include "llvm/Transforms/Utils/Cloning.h"

namespace mlir::kvq {

static std::unique_ptr<llvm::TargetMachine>
createTargetMachine(Location loc, const Machine &machine) {
  const llvm::Triple triple(machine.triple);
  std::string error;
  const llvm::Target *target =
      llvm::TargetRegistry::lookupTarget(triple, error);
  if (!target) {
    emitError(loc) << "cannot generate code for " << machine.triple << ": "
                   << error;
    return nullptr;
  }
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  return std::unique_ptr<llvm::TargetMachine>(target->createTargetMachine(
      triple, machine.processor, machine.features, options, llvm::Reloc::PIC_,
      std::nullopt,
      machine.optimizeFully ? llvm::CodeGenOptLevel::Default
                            : llvm::CodeGenOptLevel::Less));
}

static void optimize(llvm::Module &module, llvm::TargetMachine &generator,
                     const Machine &machine) {
  // Unrolling would take most of the compile time, and a kernel's registers.
  llvm::PipelineTuningOptions tuning;
  tuning.LoopUnrolling = false;
  tuning.LoopInterleaving = false;
  llvm::PassBuilder builder(&generator, tuning);
  if (machine.vectorPieceBits != 0)
    builder.registerPipelineStartEPCallback([&](llvm::ModulePassManager &passes,
                                                llvm::OptimizationLevel) {
      passes.addPass(llvm::createModuleToFunctionPassAdaptor(
          llvm::ScalarizerPass({.ScalarizeMinBits = machine.vectorPieceBits})));
    });
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager callGraph;
  llvm::ModuleAnalysisManager modules;
  builder.registerLoopAnalyses(loops);
  builder.registerFunctionAnalyses(functions);
  builder.registerCGSCCAnalyses(callGraph);
  builder.registerModuleAnalyses(modules);
  builder.crossRegisterProxies(loops, functions, callGraph, modules);
  builder
      .buildPerModuleDefaultPipeline(machine.optimizeFully
                                         ? llvm::OptimizationLevel::O2
                                         : llvm::OptimizationLevel::O1)
      .run(module, modules);
}

static LogicalResult generate(Location loc, llvm::Module &module,
                              llvm::TargetMachine &generator, CodeKind kind,
                              raw_ostream &os) {
  if (kind == CodeKind::LLVM) {
    os << module;
    return success();
  }
  llvm::buffer_ostream seekable(os);
  llvm::legacy::PassManager passes;
  if (generator.addPassesToEmitFile(passes, seekable, nullptr,
                                    kind == CodeKind::Object
                                        ? llvm::CodeGenFileType::ObjectFile
                                        : llvm::CodeGenFileType::AssemblyFile))
    return emitError(loc) << "cannot emit code for "
                          << generator.getTargetTriple().str();
  passes.run(module);
  return success();
}

LogicalResult emitCode(Operation *module, const Machine &machine, CodeKind kind,
                       raw_ostream &os) {
  const auto generator = createTargetMachine(module->getLoc(), machine);
  if (!generator)
    return failure();
  llvm::LLVMContext context;
  const auto translated = translateModuleToLLVMIR(module, context, "kvq");
  if (!translated)
    return failure();
  translated->setTargetTriple(generator->getTargetTriple());
  translated->setDataLayout(generator->createDataLayout());
  if (machine.prepare)
    machine.prepare(*translated);
  optimize(*translated, *generator, machine);
  if (machine.complete && failed(machine.complete(*translated)))
    return failure();

  const Location loc = module->getLoc();
  while (machine.revise) {
    // Code generation consumes its module.
    std::string object;
    llvm::raw_string_ostream objectStream(object);
    if (failed(generate(loc, *llvm::CloneModule(*translated), *generator,
                        CodeKind::Object, objectStream)))
      return failure();
    if (machine.revise(*translated, object))
      continue;
    if (kind != CodeKind::Object)
      break;
    os << object;
    return success();
  }
  return generate(loc, *translated, *generator, kind, os);
}

} // namespace mlir::kvq
