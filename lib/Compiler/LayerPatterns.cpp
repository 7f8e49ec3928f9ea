#include "LayerPatterns.h"

#include "llvm/ADT/StringSwitch.h"

namespace mlir::kvq {

using enum LayerKind;
using Kinds = std::vector<LayerKind>;
namespace json = llvm::json;

static std::optional<LayerKind> parseKind(StringRef key,
                                          const json::Value &kind) {
  // MiniMax and MiMo number their kinds, each in its own way.
  if (const auto number = kind.getAsNumber(); number == 0 || number == 1) {
    if (key == "attn_type_list")
      return number == 1 ? Full : NoCache;
    if (key == "hybrid_layer_pattern")
      return number == 1 ? Sliding : Full;
  }
  const StringRef name = kind.getAsString().value_or("");
  // RecurrentGemma's attention always has a window.
  if (key == "block_types" && name == "attention")
    return Sliding;
  return llvm::StringSwitch<std::optional<LayerKind>>(name)
      .Cases({"full_attention", "attention", "global", "hybrid"}, Full)
      .Cases({"sliding_attention", "local", "hybrid_sliding"}, Sliding)
      .Cases({"linear_attention", "mamba", "recurrent", "conv", "moe", "mlp"},
             NoCache)
      .Default(std::nullopt);
}

Kinds readListedKinds(ConfigObject &config, StringRef key) {
  Kinds kinds;
  if (const json::Array *list = config.getArray(key))
    for (const auto &[index, element] : llvm::enumerate(*list)) {
      const std::optional<LayerKind> kind =
          element == "indexed_attention" && config.isSet("index_topk")
              ? Full
              : parseKind(key, element);
      if (!kind)
        config.refuse(key,
                      "full_attention, sliding_attention, or a layer with no "
                      "cache such as linear_attention",
                      "kvq has no kernel for it", index);
      kinds.push_back(kind.value_or(Full));
    }
  return kinds;
}

/// Nemotron-H has a letter for each layer: Mamba, experts, MLP or attention.
static Kinds readLetters(ConfigObject &config) {
  const StringRef key = "hybrid_override_pattern";
  const StringRef letters = config.getString(key).value_or("");
  if (letters.empty() || letters.find_first_not_of("ME-*") != StringRef::npos)
    config.refuse(key, "a string of M, E, - and *");
  Kinds kinds;
  for (const char letter : letters)
    kinds.push_back(letter == '*' ? Full : NoCache);
  return kinds;
}

/// GPT-Neo has pairs of a list of kinds and how often it repeats.
static Kinds readRepeats(ConfigObject &config) {
  const StringRef key = "attention_types";
  Kinds kinds;
  const json::Array *pairs = config.getArray(key);
  for (size_t index = 0; pairs && index < pairs->size(); ++index) {
    const json::Array *pair = (*pairs)[index].getAsArray();
    const bool isPair = pair && pair->size() == 2;
    const json::Array *names = isPair ? pair->front().getAsArray() : nullptr;
    const double repeats = isPair ? pair->back().getAsNumber().value_or(0) : 0;
    const auto isKind = [&](const json::Value &name) {
      return parseKind(key, name).has_value();
    };
    if (!names || !llvm::all_of(*names, isKind) || repeats < 1 ||
        repeats > mostLayers ||
        kinds.size() + repeats * names->size() > mostLayers) {
      config.refuse(key, R"(a pair such as [["global", "local"], 12])", "",
                    index);
      break;
    }
    for (int64_t i = 0; i < repeats; ++i)
      for (const json::Value &name : *names)
        kinds.push_back(*parseKind(key, name));
  }
  return kinds;
}

/// The kind of `layer` in a pattern such as "ff(sssf)f": the first layers, then
/// a cycle, and then the last layers.
static LayerKind spell(StringRef pattern, int64_t layer, int64_t count) {
  const auto [head, rest] = pattern.split('(');
  const auto [cycle, tail] = rest.split(')');
  const int64_t firstOfTail = count - std::ssize(tail);
  char letter = 0;
  if (layer >= firstOfTail)
    letter = tail[layer - firstOfTail];
  else if (layer < std::ssize(head))
    letter = head[layer];
  else
    letter = cycle[(layer - head.size()) % cycle.size()];
  if (letter == 'n')
    return NoCache;
  return letter == 'f' ? Full : Sliding;
}

using Rule = std::function<LayerKind(int64_t layer)>;

/// For the patterns in which some layers have a window.
static Rule getSlidingRule(ConfigObject &config, StringRef pattern) {
  const auto slidingIf = [](bool condition) {
    return condition ? Sliding : Full;
  };
  if (pattern == "window")
    return [](int64_t) { return Sliding; };
  if (pattern == "upper_window" || pattern == "lower_even_window") {
    const int64_t bound =
        config.requireInteger("max_window_layers", 0, largestField);
    return [=](int64_t i) {
      return slidingIf(pattern == "upper_window" ? i >= bound
                                                 : i < bound && i % 2 == 0);
    };
  }
  if (pattern == "window_without_rope") {
    const std::vector<int64_t> hasRope =
        config.getIntegers("no_rope_layers", 0, 1);
    const int64_t period =
        config.requireInteger("no_rope_layer_interval", 1, mostLayers);
    return [=](int64_t i) {
      return slidingIf(i < std::ssize(hasRope) ? !hasRope[i]
                                               : (i + 1) % period == 0);
    };
  }
  const int64_t period = config.requireInteger(
      config.pickKey({"sliding_window_pattern", "global_attn_every_n_layers",
                      "global_attention_every_n_layers"}),
      1, mostLayers);
  if (pattern == "first_of_n")
    return [=](int64_t i) { return slidingIf(i % period); };
  assert(pattern == "last_of_n" && "the table names an unknown pattern");
  // Cohere's first, dense layers have a period of their own.
  const int64_t dense =
      config.getInteger("first_k_dense_replace", 0, mostLayers).value_or(0);
  const int64_t densePeriod =
      config.getInteger("prefix_dense_sliding_window_pattern", 1, mostLayers)
          .value_or(1);
  return [=](int64_t i) {
    return slidingIf(i < dense ? (i + 1) % densePeriod
                               : (i - dense + 1) % period);
  };
}

/// For the patterns in which some layers have no cache; else null.
static Rule getHybridRule(ConfigObject &config, StringRef pattern,
                          int64_t count) {
  const auto fullIf = [](bool condition) { return condition ? Full : NoCache; };
  if (pattern == "interval" || pattern == "groups") {
    const int64_t period = config.requireInteger(
        config.pickKey({"full_attention_interval", "layer_group_size"}), 1,
        mostLayers);
    // Ring's layers after the last whole group all have attention.
    const int64_t end = pattern == "groups" ? count / period * period : count;
    return [=](int64_t i) { return fullIf((i + 1) % period == 0 || i >= end); };
  }
  if (pattern == "period" || pattern == "period_after_3") {
    const int64_t period =
        config.requireInteger("attn_layer_period", 1, mostLayers);
    const int64_t offset =
        config.requireInteger("attn_layer_offset", 0, period - 1);
    // Zamba starts with two Mamba layers and one that has attention.
    const int64_t start = pattern == "period" ? 0 : 3;
    return [=](int64_t i) {
      return fullIf(i < start ? i == 2 : (i - start) % period == offset);
    };
  }
  if (pattern == "indices") {
    const StringRef key =
        config.pickKey({"attn_layer_indices", "full_attn_idxs"});
    // Without its list, LFM2 has attention everywhere, and Bamba nowhere.
    const bool isEverywhere =
        config.reads("full_attn_idxs") && !config.get(key);
    const std::vector<int64_t> listed = config.getIntegers(key, 0, count - 1);
    return [=](int64_t i) {
      return fullIf(isEverywhere || llvm::is_contained(listed, i));
    };
  }
  if (pattern == "linear_config") {
    std::optional<ConfigObject> linear = config.getObject("linear_attn_config");
    if (!linear || !linear->get("full_attn_layers"))
      return [=](int64_t i) { return fullIf(i > 0 && i % 4 == 0); };
    // Kimi counts its layers from 1.
    const std::vector<int64_t> listed =
        linear->getIntegers("full_attn_layers", 1, count);
    return [=](int64_t i) { return fullIf(llvm::is_contained(listed, i + 1)); };
  }
  if (pattern == "blocks") {
    Kinds cycle = readListedKinds(config, "block_types");
    if (cycle.empty())
      cycle = {NoCache};
    return [=](int64_t i) { return cycle[i % cycle.size()]; };
  }
  return nullptr;
}

static Kinds deriveKinds(ConfigObject &config, StringRef pattern, int64_t count,
                         bool hasWindow) {
  Rule rule = getHybridRule(config, pattern, count);
  if (pattern.contains('('))
    rule = [=](int64_t i) { return spell(pattern, i, count); };
  if (pattern == "listed")
    config.refuse("layer_types", "a list", "this type has no default");
  // These patterns alone are meant to have no sliding layer without a window.
  if (pattern == "full" || pattern == "listed" ||
      (pattern.contains("window") && !hasWindow))
    return Kinds(count, Full);
  if (!rule)
    rule = getSlidingRule(config, pattern);
  Kinds kinds;
  for (const int64_t layer : llvm::seq(count))
    kinds.push_back(rule(layer));
  return kinds;
}

Kinds readLayerKinds(ConfigObject &config, const ModelType &type,
                     bool hasWindow) {
  // Each of LongCat's layers attends twice, with two caches.
  if (type.has("attends_twice")) {
    const int64_t count =
        2 * config.requireInteger("num_layers", 1, mostLayers / 2);
    if (config.getInteger("num_hidden_layers", 1, mostLayers).value_or(count) !=
        count)
      config.refuse("num_hidden_layers", "unset or " + Twine(count),
                    "that is twice num_layers");
    return Kinds(count, Full);
  }
  const StringRef countKey = config.pickKey(spellings::layers);
  StringRef key = config.pickKey({"layer_types", "layers_block_type",
                                  "attn_type_list", "hybrid_layer_pattern"});
  Kinds kinds;
  if (config.get(key)) {
    kinds = readListedKinds(config, key);
  } else if (type.pattern == "letters") {
    key = "hybrid_override_pattern";
    kinds = readLetters(config);
  } else if (type.pattern == "repeats") {
    key = "attention_types";
    kinds = readRepeats(config);
  } else {
    kinds =
        deriveKinds(config, type.pattern,
                    config.requireInteger(countKey, 1, mostLayers), hasWindow);
  }

  const int64_t count =
      config.getInteger(countKey, 1, mostLayers)
          .value_or(std::clamp<int64_t>(std::ssize(kinds), 1, mostLayers));
  // Step's list goes on to its draft layers.
  const int64_t drafts =
      config.getInteger("num_nextn_predict_layers", 0, mostLayers).value_or(0);
  if (std::ssize(kinds) != count && std::ssize(kinds) != count + drafts)
    config.refuse(key, "a list of " + Twine(count) + " layers",
                  "it has " + Twine(kinds.size()));
  kinds.resize(count, Full);
  if (type.has("last_is_full"))
    kinds.back() = Full;
  if (llvm::count(kinds, NoCache) == count)
    config.refuse(key, "a list with an attention layer",
                  "no layer has a cache");
  return kinds;
}

} // namespace mlir::kvq
