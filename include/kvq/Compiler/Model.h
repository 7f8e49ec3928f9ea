// What kvq-compile --model does: from a Hugging Face config to every layer's
// kernels. Failures come with a diagnostic.

#ifndef KVQ_COMPILER_MODEL_H
#define KVQ_COMPILER_MODEL_H

#include "kvq/Compiler/Compiler.h"
#include "llvm/Support/SourceMgr.h"

#include <map>

namespace mlir::kvq {

struct ModelOptions {
  /// A config.json, the folder that holds one, or the JSON itself.
  std::string config;
  /// The known model type to read it as, in place of its own.
  std::optional<std::string> like;
  /// The ranks of tensor parallelism.
  int64_t ranks = 1;
  /// The layers that stay unquantized: "none", or indices and the word
  /// "boundary" with commas between.
  std::optional<std::string> skipLayers;
  /// What one rank has for its caches, such as "40GiB".
  std::optional<std::string> memory;
  /// The tokens of one conversation, in place of the config's most.
  std::optional<int64_t> context;
};

enum class LayerKind : uint8_t { Full, Sliding, NoCache };

struct PlannedLayer {
  LayerKind kind = LayerKind::NoCache;
  /// It keeps the model's dtype in place of the chosen format.
  bool isSkipped = false;
  /// A preset's name, or "custom".
  std::string format;
  /// 0 if it has no cache of its own.
  int64_t bytesPerToken = 0;
  /// Those that each conversation also keeps in 16 bits.
  int64_t rawTokens = 0;
  /// The earlier layer whose cache it reads, and does not store to.
  std::optional<int64_t> cacheOf;
  /// Keys of ModelPlan::bundles; empty if there is no such bundle.
  std::string decode, prefill;
  /// For MLA, the same for a prompt with nothing cached, on expanded heads.
  std::string fresh;
};

/// What one rank's caches take in one format.
struct Capacity {
  std::string format;
  int64_t bytesPerToken = 0;
  std::optional<int64_t> bytesPerConversation, tokens, conversations;
};

struct ModelPlan {
  std::string modelType;
  int64_t ranks = 1;
  /// The most ranks that hold one KV head.
  int64_t kvHeadCopies = 1;
  std::optional<int64_t> memory, context;
  /// The chosen format's attribute.
  std::string format;
  std::vector<PlannedLayer> layers;
  /// How many of the last `layers` are further loops over earlier ones.
  int64_t layersOfFurtherLoops = 0;
  /// Each distinct program of one rank, by the name of its folder.
  std::map<std::string, LayerConfig> bundles;
  /// As planned, then with every layer in BF16, and in FP8.
  std::vector<Capacity> capacities;
};

/// `common` has what the config does not say: the format, the block size and
/// prefill's options. An empty dtype means the config's. The config's text goes
/// into `sources`, for diagnostics to quote.
FailureOr<ModelPlan> planModel(Location loc, llvm::SourceMgr &sources,
                               const ModelOptions &options, LayerConfig common);

/// Writes each bundle into its folder of `directory`, and then model.json. It
/// writes nothing unless all compile.
LogicalResult compileModel(Location loc, const ModelPlan &plan,
                           const Backend &backend, StringRef directory);

/// The tables for people.
std::string toReport(const ModelPlan &plan);
/// The contents of model.json.
std::string toJson(const ModelPlan &plan);

} // namespace mlir::kvq

#endif // KVQ_COMPILER_MODEL_H
