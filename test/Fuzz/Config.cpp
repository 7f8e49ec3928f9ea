// A model's config.json: what is read must give a plan that adds up, and print.

#include "Context.h"
#include "kvq/Compiler/Model.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::kvq;
using ::kvq::fuzzing::require;

static void usePlan(const ModelPlan &plan) {
  int64_t bytes = 0;
  for (const PlannedLayer &layer : plan.layers) {
    require((layer.kind != LayerKind::NoCache) ==
                plan.bundles.contains(layer.decode),
            "just the layers with a cache have a bundle");
    bytes += layer.bytesPerToken;
  }
  require(bytes > 0 && bytes == plan.capacities.front().bytesPerToken,
          "the layers' bytes add up");
  require(!toReport(plan).empty(), "a plan has a report");
  require(!errorToBool(llvm::json::parse(toJson(plan)).takeError()),
          "a plan prints as JSON");
}

bool ::kvq::fuzzing::fuzz(std::string_view input) {
  // The length varies the flags, so that a seed stays a plain config.
  const bool isOdd = input.size() % 2 != 0;
  const ModelOptions options = {
      .config = asFile(input), .ranks = isOdd ? 2 : 1, .memory = "40GiB"};
  const LayerConfig common = {.preset = isOdd ? "ultraquant_4bit"
                                              : "turboquant_3bit_nc",
                              .layout = "soa",
                              .blockSize = 32,
                              .maxQueryLength = 64};
  return withContext([&](MLIRContext &context) {
    llvm::SourceMgr sources;
    const FailureOr<ModelPlan> plan =
        planModel(UnknownLoc::get(&context), sources, options, common);
    if (succeeded(plan))
      usePlan(*plan);
    return succeeded(plan);
  });
}
