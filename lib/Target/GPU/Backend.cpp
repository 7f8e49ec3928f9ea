// From kernels to a bundle.

#include "Entries.h"
#include "InstructionSet.h"
#include "Pipeline.h"
#include "StepDown.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Dialect/Tile/IR/Tile.h"
#include "kvq/Support/Limits.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace mlir::kvq {

namespace bundle = ::kvq::bundle;

static void warnOfSpills(gpu::GPUModuleOp kernels, const CodeObject &code) {
  for (auto kernel : kernels.getOps<LLVM::LLVMFuncOp>()) {
    auto report = code.resources.find(kernel.getName().str());
    if (report != code.resources.end() && report->second.at("spills") > 0)
      emitWarning(kernel.getLoc())
          << kernel.getName() << " spills " << report->second.at("spills")
          << " registers, which makes it slow";
  }
}

/// An op of an edited kernel may have become a call of a vendor's device
/// library, and the bundle would then fail to load.
static LogicalResult checkCalls(gpu::GPUModuleOp kernels) {
  auto check = [&](LLVM::CallOp call) -> WalkResult {
    auto callee =
        call.getCallee()
            ? kernels.lookupSymbol<LLVM::LLVMFuncOp>(*call.getCallee())
            : nullptr;
    if (!callee || !callee.isExternal() ||
        callee.getName().starts_with("llvm."))
      return WalkResult::advance();
    return emitError(call.getLoc()) << "expected a kernel that needs no device "
                                       "library, but got a call of "
                                    << callee.getName();
  };
  return failure(kernels.walk(check).wasInterrupted());
}

static bool reachesReturn(Operation *user) {
  return isa<func::ReturnOp>(user) ||
         (isa<ViewAsCacheOp, ViewAsBytesOp>(user) &&
          llvm::any_of(user->getUsers(), reachesReturn));
}

/// Whether an entry would be wrong without code for `op`. Any other only
/// describes the tensors of ops with kernels.
static bool mustRun(Operation &op) {
  if (isa<func::ReturnOp, ViewAsCacheOp, ViewAsBytesOp>(op))
    return false;
  return needsCode(&op) || !isMemoryEffectFree(&op) ||
         llvm::any_of(op.getUsers(), reachesReturn);
}

/// The module of kernels, once every op that computes has one.
static FailureOr<gpu::GPUModuleOp> findKernels(ModuleOp module,
                                               const Target &target) {
  for (auto function : module.getOps<func::FuncOp>())
    for (Operation &op : function.getOps())
      if (!op.hasAttr(tile::kernelsAttrName) && mustRun(op))
        return op.emitOpError()
               << "has no kernel on " << target.chip
               << "; expected only kvq ops (--chip cpu runs any op)";
  auto modules = module.getOps<gpu::GPUModuleOp>();
  if (modules.empty())
    return emitError(module.getLoc())
           << "expected a kvq op that is not a view, but got none";
  if (!llvm::hasSingleElement(modules))
    return emitError((*std::next(modules.begin())).getLoc())
           << "expected one gpu.module, but got a second";
  return *modules.begin();
}

namespace {
class GPUBackend final : public Backend {
public:
  explicit GPUBackend(const Target &target)
      : target(target), isa(instructionSetOf(target.isa)) {}

  SmallVector<Stage> getStages() const override {
    auto printAs = [this](CodeKind kind) {
      return [this, kind](ModuleOp module, raw_ostream &os) {
        FailureOr<gpu::GPUModuleOp> kernels = findKernels(module, target);
        if (failed(kernels))
          return failure();
        return emitCode(*kernels, isa.describeMachine(*kernels, target), kind,
                        os);
      };
    };
    SmallVector<Stage> stages = getGPUStages(target, options);
    stages.push_back({"llvm", nullptr, printAs(CodeKind::LLVM)});
    stages.push_back({"asm", nullptr, printAs(CodeKind::Assembly)});
    return stages;
  }

  bool holdsKernels(Operation *op) const override {
    return llvm::isa<gpu::GPUModuleOp>(op) && op->hasAttr(tile::chipAttrName);
  }

  std::optional<std::string> findTuningObstacle() const override {
    if (overridesTuning(options.forPass()))
      return "expected no --splits and no option of the schedule but "
             "workgroups, but got one";
    return std::nullopt;
  }

  FailureOr<Bundle> build(ModuleOp module, std::vector<bundle::Entry> entries,
                          StageRunner run) const override {
    FailureOr<CompiledProgram> program = compile(module, run);
    if (failed(program))
      return failure();
    auto kernels = *program->module.getOps<gpu::GPUModuleOp>().begin();
    CodeObject &code = program->code;
    if (failed(describeLaunches(program->module, kernels, code, entries)))
      return failure();
    warnOfSpills(kernels, code);
    return Bundle{{.chip = target.chip.str(),
                   .codeObject = code.fileName,
                   .entries = std::move(entries)},
                  std::move(code.bytes)};
  }

  GPUPipelineOptions options;

private:
  /// Only AMD's code reports its spills, and only the search's own choice may
  /// be undone.
  bool mayStepDown(ModuleOp module) const {
    auto findGiven = [](Operation *op) {
      return WalkResult(failure(op->hasAttr(tile::schedulesAttrName) ||
                                op->hasAttr(tile::kernelsAttrName)));
    };
    return target.isa == Isa::AMDGPU && !overridesTuning(options.forPass()) &&
           !module.walk(findGiven).wasInterrupted();
  }

  FailureOr<CompiledProgram> compile(ModuleOp module, StageRunner run) const {
    const SmallVector<Stage> stages = getStages();
    auto generate = [&](ModuleOp scheduled) -> FailureOr<CodeObject> {
      if (failed(run(scheduled, ArrayRef(stages).drop_front())))
        return failure();
      FailureOr<gpu::GPUModuleOp> kernels = findKernels(scheduled, target);
      if (failed(kernels) || failed(checkCalls(*kernels)))
        return failure();
      return isa.buildCodeObject(*kernels, target);
    };
    const bool keepsCopy = mayStepDown(module);
    if (failed(run(module, stages.front())))
      return failure();
    const OwningOpRef<ModuleOp> scheduled =
        keepsCopy ? module.clone() : nullptr;
    FailureOr<CodeObject> code = generate(module);
    if (failed(code))
      return failure();
    CompiledProgram first{module, std::move(*code)};
    if (!scheduled)
      return first;
    return stepDown(*scheduled, std::move(first), options.tuned, generate);
  }

  const Target &target;
  const InstructionSet &isa;
};
} // namespace

std::unique_ptr<Backend> createGPUBackend(Location loc, const Target &target,
                                          const BackendOptions &options) {
  auto backend = std::make_unique<GPUBackend>(target);
  std::string error;
  llvm::raw_string_ostream errorStream(error);
  if (failed(backend->options.parseFromString(options.pipelineOptions,
                                              errorStream))) {
    emitError(loc) << "cannot parse --pipeline-options '"
                   << options.pipelineOptions << "': "
                   << (error.empty() ? "a value is not of its option's type"
                                     : StringRef(error).trim());
    return nullptr;
  }
  const std::string &chip = backend->options.chip;
  if (!chip.empty() && chip != target.chip) {
    emitError(loc) << "expected --pipeline-options to name no chip but "
                   << target.chip << ", but got " << chip;
    return nullptr;
  }
  if (options.splits > limits::gpuDivisions) {
    emitError(loc) << "expected --splits of at most " << limits::gpuDivisions
                   << " on a GPU, but got " << *options.splits;
    return nullptr;
  }
  if (options.splits)
    backend->options.splits = *options.splits;
  backend->options.tuned = options.tuned;
  return backend;
}

} // namespace mlir::kvq
