// From kernels to a bundle.

#include "InstructionSet.h"
#include "Pipeline.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/Tile/IR/Tile.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace mlir::kvq {

namespace bundle = ::kvq::bundle;

static bundle::Tensor &tensorNamed(bundle::Entry &entry, StringRef name) {
  return *llvm::find_if(entry.tensors, [&](const bundle::Tensor &tensor) {
    return tensor.name == name;
  });
}

static bundle::Formula toFormula(tile::CountAttr count, bundle::Entry &entry) {
  bundle::Formula formula{.constant = count.getBase(),
                          .divisor = count.getDivisor()};
  auto addTerm = [&](int64_t factor, StringRef tensor) {
    const bundle::Extent &rows = tensorNamed(entry, tensor).shape[0];
    if (const auto *fixed = std::get_if<int64_t>(&rows))
      formula.constant += factor * *fixed;
    else if (factor != 0)
      formula.factors[std::get<std::string>(rows)] += factor;
  };
  addTerm(count.getFactor(), count.getTensor());
  if (StringAttr second = count.getSecondTensor())
    addTerm(count.getSecondFactor(), second);
  return formula;
}

/// The ops of an entry run one after another, so they share one scratch.
static void reserveScratch(bundle::Entry &entry, tile::CountAttr bytes) {
  bundle::Formula needed = toFormula(bytes, entry);
  bundle::Formula &total = entry.scratchBytes;
  total.constant = std::max(total.constant, needed.constant);
  for (const auto &[extent, factor] : needed.factors)
    total.factors[extent] = std::max(total.factors[extent], factor);
}

static bundle::Argument describeArgument(tile::ArgumentAttr argument,
                                         bundle::Entry &entry) {
  using Kind = bundle::Argument::Kind;
  std::string name = argument.getTensor().str();
  switch (argument.getSource()) {
  case tile::Source::Scratch:
    return {Kind::Scratch};
  case tile::Source::Extent:
    return {Kind::Extent, name, argument.getDimension()};
  case tile::Source::Stride:
    if (argument.getAlignment() != 0)
      tensorNamed(entry, name).innerAlignment = argument.getAlignment();
    return {Kind::ByteStride, name, argument.getDimension()};
  case tile::Source::Pointer:
    int64_t &alignment = tensorNamed(entry, name).alignment;
    alignment = std::max<int64_t>(alignment, argument.getAlignment());
    return {Kind::Pointer, name};
  }
  llvm_unreachable("unknown source");
}

static bundle::Launch describeLaunch(LLVM::LLVMFuncOp kernel,
                                     const CodeObject &code,
                                     bundle::Entry &entry) {
  bundle::Formula one{.constant = 1};
  auto grid = kernel->getAttrOfType<tile::CountAttr>(tile::gridAttrName);
  auto size = kernel->getAttrOfType<DenseI32ArrayAttr>(
      gpu::GPUDialect::KnownBlockSizeAttrHelper::getNameStr());
  bundle::Launch launch{
      .kernel = kernel.getName().str(),
      .grid = {toFormula(grid, entry), one, one},
      .workgroup = {size[0], 1, 1},
  };
  if (auto report = code.resources.find(launch.kernel);
      report != code.resources.end())
    launch.resources = report->second;
  if (auto spills = launch.resources.find("spills");
      spills != launch.resources.end() && spills->second > 0)
    emitWarning(kernel.getLoc())
        << launch.kernel << " spills " << spills->second
        << " registers, which makes it slow";
  for (auto argument : kernel->getAttrOfType<ArrayAttr>(tile::argumentsAttrName)
                           .getAsRange<tile::ArgumentAttr>())
    launch.arguments.push_back(describeArgument(argument, entry));
  return launch;
}

static void describeEntry(func::FuncOp function, gpu::GPUModuleOp kernels,
                          const CodeObject &code, bundle::Entry &entry) {
  for (Operation &op : function.getOps()) {
    if (auto names = op.getAttrOfType<ArrayAttr>(tile::kernelsAttrName))
      for (StringRef name : names.getAsValueRange<StringAttr>())
        entry.launches.push_back(describeLaunch(
            kernels.lookupSymbol<LLVM::LLVMFuncOp>(name), code, entry));
    if (auto bytes = op.getAttrOfType<tile::CountAttr>(tile::scratchAttrName))
      reserveScratch(entry, bytes);
    if (auto reasons = op.getAttrOfType<ArrayAttr>(tile::reasonAttrName))
      for (StringRef reason : reasons.getAsValueRange<StringAttr>())
        entry.remarks.push_back(reason.str());
  }
}

/// The module of kernels, once every op that computes has one.
static FailureOr<gpu::GPUModuleOp> findKernels(ModuleOp module,
                                               const Target &target) {
  for (auto function : module.getOps<func::FuncOp>())
    for (Operation &op : function.getOps())
      if (!op.hasAttr(tile::kernelsAttrName) &&
          !isa<func::ReturnOp, ViewAsCacheOp, ViewAsBytesOp>(op))
        return op.emitOpError()
               << "has no kernel on " << target.chip
               << "; expected only kvq.store, kvq.paged_attention and views "
                  "after --kvq-fuse-rotation (--chip cpu runs any op)";
  auto modules = module.getOps<gpu::GPUModuleOp>();
  if (modules.empty())
    return emitError(module.getLoc())
           << "expected a cache write or an attention op, but got none";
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

  FailureOr<Bundle> finish(ModuleOp module,
                           std::vector<bundle::Entry> entries) const override {
    FailureOr<gpu::GPUModuleOp> kernels = findKernels(module, target);
    if (failed(kernels))
      return failure();
    FailureOr<CodeObject> code = isa.buildCodeObject(*kernels, target);
    if (failed(code))
      return failure();
    for (bundle::Entry &entry : entries)
      describeEntry(module.lookupSymbol<func::FuncOp>(entry.name), *kernels,
                    *code, entry);
    return Bundle{{.chip = target.chip.str(),
                   .codeObject = code->fileName,
                   .entries = std::move(entries)},
                  std::move(code->bytes)};
  }

  GPUPipelineOptions options;

private:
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
  if (options.splits)
    backend->options.splits = std::min<int64_t>(*options.splits, UINT32_MAX);
  return backend;
}

} // namespace mlir::kvq
