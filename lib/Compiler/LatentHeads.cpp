#include "LatentHeads.h"

#include "kvq/Support/Limits.h"

#include <cmath>

namespace mlir::kvq {

AttentionLayer readLatentHeads(ConfigObject &config, AttentionLayer layer) {
  const auto size = [&](StringRef key, int64_t least) {
    return config.requireInteger(key, least, limits::headDim);
  };
  layer.kvHeads = 1;
  layer.latentDim = size("kv_lora_rank", 1);
  layer.ropeDim = size("qk_rope_head_dim", 0);
  layer.headDim = size("qk_nope_head_dim", 1) + layer.ropeDim;
  layer.headDimLoc = config.locate("kv_lora_rank");
  // Only the types that take it for another name of the RoPE part read it.
  if (config.getInteger("head_dim", 0, limits::headDim)
          .value_or(layer.ropeDim) != layer.ropeDim)
    config.refuse("head_dim", "equal to qk_rope_head_dim");
  // MiniCPM3 leaves it out.
  layer.valueHeadDim =
      config.get("v_head_dim")
          ? size("v_head_dim", 1)
          : config.requireInteger("hidden_size", layer.queryHeads,
                                  largestField) /
                layer.queryHeads;
  layer.isSparse = config.reads("index_topk");
  return layer;
}

double readYarnMagnitude(ConfigObject &config) {
  // Transformers lets the older key win.
  std::optional<ConfigObject> rope =
      config.getObject(config.pickKey({"rope_scaling", "rope_parameters"}));
  if (!rope || !rope->isSet("mscale_all_dim") ||
      rope->getString(rope->pickKey({"rope_type", "type"}))
              .value_or("default") == "default")
    return 1;
  const std::optional<double> factor = rope->getPositiveNumber("factor");
  if (!factor)
    rope->refuse("factor", "a positive number", "mscale_all_dim is set");
  return 1 + 0.1 * rope->getPositiveNumber("mscale_all_dim").value_or(0) *
                 std::log(std::max(factor.value_or(1), 1.0));
}

} // namespace mlir::kvq
