#include "DecoderConfig.h"

#include "LayerFormat.h"
#include "kvq/Dialect/KVQ/IR/Spelling.h"

namespace mlir::kvq {

/// The root, and then each config that is nested on the way to the decoder's.
static SmallVector<ConfigObject> getNestedConfigs(const ConfigObject &root) {
  SmallVector<ConfigObject> configs = {root};
  while (
      const auto inner = configs.back().getObject(configs.back().pickKey(
          {"text_config", "llm_config", "language_config", "thinker_config"})))
    configs.push_back(*inner);
  return configs;
}

static std::string readTypeName(ConfigObject &config) {
  return config.getString("model_type").value_or("").trim().lower();
}

/// Walks inwards through the multimodal types. Null after a diagnostic.
static const ModelType *readType(MutableArrayRef<ConfigObject> configs) {
  const ModelType *type = nullptr;
  for (ConfigObject &config : configs) {
    const std::string name = readTypeName(config);
    type = findModelType(name.empty() && type ? type->decoderType : name);
    const bool isInnermost = &config == &configs.back();
    if (!type)
      config.refuse("model_type", "a type that kvq knows",
                    "if its attention is that of a known type, name that type "
                    "with --like, as in --like llama");
    else if (!type->refusal.empty())
      config.refuse("model_type", "a type that kvq can serve", type->refusal);
    else if (!isInnermost && type->decoderType.empty())
      config.refuse("model_type", "a multimodal type",
                    "another model's config is nested in this one");
    else if (isInnermost && !type->decoderType.empty() && !type->has("flat"))
      config.refuse("text_config", "the language model's config");
    if (config.hasFailed())
      return nullptr;
  }
  return type->has("flat") ? findModelType(type->decoderType) : type;
}

static const ModelType *findLikeType(Location loc, StringRef like) {
  const ModelType *type = findModelType(like.trim().lower());
  if (type && type->refusal.empty())
    return type->decoderType.empty() ? type : findModelType(type->decoderType);
  InFlightDiagnostic error = refuseFlag(
      loc, "like", "a model type that kvq serves, such as llama or qwen3",
      escapeControls(like));
  if (type)
    error << ": " << type->refusal;
  return nullptr;
}

/// Fields with which any type asks for attention that kvq has no kernel for.
static void refuseUnsupported(ConfigObject &written, const ModelType &type) {
  const StringRef causal = "--model plans only causal self-attention";
  const StringRef biased =
      "--model plans no ALiBi or position bias (see --alibi)";
  const StringRef sparse = "--model plans sparse attention only in the types "
                           "that have it, such as deepseek_v32";
  const std::pair<StringRef, StringRef> fields[] = {
      {"kv_lora_rank", "this type has no latent attention, as deepseek_v3 has"},
      {"is_encoder_decoder", causal},
      {"add_cross_attention", causal},
      {"cross_attention_layers", causal},
      {"prefix_lm", causal},
      {"alibi", biased},
      {"index_topk", sparse},
      {"sparse_attention_config", sparse},
      {"attention_chunk_size", "kvq has sliding windows, but no fixed chunks"}};
  ConfigObject config = written.withDefaults(type.defaults);
  for (const auto &[key, reason] : fields) {
    const bool isPlanned =
        config.reads(key) && (key == "kv_lora_rank" || key == "index_topk");
    if (ConfigObject &source = config.reads(key) ? config : written;
        source.isSet(key) && !isPlanned && !type.has(("ignores_" + key).str()))
      source.refuse(key, "unset", reason);
  }

  // Among image tokens alone it leaves the text's attention causal.
  const StringRef bidirectional = "use_bidirectional_attention";
  if (written.isSet(bidirectional) && *written.get(bidirectional) != "vision")
    written.refuse(bidirectional, "unset", causal);
  if (written.getBoolean("is_causal") == false)
    written.refuse("is_causal", "true", causal);
  if (config.reads("is_decoder") && !config.isSet("is_decoder"))
    config.refuse("is_decoder", "true", "this is an encoder, and " + causal);
  const StringRef positions =
      written.getString("position_embedding_type").value_or("");
  if (positions == "alibi" || positions.starts_with("relative"))
    written.refuse("position_embedding_type", "absolute or rotary", biased);
  if (const auto *classes = written.getArray("architectures"))
    for (const auto &[index, name] : llvm::enumerate(*classes))
      if (name.getAsString().value_or("").ends_with("ForMaskedLM"))
        written.refuse("architectures", "a decoder", causal, index);
}

/// A key that shapes attention in some other type shows that the likeness is
/// not complete.
static void refuseForeignKeys(ConfigObject &config, const ModelType &type) {
  // These are checked against the layers once read, or say nothing alone.
  const auto isSpared = [](StringRef key) {
    return llvm::is_contained(spellings::kvHeads, key) ||
           llvm::is_contained(spellings::headDim, key) ||
           llvm::is_contained(spellings::window, key) ||
           llvm::is_contained(spellings::context, key) ||
           llvm::is_contained(
               {"layer_types", "first_k_dense_replace", "is_decoder",
                "max_window_layers", "num_nextn_predict_layers",
                "partial_rotary_factor", "rope_parameters", "rope_scaling"},
               key);
  };
  for (const StringRef key : config.getKeys()) {
    if (config.isSet(key) && !type.defaults.get(key) && !isSpared(key) &&
        isReadBySomeModelType(key))
      config.refuse(key, "unset",
                    "it shapes attention in other types, and " + type.name +
                        " does not read it");
  }
}

FailureOr<DecoderConfig> findDecoder(Location loc, const ConfigObject &root,
                                     const std::optional<std::string> &like) {
  SmallVector<ConfigObject> configs = getNestedConfigs(root);
  const ModelType *type = like ? findLikeType(loc, *like) : readType(configs);
  if (!type)
    return failure();
  DecoderConfig decoder = {configs.back(), type->name.str(), *type};
  for (ConfigObject &outer : llvm::drop_end(configs))
    refuseUnsupported(outer, {});
  refuseUnsupported(decoder.fields, *type);
  if (like) {
    decoder.name = readTypeName(decoder.fields);
    decoder.type = type->forOtherType();
    refuseForeignKeys(decoder.fields, decoder.type);
  }
  if (root.hasFailed())
    return failure();
  return decoder;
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
