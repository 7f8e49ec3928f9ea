// What a Hugging Face config says about a model's attention.

#ifndef KVQ_LIB_COMPILER_ARCHITECTURE_H
#define KVQ_LIB_COMPILER_ARCHITECTURE_H

#include "DecoderConfig.h"
#include "kvq/Compiler/Model.h"

namespace mlir::kvq {

/// One layer of the whole model, before it is divided among ranks.
struct AttentionLayer {
  LayerKind kind = LayerKind::NoCache;
  int64_t queryHeads = 0;
  int64_t kvHeads = 0;
  int64_t headDim = 0;
  int64_t valueHeadDim = 0;
  /// Where the config states headDim.
  LocationAttr headDimLoc;
  /// For MLA, the channels of the latent and of the RoPE part. The other sizes
  /// are then those of the heads that it expands to.
  int64_t latentDim = 0, ropeDim = 0;
  /// Whether an indexer chooses the tokens that each query sees.
  bool isSparse = false;
  bool sinks = false;
  std::optional<int64_t> window;
  std::optional<double> softCap;
  /// Unless it is 1/sqrt(headDim).
  std::optional<double> scale;
  /// The earlier layer whose cache it reads, if it has none of its own.
  std::optional<int64_t> cacheOf;
};

struct Architecture {
  std::string modelType;
  /// A layer that runs in several loops has a cache for each, so those after
  /// the first follow here as further layers.
  std::vector<AttentionLayer> layers;
  int64_t layersOfFurtherLoops = 0;
  /// Some layer has Mamba or linear attention, or no cache at all.
  bool isHybrid = false;
  bool hasKeyBias = false;
  /// The share of a key's channels that RoPE turns.
  double ropeShare = 1;
  std::optional<int64_t> longestContext;
};

/// Refuses what kvq's kernels would compute wrongly.
FailureOr<Architecture> readArchitecture(const DecoderConfig &decoder);

} // namespace mlir::kvq

#endif // KVQ_LIB_COMPILER_ARCHITECTURE_H
