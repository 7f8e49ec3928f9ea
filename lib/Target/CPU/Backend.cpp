// The cpu target's stages and its bundle.

#include "CodeGen.h"
#include "Pipeline.h"
#include "kvq/Target/CPU/CPU.h"
#include "kvq/Target/Linker.h"

namespace mlir::kvq {

namespace bundle = ::kvq::bundle;

namespace {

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
      // No tensor crosses a function's boundary now.
      addBufferization(passes, /*acrossFunctions=*/false);
    };
    return {{"buffers", addBuffers},
            {"llvm", addHostLowering, printAs(CodeKind::LLVM)},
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

std::unique_ptr<Backend> createCPUBackend(Location loc,
                                          const BackendOptions &options) {
  if (options.pipelineOptions.empty())
    return std::make_unique<CPUBackend>();
  emitError(loc) << "expected no --pipeline-options for cpu, but got '"
                 << options.pipelineOptions << "'";
  return nullptr;
}

} // namespace mlir::kvq
