// A plan as text: model.json and the report.

#include "ConfigObject.h"
#include "kvq/Compiler/Model.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

#include <set>

namespace mlir::kvq {

using Row = std::vector<std::string>;

static StringRef getKindName(LayerKind kind) {
  if (kind == LayerKind::NoCache)
    return "none";
  return kind == LayerKind::Full ? "full" : "sliding";
}

static llvm::json::Value orNull(const std::string &text) {
  return text.empty() ? llvm::json::Value(nullptr) : text;
}

static llvm::json::Object describeBundle(const LayerConfig &config) {
  return llvm::json::Object{{"preset", orNull(config.preset)},
                            {"key", orNull(config.key)},
                            {"value", orNull(config.value)},
                            {"key_rotation", orNull(config.keyRotation)},
                            {"value_rotation", orNull(config.valueRotation)},
                            {"layout", config.layout},
                            {"dtype", config.dtype},
                            {"key_scale", orNull(config.keyScale)},
                            {"value_scale", orNull(config.valueScale)},
                            {"head_dim", config.headDim},
                            {"value_dim", config.valueDim},
                            {"rope_channels", config.ropeChannels},
                            {"q_heads", config.queryHeads},
                            {"kv_heads", config.kvHeads},
                            {"block_size", config.blockSize},
                            {"max_query_len", config.maxQueryLength},
                            {"raw_chunk", config.rawChunk},
                            {"latent", config.latent},
                            {"sparse", config.sparse},
                            {"sinks", config.sinks},
                            {"window", config.window},
                            {"soft_cap", config.softCap},
                            {"scale", config.scale}};
}

std::string toJson(const ModelPlan &plan) {
  using llvm::json::Object;
  llvm::json::Array layers;
  for (const PlannedLayer &layer : plan.layers)
    layers.push_back(Object{{"attention", getKindName(layer.kind)},
                            {"skipped", layer.isSkipped},
                            {"format", orNull(layer.format)},
                            {"bytes_per_token", layer.bytesPerToken},
                            {"cache_of", layer.cacheOf},
                            {"decode", orNull(layer.decode)},
                            {"prefill", orNull(layer.prefill)},
                            {"fresh", orNull(layer.fresh)}});
  Object bundles;
  for (const auto &[name, config] : plan.bundles)
    bundles[name] = describeBundle(config);
  llvm::json::Array capacities;
  for (const Capacity &capacity : plan.capacities)
    capacities.push_back(
        Object{{"format", capacity.format},
               {"bytes_per_token", capacity.bytesPerToken},
               {"bytes_per_conversation", capacity.bytesPerConversation},
               {"tokens", capacity.tokens},
               {"conversations", capacity.conversations}});
  const llvm::json::Value whole = Object{{"version", 1},
                                         {"model_type", orNull(plan.modelType)},
                                         {"tp", plan.ranks},
                                         {"kv_head_copies", plan.kvHeadCopies},
                                         {"memory", plan.memory},
                                         {"context", plan.context},
                                         {"layers", std::move(layers)},
                                         {"bundles", std::move(bundles)},
                                         {"capacities", std::move(capacities)}};
  return escapeControls(llvm::formatv("{0:2}\n", whole).str());
}

static std::string groupDigits(std::optional<int64_t> count) {
  return count ? llvm::formatv("{0:N}", *count).str() : "-";
}

/// Ascending indices, with each evenly spaced run shortened.
static std::string listIndices(ArrayRef<size_t> indices) {
  Row runs;
  while (!indices.empty()) {
    const size_t step = indices.size() > 1 ? indices[1] - indices[0] : 0;
    size_t length = 1;
    while (length < indices.size() &&
           indices[length] - indices[length - 1] == step)
      ++length;
    if (step != 1 && length < 4)
      length = 1;
    const size_t last = indices[length - 1];
    if (length == 1)
      runs.push_back(llvm::utostr(last));
    else if (step == 1)
      runs.push_back(llvm::formatv("{0}-{1}", indices[0], last));
    else
      runs.push_back(
          llvm::formatv("{0}, {1} ... {2}", indices[0], indices[1], last));
    indices = indices.drop_front(length);
  }
  return llvm::join(runs, ", ");
}

/// The first `textColumns` keep to the left, and the numbers to the right.
static void printTable(ArrayRef<Row> rows, size_t textColumns,
                       raw_ostream &os) {
  SmallVector<size_t> widths(rows.front().size());
  for (const Row &row : rows)
    for (auto [width, cell] : llvm::zip_equal(widths, row))
      width = std::max(width, cell.size());
  for (const Row &row : rows) {
    for (const auto &[column, cell] : llvm::enumerate(row))
      os << (column ? "  " : "")
         << (column < textColumns ? llvm::left_justify(cell, widths[column])
                                  : llvm::right_justify(cell, widths[column]));
    os << "\n";
  }
}

static std::string describeHeads(const ModelPlan &plan,
                                 const PlannedLayer &layer) {
  if (layer.kind == LayerKind::NoCache)
    return "";
  const LayerConfig &config = plan.bundles.at(layer.decode);
  std::string text;
  llvm::raw_string_ostream os(text);
  const int64_t values = config.valueDim.value_or(config.headDim);
  if (config.latent)
    os << config.queryHeads << " query heads on a latent of " << values
       << " and " << config.headDim - values << " RoPE channels";
  else if (config.valueDim)
    os << config.queryHeads << " query and " << config.kvHeads
       << " KV heads, keys of " << config.headDim << " and values of "
       << values;
  else
    os << config.queryHeads << " query and " << config.kvHeads
       << " KV heads of size " << config.headDim;
  if (config.sparse)
    os << ", sparse";
  if (config.sinks)
    os << ", sinks";
  if (config.softCap)
    os << llvm::format(", soft cap %g", *config.softCap);
  if (config.scale)
    os << llvm::format(", scale %g", *config.scale);
  return text;
}

/// Empty if the layers differ in their heads.
static std::string describeCommonHeads(const ModelPlan &plan) {
  std::set<std::string> heads;
  for (const PlannedLayer &layer : plan.layers)
    if (layer.kind != LayerKind::NoCache)
      heads.insert(describeHeads(plan, layer));
  return heads.size() == 1 ? *heads.begin() : "";
}

static void printHeader(const ModelPlan &plan, StringRef commonHeads,
                        raw_ostream &os) {
  // The name is the config's own text, and so is kept to one line.
  std::string name = escapeControls(plan.modelType);
  llvm::replace(name, '\n', ' ');
  const LayerConfig &config = plan.bundles.begin()->second;
  const int64_t distinct = std::ssize(plan.layers) - plan.layersOfFurtherLoops;
  os << llvm::formatv("{0}: {1} layers, {2}, layout {3}, blocks of {4} tokens\n"
                      "Each rank of {5}: {6}",
                      name.empty() ? "model" : name, plan.layers.size(),
                      config.dtype, config.layout, config.blockSize, plan.ranks,
                      commonHeads.empty() ? "the heads below" : commonHeads);
  if (plan.kvHeadCopies > 1)
    os << (commonHeads.empty() ? "; up to " : "; ") << plan.kvHeadCopies
       << " ranks hold each KV head";
  os << "\n";
  if (plan.layersOfFurtherLoops)
    os << "From " << distinct << " on, they are further loops over the model's "
       << distinct << " layers, each with a cache of its own.\n";
  if (plan.capacities.front().format == "custom")
    os << "custom is " << StringRef(plan.format).take_front(300) << "\n";
}

static void printLayers(const ModelPlan &plan, bool withHeads,
                        raw_ostream &os) {
  using Group = std::pair<StringRef, int64_t>;
  llvm::MapVector<Group, SmallVector<size_t>> groups;
  for (const bool withCache : {true, false})
    for (const auto &[index, layer] : llvm::enumerate(plan.layers))
      if (withCache == (layer.kind != LayerKind::NoCache))
        groups[{layer.decode, layer.cacheOf.value_or(-1)}].push_back(index);
  std::vector<Row> rows = {
      {"Layers", "Attention", "Heads", "Format", "Count", "Bytes/token"}};
  for (const auto &[group, indices] : groups) {
    const PlannedLayer &layer = plan.layers[indices.front()];
    std::string attention = getKindName(layer.kind).str();
    if (layer.kind == LayerKind::Sliding)
      attention += " " + groupDigits(plan.bundles.at(layer.decode).window);
    const bool hasCache = layer.kind != LayerKind::NoCache;
    std::string format = hasCache ? layer.format : "no KV cache";
    if (layer.cacheOf)
      format = "the cache of " + llvm::itostr(*layer.cacheOf);
    rows.push_back({hasCache ? listIndices(indices) : "all others", attention,
                    describeHeads(plan, layer), format,
                    groupDigits(indices.size()),
                    groupDigits(layer.bytesPerToken)});
  }
  if (!withHeads)
    for (Row &row : rows)
      row.erase(row.begin() + 2);
  printTable(rows, withHeads ? 4 : 3, os);
}

static void printCapacities(const ModelPlan &plan, raw_ostream &os) {
  if (plan.memory)
    os << "Memory of each rank: " << groupDigits(plan.memory) << " bytes. ";
  else
    os << "Give --memory to see what fits. ";
  if (plan.context)
    os << "A conversation: " << groupDigits(plan.context) << " tokens.\n";
  else
    os << "Give --context to count conversations.\n";
  std::vector<Row> rows = {{"Cache", "Bytes/token", "Bytes/conversation",
                            "Tokens", "Conversations"}};
  for (const Capacity &capacity : plan.capacities)
    rows.push_back({rows.size() == 1 ? "as above" : "all " + capacity.format,
                    groupDigits(capacity.bytesPerToken),
                    groupDigits(capacity.bytesPerConversation),
                    groupDigits(capacity.tokens),
                    groupDigits(capacity.conversations)});
  printTable(rows, 1, os);
  if (llvm::any_of(plan.layers, [](const PlannedLayer &layer) {
        return layer.kind == LayerKind::NoCache;
      }))
    os << "The state of layers with no KV cache is not counted.\n";
}

std::string toReport(const ModelPlan &plan) {
  std::string text;
  llvm::raw_string_ostream os(text);
  const std::string commonHeads = describeCommonHeads(plan);
  printHeader(plan, commonHeads, os);
  printLayers(plan, /*withHeads=*/commonHeads.empty(), os << "\n");
  printCapacities(plan, os << "\n");
  return text;
}

} // namespace mlir::kvq
