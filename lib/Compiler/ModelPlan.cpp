// Gives each layer of a model its format and bundles, and counts their bytes.

#include "Architecture.h"
#include "LayerFormat.h"
#include "kvq/Dialect/KVQ/IR/CacheGeometry.h"
#include "kvq/Dialect/KVQ/IR/Presets.h"
#include "kvq/Dialect/KVQ/IR/Spelling.h"
#include "kvq/Support/BoundaryLayers.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

#include <cmath>
#include <set>

namespace mlir::kvq {

static FailureOr<int64_t> parseMemory(Location loc, StringRef text) {
  text = text.trim();
  const StringRef number =
      text.take_while([](char c) { return llvm::isDigit(c) || c == '.'; });
  // A letter alone is binary, as Slurm and Docker read it.
  const double unit =
      llvm::StringSwitch<double>(text.drop_front(number.size()).trim())
          .CasesLower({"", "B"}, 1)
          .CaseLower("kB", 1e3)
          .CaseLower("MB", 1e6)
          .CaseLower("GB", 1e9)
          .CaseLower("TB", 1e12)
          .CasesLower({"K", "Ki", "KiB"}, 0x1p10)
          .CasesLower({"M", "Mi", "MiB"}, 0x1p20)
          .CasesLower({"G", "Gi", "GiB"}, 0x1p30)
          .CasesLower({"T", "Ti", "TiB"}, 0x1p40)
          .Default(0);
  double count = 0;
  if (!llvm::to_float(number, count) || count * unit < 1 ||
      count * unit > 0x1p50)
    return refuseFlag(loc, "memory",
                      "from 1 byte to 1024 TiB, in bytes, MB, GB, TB, MiB, GiB "
                      "or TiB",
                      text);
  return std::llround(count * unit);
}

/// As in vLLM, ranks beyond the number of KV heads hold copies of them.
static LogicalResult divideHeads(Location loc, const AttentionLayer &layer,
                                 int64_t ranks, LayerConfig &rank) {
  if (ranks < 1 || layer.queryHeads % ranks)
    return refuseFlag(loc, "tp",
                      "a divisor of the model's " + Twine(layer.queryHeads) +
                          " query heads",
                      Twine(ranks));
  if (layer.kvHeads % ranks && ranks % layer.kvHeads)
    return refuseFlag(loc, "tp",
                      "a divisor or a multiple of the model's " +
                          Twine(layer.kvHeads) + " KV heads",
                      Twine(ranks));
  rank.queryHeads = layer.queryHeads / ranks;
  rank.kvHeads = std::max<int64_t>(layer.kvHeads / ranks, 1);
  return success();
}

static std::set<int64_t> getBoundary(Location loc, const Architecture &model,
                                     FormatAttr format) {
  if (!needsBoundaryLayers(format))
    return {};
  const int64_t count = std::ssize(model.layers);
  std::set<int64_t> boundary = getBoundaryLayers(count, model.isHybrid);
  if (std::ssize(boundary) == count)
    emitWarning(loc) << "all " << count << " layers are boundary layers, so "
                     << "none is quantized; --skip-layers changes that";
  return boundary;
}

/// A quantized key is off by a share of its length, so a large bias drowns what
/// tells keys apart. Only the weights show how large a layer's bias is.
static std::set<int64_t>
getDefaultSkipped(Location loc, const Architecture &model, FormatAttr format) {
  const auto key = format.getEncoding(Side::Key);
  if (!model.hasKeyBias || (key && key.getBits() == 16) ||
      format.getFields().rope != RopePairs::None)
    return getBoundary(loc, model, format);
  emitWarning(loc)
      << "no layer is quantized: this model's keys have a bias, a large one "
         "ruins quantized keys, and a config does not show its size. Name the "
         "layers in which it is large, as in --skip-layers boundary,5 (see "
         "\"Unquantized layers\" in docs/models.md)";
  const auto all = llvm::seq<int64_t>(std::ssize(model.layers));
  return {all.begin(), all.end()};
}

static FailureOr<std::set<int64_t>> parseSkipped(Location loc,
                                                 const Architecture &model,
                                                 FormatAttr format,
                                                 StringRef text) {
  const int64_t count = std::ssize(model.layers);
  std::set<int64_t> listed;
  std::set<int64_t> skipped;
  if (canonicalName(text) == "none")
    return skipped;
  for (const StringRef word : llvm::split(text, ',')) {
    int64_t index = 0;
    if (canonicalName(word) == "boundary")
      skipped = getBoundary(loc, model, format);
    else if (!word.trim().getAsInteger(10, index) && index >= 0 &&
             index < count)
      listed.insert(index);
    else
      return refuseFlag(loc, "skip-layers",
                        "none, or boundary and layers from 0 to " +
                            Twine(count - 1) + " with commas between",
                        text);
  }
  skipped.insert(listed.begin(), listed.end());
  for (const int64_t index : listed)
    if (const auto owner = model.layers[index].cacheOf;
        owner && !skipped.contains(*owner))
      return refuseFlag(loc, "skip-layers",
                        "a list with layer " + Twine(*owner) +
                            ", whose cache layer " + Twine(index) + " reads",
                        text);
  return skipped;
}

static LayerConfig withPreset(LayerConfig config, StringRef preset) {
  config.preset = preset.str();
  config.key = config.value = config.keyRotation = config.valueRotation = "";
  config.keyScale = config.valueScale = "";
  config.ropeChannels.reset();
  return config;
}

static std::string getFormatName(FormatAttr format) {
  const StringRef name = format.getPresetName();
  return name.empty() ? "custom" : name.str();
}

/// Of a config that buildLayerProgram accepts.
static int64_t getBytesPerToken(FormatAttr format, const LayerConfig &config) {
  const auto cache =
      CacheType::get(format.getContext(), format, config.blockSize,
                     config.kvHeads, config.headDim, config.valueDim);
  return config.kvHeads * CacheGeometry(cache).slotBytes();
}

/// The start of the names of the bundles that have this `decode`. Layers of one
/// kind and format may still differ in their heads, and then get numbers.
static std::string findStem(const ModelPlan &plan, const PlannedLayer &layer,
                            const LayerConfig &decode) {
  const auto shape = [](const LayerConfig &config) {
    return std::tie(config.queryHeads, config.kvHeads, config.headDim,
                    config.valueDim, config.sinks, config.window,
                    config.softCap, config.scale);
  };
  const std::string first =
      (layer.kind == LayerKind::Full ? "full-" : "sliding-") + layer.format;
  for (int64_t number = 1;; ++number) {
    std::string stem = number == 1 ? first : first + "-" + llvm::itostr(number);
    const auto taken = plan.bundles.find(stem + "-decode");
    if (taken == plan.bundles.end() || shape(taken->second) == shape(decode))
      return stem;
  }
}

/// A preset's format may depend on these.
static LayerConfig withChannels(LayerConfig config, const Architecture &model,
                                const AttentionLayer &layer) {
  if (layer.latentDim) {
    config.latent = true;
    config.sparse = layer.isSparse;
    config.headDim = layer.latentDim + layer.ropeDim;
    config.valueDim = layer.latentDim;
    return config;
  }
  config.headDim = layer.headDim;
  if (layer.valueHeadDim != layer.headDim)
    config.valueDim = layer.valueHeadDim;
  const auto turning = static_cast<int64_t>(static_cast<double>(layer.headDim) *
                                            model.ropeShare);
  if (!config.ropeChannels && turning != layer.headDim)
    config.ropeChannels = turning;
  return config;
}

/// A prompt with nothing cached is cheaper on the heads that its latents expand
/// to. They come as a raw chunk, and are not stored.
static LayerConfig withExpandedHeads(const LayerConfig &latent,
                                     const AttentionLayer &layer) {
  LayerConfig config = withPreset(latent, latent.dtype);
  config.latent = false;
  config.rawChunk = true;
  config.kvHeads = config.queryHeads;
  config.headDim = layer.headDim;
  config.valueDim = layer.valueHeadDim;
  return config;
}

/// `config` has what all layers share, and this one's channels.
static LogicalResult addLayer(Location loc, const AttentionLayer &attention,
                              bool isSkipped, LayerConfig config,
                              ModelPlan &plan) {
  PlannedLayer &layer = plan.layers.emplace_back();
  layer.kind = attention.kind;
  if (layer.kind == LayerKind::NoCache)
    return success();
  layer.isSkipped = isSkipped;
  layer.cacheOf = attention.cacheOf;
  config.sinks |= attention.sinks;
  config.window = attention.window;
  config.softCap = attention.softCap;
  config.scale = attention.scale;
  // The logits are those of the expanded heads, whatever the latent's size.
  if (config.latent && !config.scale)
    config.scale = 1 / std::sqrt(attention.headDim);
  const bool hasPrefill = config.maxQueryLength > 1;
  // Each query row has its own slots, so one bundle takes any batch.
  if (config.sparse) {
    config.maxQueryLength = 1;
    config.rawChunk = false;
  }
  if (isSkipped)
    config = withPreset(config, config.dtype);
  const FormatAttr format = getLayerFormat(loc, config);
  if (!format ||
      failed(CacheType::verify([&] { return emitError(attention.headDimLoc); },
                               format, /*blockSize=*/1, /*kvHeads=*/1,
                               config.headDim, config.valueDim)) ||
      failed(divideHeads(loc, attention, plan.ranks, config)))
    return failure();
  // Layers share a bundle unless their formats differ.
  LayerConfig turningAll = config;
  turningAll.ropeChannels.reset();
  if (getLayerFormat(loc, turningAll) == format)
    config = turningAll;
  plan.kvHeadCopies =
      std::max(plan.kvHeadCopies, plan.ranks / attention.kvHeads);

  layer.format = getFormatName(format);
  const std::string stem = findStem(plan, layer, config);
  layer.decode = stem + "-decode";
  if (!plan.bundles.contains(layer.decode) && !buildLayerProgram(loc, config))
    return failure();
  if (!layer.cacheOf)
    layer.bytesPerToken = getBytesPerToken(format, config);
  layer.rawTokens = format.getFields().rawTokens();
  if (hasPrefill) {
    layer.prefill = config.sparse ? layer.decode : stem + "-prefill";
    plan.bundles.emplace(layer.prefill, config);
  }
  if (hasPrefill && config.latent && !config.sparse) {
    layer.fresh = "fresh-prefill";
    plan.bundles.emplace(layer.fresh, withExpandedHeads(config, attention));
  }
  config.maxQueryLength = 1;
  config.rawChunk = false;
  plan.bundles.emplace(layer.decode, config);
  return success();
}

/// With `elementBytes` for each channel of a key or value, or else as planned.
static LogicalResult addCapacity(Location loc, StringRef format,
                                 std::optional<int64_t> elementBytes,
                                 ModelPlan &plan) {
  Capacity &capacity = plan.capacities.emplace_back();
  capacity.format = format.str();
  const int64_t block = plan.bundles.begin()->second.blockSize;
  int64_t conversation = 0;
  for (const PlannedLayer &layer : plan.layers) {
    if (layer.kind == LayerKind::NoCache || layer.cacheOf)
      continue;
    const LayerConfig &config = plan.bundles.at(layer.decode);
    const int64_t channels =
        config.kvHeads *
        (config.headDim +
         (config.latent ? 0 : config.valueDim.value_or(config.headDim)));
    const int64_t bytes =
        elementBytes ? *elementBytes * channels : layer.bytesPerToken;
    capacity.bytesPerToken += bytes;
    int64_t blocks = llvm::divideCeilSigned(plan.context.value_or(0), block);
    // At worst, a window's first token is the last of its block.
    if (layer.kind == LayerKind::Sliding)
      blocks = std::min<int64_t>(
          blocks, llvm::divideCeilSigned(*config.window - 1, block) + 1);
    int64_t total = 0;
    const int64_t raw = elementBytes ? 0 : layer.rawTokens * 2 * channels;
    if (llvm::MulOverflow(blocks, block * bytes, total) ||
        llvm::AddOverflow(total, raw, total) ||
        llvm::AddOverflow(conversation, total, conversation))
      return refuseFlag(loc, "context", "short enough to take under 2^63 bytes",
                        Twine(*plan.context));
  }
  if (plan.context)
    capacity.bytesPerConversation = conversation;
  if (plan.memory)
    capacity.tokens = *plan.memory / capacity.bytesPerToken / block * block;
  if (plan.memory && plan.context)
    capacity.conversations = *plan.memory / conversation;
  return success();
}

FailureOr<ModelPlan> planModel(Location loc, llvm::SourceMgr &sources,
                               const ModelOptions &options,
                               LayerConfig common) {
  loc.getContext()->loadDialect<KVQDialect>();
  const auto config = ConfigObject::load(loc, sources, options.config);
  if (failed(config))
    return failure();
  const auto decoder = findDecoder(loc, *config, options.like);
  if (failed(decoder))
    return failure();
  const FailureOr<Architecture> model = readArchitecture(*decoder);
  if (failed(model))
    return failure();
  if (common.dtype.empty()) {
    const FailureOr<std::string> dtype = readDType(*config);
    if (failed(dtype))
      return failure();
    common.dtype = *dtype;
  }
  // A skipped layer's format is named after it.
  if (common.dtype != "bf16" && common.dtype != "f16")
    return refuseFlag(loc, "dtype", "bf16 or f16", common.dtype);

  ModelPlan plan;
  plan.modelType = model->modelType;
  plan.layersOfFurtherLoops = model->layersOfFurtherLoops;
  plan.ranks = options.ranks;
  plan.context = options.context ? options.context : model->longestContext;
  if (plan.context.value_or(1) < 1)
    return refuseFlag(loc, "context", "at least 1", Twine(*plan.context));
  if (options.memory) {
    plan.memory = parseMemory(loc, *options.memory);
    if (!plan.memory)
      return failure();
  }

  const auto firstWithCache =
      std::ranges::max_element(model->layers, {}, [](const auto &layer) {
        return layer.kind != LayerKind::NoCache;
      });
  const FormatAttr format =
      getLayerFormat(loc, withChannels(common, *model, *firstWithCache));
  if (!format)
    return failure();
  if (format.isLatent() && !firstWithCache->latentDim)
    return refuseFlag(loc, "preset",
                      "a format of keys and values, as " + model->modelType +
                          " has no latent attention",
                      getFormatName(format));
  common.layout = stringifyCacheLayout(format.getLayout());
  llvm::raw_string_ostream(plan.format) << format;
  const FailureOr<std::set<int64_t>> skipped =
      options.skipLayers
          ? parseSkipped(loc, *model, format, *options.skipLayers)
          : getDefaultSkipped(loc, *model, format);
  if (failed(skipped))
    return failure();
  for (const auto &[index, layer] : llvm::enumerate(model->layers))
    if (failed(addLayer(loc, layer,
                        skipped->contains(layer.cacheOf.value_or(index)),
                        withChannels(common, *model, layer), plan)))
      return failure();

  if (failed(addCapacity(loc, getFormatName(format), {}, plan)) ||
      failed(addCapacity(loc, "bf16", 2, plan)) ||
      failed(addCapacity(loc, "fp8", 1, plan)))
    return failure();
  return plan;
}

} // namespace mlir::kvq
