#include "Architecture.h"

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/KVQ/IR/Spelling.h"
#include "kvq/Support/Limits.h"
#include "llvm/ADT/StringSwitch.h"

#include <cmath>

namespace mlir::kvq {

static constexpr int64_t mostLayers = 4096;
static constexpr int64_t largestField = std::numeric_limits<int32_t>::max();

namespace {

/// What Transformers' code knows of a model type, and its configs may not say.
struct Family {
  StringRef modelType;
  /// Without layer_types, every such layer is full and the others are
  /// `between`.
  int64_t fullEvery = 0;
  LayerKind between = LayerKind::Sliding;
  /// Without head_dim. If 0, the heads divide hidden_size among them.
  int64_t headDim = 0;
  bool sinks = false;
  /// Without query_pre_attn_scalar.
  std::optional<double> queryScalar = std::nullopt;
};

struct Unsupported {
  StringRef key;
  StringRef reason;
};

} // namespace

static Family getFamily(StringRef modelType) {
  constexpr auto sliding = LayerKind::Sliding;
  constexpr auto linear = LayerKind::NoCache;
  constexpr int64_t never = mostLayers + 1;
  static const Family families[] = {{"cohere2", 4},
                                    {"exaone4", 4},
                                    {"flint", 0, sliding, 0, true},
                                    {"gemma", 0, sliding, 256},
                                    {"gemma2", 2, sliding, 256, false, 256},
                                    {"gemma3", 6, sliding, 256, false, 256},
                                    {"gpt_oss", 2, sliding, 64, true},
                                    {"granite_swa", 0, sliding, 0, true},
                                    {"granitemoe_swa", 0, sliding, 0, true},
                                    {"minimax_m2", 0, sliding, 128},
                                    {"ministral", never},
                                    {"mistral", never},
                                    {"mixtral", never},
                                    {"olmo3", 4},
                                    {"phi3", never},
                                    {"phimoe", never},
                                    {"qwen3", 0, sliding, 128},
                                    {"qwen3_5", 4, linear, 256},
                                    {"qwen3_5_moe", 4, linear, 256},
                                    {"qwen3_next", 4, linear, 256},
                                    {"starcoder2", never}};
  modelType.consume_back("_text");
  for (const Family &family : families)
    if (family.modelType == modelType)
      return family;
  return {};
}

/// The root, and then each config that is nested on the way to the decoder's.
static SmallVector<ConfigObject> getNestedConfigs(const ConfigObject &root) {
  SmallVector<ConfigObject> configs = {root};
  while (
      const auto inner = configs.back().getObject(configs.back().pickKey(
          {"text_config", "llm_config", "language_config", "thinker_config"})))
    configs.push_back(*inner);
  return configs;
}

static void refuseUnsupported(ConfigObject &config, StringRef modelType) {
  const StringRef decodersOnly = "kvq's attention is causal self-attention";
  const StringRef alibi = "kvq's attention adds no ALiBi bias";
  const StringRef unlike = "kvq expects all layers to have the same heads";
  const StringRef sparse = "kvq has no sparse attention";
  const Unsupported fields[] = {
      {"kv_lora_rank",
       "this model uses multi-head latent attention (MLA), which caches one "
       "latent vector for all heads, and kvq's formats hold a key and a value "
       "for each KV head"},
      {"is_encoder_decoder", decodersOnly},
      {"add_cross_attention", decodersOnly},
      {"cross_attention_layers", decodersOnly},
      {"use_bidirectional_attention", decodersOnly},
      {"alibi", alibi},
      {"index_topk", sparse},
      {"sparse_attention_config", sparse},
      {"num_kv_shared_layers", "kvq plans no cache that layers share"},
      {"attention_chunk_size", "kvq has sliding windows, but no fixed chunks"},
      {"scale_attn_by_inverse_layer_idx",
       "kvq expects all layers to have the same scale"},
      {"block_configs", unlike},
      {"global_head_dim", unlike},
      {"num_attention_heads_per_layer", unlike},
      {"per_layer_config", unlike},
      {"swa_num_key_value_heads", unlike}};
  for (const auto &[key, reason] : fields)
    if (config.isSet(key))
      config.refuse(key, "unset", reason);
  if (modelType == "bloom" || modelType == "mpt")
    config.refuse("model_type", "a model without ALiBi", alibi);
  if (const auto *classes = config.getArray("architectures"))
    for (const auto &[index, name] : llvm::enumerate(*classes))
      if (name.getAsString().value_or("").ends_with("ForMaskedLM"))
        config.refuse("architectures", "a decoder", decodersOnly, index);
}

/// Under the first of its `spellings` that the config has.
static int64_t requireCount(ConfigObject &config, ArrayRef<StringRef> spellings,
                            int64_t most) {
  const StringRef key = config.pickKey(spellings);
  if (!config.get(key))
    config.refuse(key, "an integer from 1 to " + Twine(most));
  return config.getInteger(key, 1, most).value_or(1);
}

static void readHeads(ConfigObject &config, const Family &family,
                      Architecture &model) {
  model.queryHeads = requireCount(
      config, {"num_attention_heads", "n_head", "n_heads"}, limits::heads);
  // DBRX has an object for its attention.
  ConfigObject attention =
      config.get("num_key_value_heads")
          ? config
          : config.getObject("attn_config").value_or(config);
  const StringRef kvKey = attention.pickKey(
      {"num_key_value_heads", "kv_n_heads", "num_kv_heads", "n_head_kv",
       "multi_query_group_num", "num_attention_groups"});
  // Falcon's newer decoder ignores multi_query, and its older one the count.
  const bool isMultiQuery =
      config.getBoolean("multi_query") == true &&
      config.getBoolean("new_decoder_architecture") != true;
  model.kvHeads = isMultiQuery ? 1
                               : attention.getInteger(kvKey, 1, limits::heads)
                                     .value_or(model.queryHeads);
  if (model.queryHeads % model.kvHeads)
    attention.refuse(kvKey, "a divisor of the " + Twine(model.queryHeads) +
                                " query heads");

  StringRef sizeKey =
      config.pickKey({"head_dim", "attention_head_dim", "kv_channels"});
  model.headDim =
      config.getInteger(sizeKey, 1, limits::headDim).value_or(family.headDim);
  if (!model.headDim) {
    sizeKey = config.pickKey({"hidden_size", "n_embd", "d_model"});
    const int64_t hidden = requireCount(config, sizeKey, largestField);
    if (hidden % model.queryHeads)
      config.refuse(sizeKey,
                    "a multiple of the " + Twine(model.queryHeads) +
                        " query heads",
                    "there is no head_dim");
    model.headDim = hidden / model.queryHeads;
  }
  model.headDimLoc = config.locate(sizeKey);
  if (config.getInteger("v_head_dim", 1, limits::headDim)
          .value_or(model.headDim) != model.headDim)
    config.refuse("v_head_dim", "the keys' head size, " + Twine(model.headDim),
                  "kvq's caches have one head size");
}

static std::optional<double> readScale(ConfigObject &config,
                                       const Family &family, int64_t headDim) {
  if (config.getBoolean("scale_attn_weights") == false)
    return 1;
  if (const auto scale = config.getPositiveNumber("attention_multiplier"))
    return scale;
  const double scalar = config.getPositiveNumber("query_pre_attn_scalar")
                            .value_or(family.queryScalar.value_or(headDim));
  return scalar == headDim ? std::nullopt
                           : std::optional(1 / std::sqrt(scalar));
}

static std::optional<LayerKind> parseLayerKind(const llvm::json::Value &type) {
  // MiniMax numbers its kinds.
  if (type.getAsNumber() == 0 || type.getAsNumber() == 1)
    return type.getAsNumber() == 1 ? LayerKind::Full : LayerKind::NoCache;
  return llvm::StringSwitch<std::optional<LayerKind>>(
             type.getAsString().value_or(""))
      .Cases({"full_attention", "attention"}, LayerKind::Full)
      .Case("sliding_attention", LayerKind::Sliding)
      .Cases({"linear_attention", "mamba", "conv", "moe", "mlp"},
             LayerKind::NoCache)
      .Default(std::nullopt);
}

static std::vector<LayerKind> readListedLayers(ConfigObject &config,
                                               StringRef key, int64_t count) {
  const llvm::json::Array *types = config.getArray(key);
  if (!types)
    return {};
  if (std::ssize(*types) != count)
    config.refuse(key, "a list of " + Twine(count) + " layers",
                  "it has " + Twine(types->size()));
  std::vector<LayerKind> layers;
  for (const auto &[index, type] : llvm::enumerate(*types)) {
    const std::optional<LayerKind> kind = parseLayerKind(type);
    if (!kind)
      config.refuse(key,
                    "full_attention, sliding_attention, or a layer with no "
                    "cache such as linear_attention",
                    "kvq has no kernel for it", index);
    layers.push_back(kind.value_or(LayerKind::Full));
  }
  return layers;
}

static bool suggestsMixedLayers(StringRef key) {
  return llvm::any_of(ArrayRef<StringRef>{"linear_", "mamba_", "ssm_", "conv_",
                                          "hybrid_", "attn_layer_", "full_attn",
                                          "attention_types", "block_types"},
                      [&](StringRef start) { return key.starts_with(start); });
}

/// For configs from before Transformers saved layer_types.
static std::vector<LayerKind> deriveLayers(ConfigObject &config, Family family,
                                           StringRef modelType, int64_t count) {
  std::vector<LayerKind> layers(count, LayerKind::Full);
  auto askForList = [&](StringRef key) {
    config.refuse("layer_types", "a list",
                  key + " suggests that layers differ, and kvq does not know "
                        "which do in this model_type");
  };
  if (config.get("full_attention_interval"))
    family.between = LayerKind::NoCache;
  const bool isHybrid = family.between == LayerKind::NoCache;
  if (!isHybrid) {
    for (const StringRef key : config.getKeys())
      if (config.isSet(key) && suggestsMixedLayers(key))
        askForList(key);
    if (!config.isSet("sliding_window") ||
        config.getBoolean("use_sliding_window") == false)
      return layers;
    if (modelType == "qwen2" || modelType == "qwen3") {
      if (config.isSet("use_sliding_window"))
        for (int64_t i = config.getInteger("max_window_layers", 0, largestField)
                             .value_or(28);
             i < count; ++i)
          layers[i] = LayerKind::Sliding;
      return layers;
    }
  }
  const int64_t fullEvery = config
                                .getInteger(isHybrid ? "full_attention_interval"
                                                     : "sliding_window_pattern",
                                            1, mostLayers)
                                .value_or(family.fullEvery);
  if (!fullEvery)
    askForList("sliding_window");
  for (int64_t i = 0; fullEvery && i < count; ++i)
    if ((i + 1) % fullEvery)
      layers[i] = family.between;
  return layers;
}

static void readLayers(ConfigObject &config, const Family &family,
                       Architecture &model) {
  const int64_t count = requireCount(
      config, {"num_hidden_layers", "n_layer", "n_layers", "num_layers"},
      mostLayers);
  const StringRef key =
      config.pickKey({"layer_types", "layers_block_type", "attn_type_list"});
  model.layers = config.get(key)
                     ? readListedLayers(config, key, count)
                     : deriveLayers(config, family, model.modelType, count);
  if (llvm::count(model.layers, LayerKind::NoCache) == count)
    config.refuse(key, "a list with an attention layer",
                  "no layer has a cache");
  if (llvm::is_contained(model.layers, LayerKind::Sliding))
    model.window = requireCount(config, {"sliding_window"}, limits::window);
}

FailureOr<Architecture> readArchitecture(const ConfigObject &root) {
  SmallVector<ConfigObject> configs = getNestedConfigs(root);
  Architecture model;
  for (ConfigObject &config : configs) {
    if (const auto type = config.getString("model_type"))
      model.modelType = type->trim().lower();
    refuseUnsupported(config, model.modelType);
  }
  ConfigObject &config = configs.back();
  const Family family = getFamily(model.modelType);
  readLayers(config, family, model);
  readHeads(config, family, model);
  model.sinks = family.sinks;
  model.scale = readScale(config, family, model.headDim);
  if (config.isSet("attn_logit_softcapping"))
    model.softCap = config.getPositiveNumber("attn_logit_softcapping");
  model.longestContext = config.getInteger(
      config.pickKey({"max_position_embeddings", "n_positions", "seq_length"}),
      1, largestField);
  if (config.hasFailed())
    return failure();
  return model;
}

FailureOr<std::string> readDType(const ConfigObject &root) {
  SmallVector<ConfigObject> configs = getNestedConfigs(root);
  for (ConfigObject &config : llvm::reverse(configs)) {
    const StringRef key = config.pickKey({"dtype", "torch_dtype"});
    if (!config.get(key))
      continue;
    std::string name =
        canonicalName(config.get(key)->getAsString().value_or(""));
    if (name == "bf16" || name == "f16")
      return name;
    config.refuse(key, "bfloat16 or float16", "choose one with --dtype");
    return failure();
  }
  return std::string("bf16");
}

} // namespace mlir::kvq
