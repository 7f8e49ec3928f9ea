#include "Architecture.h"

#include "LatentHeads.h"
#include "LayerPatterns.h"
#include "kvq/Support/Limits.h"

#include <cmath>

namespace mlir::kvq {

using enum LayerKind;

static std::optional<int64_t> readWindow(ConfigObject &config) {
  if (config.reads("use_sliding_window") &&
      config.getBoolean("use_sliding_window") != true)
    return {};
  // MiMo's leaves the query out.
  if (const auto earlier =
          config.getInteger("sliding_window_size", 0, limits::window - 1))
    return *earlier + 1;
  const StringRef key = config.pickKey(spellings::window);
  if (config.isSet(key))
    return config.getInteger(key, 1, limits::window);
  // ModernBERT's spans both sides of the query.
  const auto span = config.getInteger("local_attention", 2, limits::window);
  return span ? std::optional(*span / 2) : std::nullopt;
}

static int64_t readKVHeads(ConfigObject &config, int64_t queryHeads) {
  // Falcon's newer decoder ignores multi_query, and its older one the count.
  if (config.getBoolean("multi_query") == true &&
      config.getBoolean("new_decoder_architecture") != true)
    return 1;
  if (config.getBoolean("multi_query_attention") == false)
    return queryHeads;
  // DBRX has an object for its attention.
  std::optional<ConfigObject> attention = config.getObject("attn_config");
  if (config.reads("attn_config") &&
      !(attention && attention->get("kv_n_heads")))
    return 1;
  ConfigObject &source = attention ? *attention : config;
  const StringRef key =
      attention ? "kv_n_heads" : config.pickKey(spellings::kvHeads);
  const int64_t kvHeads =
      source.getInteger(key, 1, limits::heads).value_or(queryHeads);
  if (queryHeads % kvHeads)
    source.refuse(key,
                  "a divisor of the " + Twine(queryHeads) + " query heads");
  return kvHeads;
}

/// What every layer has, unless its kind or its own entry says otherwise.
static AttentionLayer readCommonHeads(ConfigObject &config,
                                      const ModelType &type) {
  AttentionLayer layer;
  layer.queryHeads = config.requireInteger(
      config.pickKey(spellings::queryHeads), 1, limits::heads);
  if (config.reads("kv_lora_rank"))
    return readLatentHeads(config, layer);
  layer.kvHeads = readKVHeads(config, layer.queryHeads);
  StringRef key = config.pickKey(spellings::headDim);
  layer.headDim = config.getInteger(key, 1, limits::headDim).value_or(0);
  if (!layer.headDim) {
    key = config.pickKey(spellings::hidden);
    const int64_t width = config.requireInteger(key, 1, largestField) *
                          (type.has("double_width") ? 2 : 1);
    if (width % layer.queryHeads)
      config.refuse(
          key, "a multiple of the " + Twine(layer.queryHeads) + " query heads",
          "there is no head_dim");
    layer.headDim = width / layer.queryHeads;
  }
  layer.headDimLoc = config.locate(key);
  return layer;
}

namespace {

/// The keys under which some layers have other heads than the rest.
struct HeadKeys {
  StringRef queryHeads, kvHeads, headDim;
};

} // namespace

static void overrideHeads(ConfigObject &config, const HeadKeys &keys,
                          AttentionLayer &layer) {
  layer.queryHeads = config.getInteger(keys.queryHeads, 1, limits::heads)
                         .value_or(layer.queryHeads);
  layer.kvHeads =
      config.getInteger(keys.kvHeads, 1, limits::heads).value_or(layer.kvHeads);
  if (const auto size = config.getInteger(keys.headDim, 1, limits::headDim)) {
    layer.headDim = *size;
    layer.headDimLoc = config.locate(keys.headDim);
  }
  if (layer.queryHeads % layer.kvHeads == 0)
    return;
  if (config.get(keys.queryHeads))
    config.refuse(keys.queryHeads,
                  "a multiple of the " + Twine(layer.kvHeads) + " KV heads");
  config.refuse(keys.kvHeads,
                "a divisor of the " + Twine(layer.queryHeads) + " query heads");
}

static AttentionLayer readSlidingHeads(ConfigObject &config,
                                       const ModelType &type,
                                       AttentionLayer layer) {
  if (type.has("sliding_doubles_kv_heads"))
    layer.kvHeads *= 2;
  // This one is Step's.
  if (auto other = config.getObject("attention_other_setting");
      other && !config.get("num_sliding_attention_heads")) {
    if (other->getString("attention_type").value_or("sliding_attention") !=
        "sliding_attention")
      other->refuse("attention_type", "sliding_attention");
    overrideHeads(*other,
                  {"num_attention_heads", "num_attention_groups", "head_dim"},
                  layer);
  }
  overrideHeads(config,
                {config.pickKey({"swa_num_attention_heads",
                                 "num_sliding_attention_heads"}),
                 "swa_num_key_value_heads", "swa_head_dim"},
                layer);
  return layer;
}

/// Gemma 4's full layers differ. Only those whose keys are also their values
/// have KV heads of their own.
static AttentionLayer readFullHeads(ConfigObject &config,
                                    AttentionLayer layer) {
  const bool hasOwnKVHeads = config.isSet("attention_k_eq_v");
  overrideHeads(config,
                {"", hasOwnKVHeads ? "num_global_key_value_heads" : "",
                 "global_head_dim"},
                layer);
  return layer;
}

static void readHeadsOfEachLayer(ConfigObject &config,
                                 MutableArrayRef<AttentionLayer> layers) {
  const StringRef listKey = "num_attention_heads_per_layer";
  const std::vector<int64_t> counts =
      config.getIntegers(listKey, 1, limits::heads);
  if (config.get(listKey) && counts.size() != layers.size())
    config.refuse(listKey, "a list of " + Twine(layers.size()) + " layers");
  for (auto [index, count, layer] :
       llvm::zip(llvm::seq(counts.size()), counts, layers)) {
    layer.queryHeads = count;
    if (count % layer.kvHeads)
      config.refuse(listKey,
                    "a multiple of the " + Twine(layer.kvHeads) + " KV heads",
                    "", index);
  }

  std::optional<ConfigObject> entries = config.getObject("per_layer_config");
  if (!entries)
    return;
  const HeadKeys keys = {"num_attention_heads", "num_key_value_heads",
                         "head_dim"};
  for (const StringRef name : entries->getKeys()) {
    size_t index = 0;
    if (name.getAsInteger(10, index) || index >= layers.size())
      entries->refuse(name, "unset",
                      "the layers are 0 to " + Twine(layers.size() - 1));
    std::optional<ConfigObject> entry = entries->getObject(name);
    if (!entry)
      continue;
    for (const StringRef key : entry->getKeys())
      if (key != keys.queryHeads && key != keys.kvHeads && key != keys.headDim)
        entry->refuse(key, "unset", "kvq reads only a layer's heads here");
    overrideHeads(*entry, keys, layers[index]);
  }
}

static std::optional<double> readScale(ConfigObject &config,
                                       const ModelType &type, int64_t headDim,
                                       int64_t index) {
  double scalar =
      config.getPositiveNumber("query_pre_attn_scalar").value_or(headDim);
  if (type.has("double_width"))
    scalar /= 2;
  if (type.has("yarn_scale"))
    scalar /= std::pow(readYarnMagnitude(config), 4);
  if (type.has("unscaled") || config.getBoolean("scale_attn_weights") == false)
    scalar = 1;
  double scale = config.getPositiveNumber("attention_multiplier")
                     .value_or(1 / std::sqrt(scalar));
  if (config.getBoolean("scale_attn_by_inverse_layer_idx") == true)
    scale /= index + 1;
  // Some classes save the usual scale, with a last digit of their own.
  const bool isUsual = std::abs(scale * std::sqrt(headDim) - 1) < 1e-12;
  return isUsual ? std::nullopt : std::optional(scale);
}

/// All but the heads, which `layer` has already.
static void readVariant(ConfigObject &config, const ModelType &type,
                        int64_t index, AttentionLayer &layer) {
  const bool isSliding = layer.kind == Sliding;
  const StringRef valueKey =
      isSliding ? config.pickKey({"swa_v_head_dim", "v_head_dim"})
                : "v_head_dim";
  if (!layer.latentDim)
    layer.valueHeadDim =
        config.getInteger(valueKey, 1, limits::headDim).value_or(layer.headDim);
  layer.sinks = type.has("sinks") ||
                config.isSet(isSliding ? "add_swa_attention_sink_bias"
                                       : "add_full_attention_sink_bias");
  layer.scale = readScale(config, type, layer.headDim, index);
  if (config.isSet("attn_logit_softcapping"))
    layer.softCap = config.getPositiveNumber("attn_logit_softcapping");
  if (!isSliding)
    return;
  layer.window = readWindow(config);
  if (!layer.window && config.reads("use_sliding_window") &&
      !config.isSet("use_sliding_window"))
    config.refuse("use_sliding_window", "true", "some layers are sliding");
  if (!layer.window)
    config.refuse(config.pickKey(spellings::window),
                  "an integer from 1 to " + Twine(limits::window),
                  "some layers are sliding");
}

/// Gemma's last layers each read the last cache of their own kind.
static void readSharedCaches(ConfigObject &config,
                             MutableArrayRef<AttentionLayer> layers) {
  const StringRef key = "num_kv_shared_layers";
  const int64_t owners =
      std::ssize(layers) -
      config.getInteger(key, 0, std::ssize(layers) - 1).value_or(0);
  for (AttentionLayer &layer : layers.drop_front(owners)) {
    int64_t owner = owners - 1;
    while (owner >= 0 && layers[owner].kind != layer.kind)
      --owner;
    if (owner < 0 || layers[owner].kvHeads != layer.kvHeads ||
        layers[owner].headDim != layer.headDim)
      return config.refuse(
          key, "few enough that an earlier layer is like each of them");
    if (layer.kind != NoCache)
      layer.cacheOf = owner;
  }
}

/// Ouro runs all its layers in a loop, and Dory those in the middle.
static void readLoops(ConfigObject &config, Architecture &model) {
  const int64_t count = std::ssize(model.layers);
  const StringRef key = config.pickKey({"total_ut_steps", "n_recurrent_loops"});
  const int64_t loops =
      config.getInteger(key, 1, mostLayers / count).value_or(1);
  if (loops == 1)
    return;
  if (config.getString("recurrent_kv_cache_mode").value_or("per_loop") !=
      "per_loop")
    config.refuse("recurrent_kv_cache_mode", "per_loop",
                  "kvq's attention reads its query's own key from the cache");
  const int64_t first =
      config.getInteger("n_input_layers", 0, count).value_or(0);
  const int64_t last =
      config.getInteger("n_output_layers", 0, count - first).value_or(0);
  const std::vector<AttentionLayer> looped(model.layers.begin() + first,
                                           model.layers.end() - last);
  for (int64_t loop = 1; loop < loops; ++loop)
    llvm::append_range(model.layers, looped);
  model.layersOfFurtherLoops = std::ssize(model.layers) - count;
}

/// A key that the type's own code ignores may still be read by another engine,
/// or by Transformers' cache. Unless it changes nothing, the config is
/// ambiguous.
static void refuseIgnoredKeys(const DecoderConfig &decoder,
                              const AttentionLayer &common,
                              ArrayRef<LayerKind> kinds,
                              std::optional<int64_t> longestContext) {
  ConfigObject config = decoder.fields;
  const ModelType &type = decoder.type;
  const auto isIgnored = [&](StringRef key) {
    return config.isSet(key) && !type.defaults.get(key) &&
           !type.has(("ignores_" + key).str());
  };
  const auto refuse = [&](StringRef key, const Twine &expected) {
    config.refuse(key, expected,
                  "the code of " + type.name +
                      " ignores it; remove it, or name a type that reads it "
                      "with --like");
  };
  const auto expectSize = [&](ArrayRef<StringRef> keys, int64_t size) {
    for (const StringRef key : keys)
      if (isIgnored(key) && config.get(key)->getAsNumber() != size)
        refuse(key, "unset or " + Twine(size));
  };
  // MLA's configs use these for other things, and no engine sizes a cache by
  // them.
  if (!common.latentDim) {
    expectSize(spellings::kvHeads, common.kvHeads);
    expectSize(spellings::headDim, common.headDim);
  }
  expectSize({"v_head_dim"}, common.headDim);
  for (const StringRef key :
       {"attention_multiplier", "attn_logit_softcapping", "block_configs",
        "global_head_dim", "num_attention_heads_per_layer",
        "num_kv_shared_layers", "per_layer_config",
        "scale_attn_by_inverse_layer_idx", "swa_attention_sink_enabled",
        "swa_num_key_value_heads"})
    if (isIgnored(key))
      refuse(key, "unset");
  for (const StringRef key : spellings::window)
    if (isIgnored(key) && config.getBoolean("use_sliding_window") != false &&
        !(longestContext && config.get(key)->getAsNumber() >= *longestContext))
      refuse(key, "unset");
  for (const StringRef key : {"layer_types", "attn_type_list"})
    if (isIgnored(key) && !llvm::equal(readListedKinds(config, key), kinds))
      refuse(key, "unset");
}

/// Which of two spellings wins depends on who loads the config.
static void refuseConflicts(const DecoderConfig &decoder,
                            ArrayRef<StringRef> keys) {
  const ConfigObject &config = decoder.fields;
  const llvm::json::Object &defaults = decoder.type.defaults;
  const llvm::json::Value *first = config.get(keys.front());
  for (const StringRef key : keys.drop_front())
    if (first && defaults.get(keys.front()) && defaults.get(key) &&
        config.get(key) && *config.get(key) != *first)
      config.refuse(key, "equal to " + keys.front());
}

/// A value that is no share is the model's to refuse: only some presets use it.
static double readRopeShare(const DecoderConfig &decoder) {
  const ConfigObject &config = decoder.fields;
  constexpr StringLiteral name = "partial_rotary_factor";
  const llvm::json::Value *share =
      config.get(config.pickKey({name, "rotary_pct"}));
  if (const llvm::json::Value *rope = config.get("rope_parameters");
      !share && rope && rope->getAsObject())
    share = rope->getAsObject()->get(name);
  if (!share)
    share = decoder.type.defaults.get(name);
  return std::clamp(share ? share->getAsNumber().value_or(1) : 1, 0.0, 1.0);
}

FailureOr<Architecture> readArchitecture(const DecoderConfig &decoder) {
  const ModelType &type = decoder.type;
  ConfigObject config = decoder.fields.withDefaults(type.defaults);
  const std::vector<LayerKind> kinds =
      readLayerKinds(config, type, readWindow(config).has_value());
  const AttentionLayer common = readCommonHeads(config, type);

  Architecture model;
  model.modelType = decoder.name;
  model.layers.assign(kinds.size(), common);
  // A saved per_layer_config already holds what differs by kind.
  if (!config.get("per_layer_config")) {
    const AttentionLayer full = readFullHeads(config, common);
    const AttentionLayer sliding = readSlidingHeads(config, type, common);
    for (auto [layer, kind] : llvm::zip_equal(model.layers, kinds))
      layer = kind == Sliding ? sliding : full;
  }
  readHeadsOfEachLayer(config, model.layers);
  for (auto [index, layer, kind] : llvm::enumerate(model.layers, kinds)) {
    layer.kind = kind;
    readVariant(config, type, index, layer);
  }
  readSharedCaches(config, model.layers);
  readLoops(config, model);

  model.isHybrid = type.has("hybrid") || llvm::is_contained(kinds, NoCache);
  model.hasKeyBias = type.has("key_bias");
  // A latent is normalized after its bias, and its RoPE part is not rounded
  // far.
  for (const StringRef key : spellings::keyBias)
    model.hasKeyBias |= !common.latentDim && config.getBoolean(key) == true;
  model.ropeShare = readRopeShare(decoder);
  model.longestContext =
      config.getInteger(config.pickKey(spellings::context), 1, largestField);
  refuseConflicts(decoder, spellings::layers);
  refuseConflicts(decoder, spellings::hidden);
  refuseConflicts(decoder, spellings::queryHeads);
  refuseConflicts(decoder, spellings::window);
  refuseConflicts(decoder, spellings::kvHeads);
  refuseIgnoredKeys(decoder, common, kinds, model.longestContext);
  if (config.hasFailed())
    return failure();
  return model;
}

} // namespace mlir::kvq
