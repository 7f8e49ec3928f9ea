// Compiles a plan's bundles, and writes them with their index.

#include "Output.h"
#include "kvq/Compiler/Model.h"
#include "llvm/Support/FileSystem.h"

namespace mlir::kvq {

static void addModel(OutputFiles &files, const std::filesystem::path &directory,
                     const ModelPlan &plan,
                     const std::map<std::string, Bundle> &bundles) {
  const std::filesystem::path index = directory / "model.json";
  files.createDirectories(directory);
  if (llvm::sys::fs::exists(index.string())) {
    refuseForeignIndex(index, "a compiled model's index",
                       {"version", "layers", "bundles"});
    ModelPlan interim = plan;
    interim.bundles.clear();
    for (const auto &[name, bundle] : bundles) {
      const std::string copy =
          addInterimBundle(files, directory / name, bundle);
      interim.bundles[copy] = plan.bundles.at(name);
      for (PlannedLayer &layer : interim.layers)
        for (std::string *folder :
             {&layer.decode, &layer.prefill, &layer.fresh})
          if (*folder == name)
            *folder = copy;
    }
    files.add(index).append(toJson(interim));
  }
  for (const auto &[name, bundle] : bundles)
    addBundle(files, directory / name, bundle);
  files.add(index).append(toJson(plan));
}

LogicalResult compileModel(Location loc, const ModelPlan &plan,
                           const Backend &backend, StringRef directory) {
  std::map<std::string, Bundle> bundles;
  for (const auto &[name, config] : plan.bundles) {
    // Kernels have the same names in every bundle.
    const ScopedDiagnosticHandler nameBundle(
        loc.getContext(), [&](Diagnostic &diagnostic) {
          if (diagnostic.getSeverity() != DiagnosticSeverity::Error)
            diagnostic << " (in " << name << ")";
          return failure();
        });
    const OwningOpRef<ModuleOp> module = buildLayerProgram(loc, config);
    FailureOr<Bundle> bundle =
        module ? compile(*module, backend) : FailureOr<Bundle>();
    if (failed(bundle))
      return emitError(loc)
             << "cannot compile " << name << ", with " << config.queryHeads
             << " query and " << config.kvHeads << " KV heads of size "
             << config.headDim;
    bundles.emplace(name, std::move(*bundle));
  }
  return writeFiles(loc, [&](OutputFiles &files) {
    addModel(files, directory.str(), plan, bundles);
  });
}

} // namespace mlir::kvq
