// The cpu target's stages and its bundle.

#include "CodeGen.h"
#include "Pipeline.h"
#include "kvq/Conversion/CPUPasses.h"
#include "kvq/Dialect/Workgroup/IR/Workgroup.h"
#include "kvq/Support/HostFeatures.h"
#include "kvq/Support/Limits.h"
#include "kvq/Target/CPU/CPU.h"
#include "kvq/Target/Linker.h"

namespace mlir::kvq {

namespace bundle = ::kvq::bundle;

namespace {

struct CPUOptions : PassPipelineOptions<CPUOptions> {
  Option<std::string> vectors{*this, "vectors"};
};

class CPUBackend final : public Backend {
public:
  CPUBackend(const VectorUnit &unit, OutlineCPUKernelsPassOptions outlining)
      : unit(unit), outlining(outlining) {}

  SmallVector<Stage> getStages() const override {
    auto printAs = [this](CodeKind kind) {
      return [this, kind](ModuleOp module, raw_ostream &os) {
        return emitHostCode(module, unit, kind, os);
      };
    };
    auto addKernels = [this](OpPassManager &passes) {
      if (unit.exists())
        passes.addPass(createOutlineCPUKernelsPass(outlining));
    };
    auto addVectors = [this](OpPassManager &passes) {
      passes.addPass(createBindCPUArgumentsPass());
      passes.addPass(createConvertKVQToVectorPass({unit.name.str()}));
    };
    auto addBuffers = [](OpPassManager &passes) {
      // No tensor crosses a function's boundary now.
      addBufferization(passes, /*acrossFunctions=*/false);
    };
    return {{"workgroup", addKernels},
            {"vector", addVectors},
            {"buffers", addBuffers},
            {"llvm", addHostLowering, printAs(CodeKind::LLVM)},
            {"asm", nullptr, printAs(CodeKind::Assembly)}};
  }

  bool holdsKernels(Operation *op) const override {
    return isa<wg::KernelOp>(op);
  }

  FailureOr<Bundle> build(ModuleOp module, std::vector<bundle::Entry> entries,
                          StageRunner run) const override {
    if (failed(run(module, getStages())))
      return failure();
    std::string object;
    llvm::raw_string_ostream os(object);
    if (failed(emitHostCode(module, unit, CodeKind::Object, os)))
      return failure();
    FailureOr<std::string> library =
        linkSharedObject(module.getLoc(), object, {"libm.so.6", "libc.so.6"});
    if (failed(library))
      return failure();

    const SymbolTable functions(module);
    for (bundle::Entry &entry : entries) {
      entry.launches = {getCPULaunch(entry.name, entry.tensors)};
      entry.remarks = {describe()};
      emitRemark(module.getLoc()) << entry.name << ": " << entry.remarks[0];
      if (auto reasons = functions.lookup(entry.launches[0].kernel)
                             ->getAttrOfType<ArrayAttr>(tile::reasonAttrName))
        for (const StringRef reason : reasons.getAsValueRange<StringAttr>())
          entry.remarks.push_back(reason.str());
    }
    std::vector<std::string> features;
    // A runtime knows only the architectures that have a vector unit.
    if (unit.exists() || ::kvq::hostHasFeature(unit.architecture))
      features.push_back(unit.architecture.str());
    for (const StringRef extension : unit.extensions)
      features.push_back(extension.str());
    return Bundle{{.chip = "cpu",
                   .codeObject = "kernels.so",
                   .entries = std::move(entries),
                   .features = std::move(features)},
                  std::move(*library)};
  }

private:
  std::string describe() const {
    if (!unit.exists())
      return "reference lowering: one thread, one token at a time, in f32, "
             "with no splits";
    return (unit.name + " kernels, in f32, on the host's threads").str();
  }

  const VectorUnit &unit;
  OutlineCPUKernelsPassOptions outlining;
};

} // namespace

std::unique_ptr<Backend> createCPUBackend(Location loc,
                                          const BackendOptions &options) {
  CPUOptions parsed;
  if (failed(parsed.parseFromString(options.pipelineOptions, llvm::nulls()))) {
    emitError(loc) << "expected no --pipeline-options but vectors=NAME for "
                   << "cpu, but got '" << options.pipelineOptions << "'";
    return nullptr;
  }
  const VectorUnit *unit = findVectorUnit(parsed.vectors, loc);
  if (!unit)
    return nullptr;
  OutlineCPUKernelsPassOptions outlining;
  outlining.tiles = unit->hasTiles;
  if (options.splits)
    outlining.splits = std::min(*options.splits, limits::gpuDivisions);
  return std::make_unique<CPUBackend>(*unit, outlining);
}

} // namespace mlir::kvq
