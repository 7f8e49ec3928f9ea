// Reads the flags that name a cache's format.

#include "LayerFormat.h"

#include "kvq/Dialect/KVQ/IR/Presets.h"
#include "kvq/Dialect/KVQ/IR/Spelling.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

namespace mlir::kvq {

InFlightDiagnostic refuseFlag(Location loc, StringRef flag,
                              const Twine &expected, const Twine &got) {
  return emitError(loc) << "expected --" << flag << " to be " << expected
                        << ", but got '" << got << "'";
}

/// The attribute's text, without its dialect, for a short name.
static std::string expandShortName(StringRef name, NormMode norm) {
  const StringRef element = StringSwitch<StringRef>(name)
                                .Cases({"bf16", "f16"}, name)
                                .Case("fp8", "f8E4M3FN")
                                .Case("fp8_fnuz", "f8E4M3FNUZ")
                                .Default("");
  if (!element.empty())
    return ("float<" + element + ">").str();
  const StringRef stem = name.rtrim("0123456789");
  const std::string start =
      (stem + "<bits = " + name.drop_front(stem.size())).str();
  if (stem == name)
    return name.str();
  if (stem == "codebook")
    return (start + ", norm = " + stringifyNormMode(norm) + ">").str();
  if (stem == "qjl")
    return start + ", projection = orthogonal>";
  return stem == "uniform" || stem == "octave" ? start + ">" : name.str();
}

static constexpr size_t longestQuote = 120;

static LogicalResult readKeyParts(Location loc, StringRef given,
                                  ArrayAttr &parts) {
  std::string reason;
  const auto list = dyn_cast_if_present<ArrayAttr>(
      parseQuietly(loc.getContext(), given, reason));
  if (!list || !llvm::all_of(list, llvm::IsaPred<PartAttr>))
    return refuseFlag(loc, "key", "an encoding, or a list of #kvq.part",
                      given.take_front(longestQuote))
           << reason;
  parts = list;
  return success();
}

/// Leaves `scale` as it is if the flag is not given.
static LogicalResult readScale(Location loc, StringRef flag, StringRef given,
                               Granularity &scale) {
  const auto granularity = symbolizeGranularity(canonicalName(given));
  scale = granularity.value_or(scale);
  if (granularity || given.empty())
    return success();
  return refuseFlag(loc, flag, "none, per_tensor, per_head or per_channel",
                    given);
}

/// Leaves `part` as it is if the flag is not given.
template <typename Interface>
static LogicalResult readPart(Location loc, StringRef flag, StringRef given,
                              NormMode norm, Interface &part) {
  constexpr bool isRotation = std::is_same_v<Interface, RotationAttrInterface>;
  if (given.empty())
    return success();
  part = {};
  StringRef text = given.trim();
  text.consume_front("#kvq.");
  const StringRef parameters = text.substr(text.find('<'));
  const std::string name = canonicalName(text.drop_back(parameters.size()));
  if (isRotation && name == "none" && parameters.empty())
    return success();
  std::string reason;
  const std::string attribute = parameters.empty() ? expandShortName(name, norm)
                                                   : name + parameters.str();
  part = dyn_cast_if_present<Interface>(
      parseQuietly(loc.getContext(), "#kvq." + attribute, reason));
  if (part)
    return success();
  return refuseFlag(loc, flag,
                    isRotation
                        ? "none, hadamard, hadamard<seed = N>, "
                          "orthogonal<seed = N> or orthogonal<matrix = M>"
                        : "codebookN, uniformN or qjlN with N from 2 to "
                          "4, mxfp4, nvfp4, bf16, f16, fp8, fp8_fnuz, or an "
                          "encoding such as codebook<bits = 3, norm = plain>",
                    given.take_front(longestQuote))
         << reason;
}

/// What the other flags then replace parts of.
static FailureOr<FormatFields> readPreset(Location loc,
                                          const LayerConfig &config) {
  const bool isNamed = !spellsFormat(config.preset);
  const std::optional<CacheLayout> layout = symbolizeCacheLayout(config.layout);
  if (isNamed && !layout)
    return refuseFlag(loc, "layout", "aos or soa", config.layout);
  if (config.preset.empty() && !config.key.empty() && !config.value.empty())
    return FormatFields{.layout = layout.value_or(CacheLayout::AoS),
                        .isLatent = config.latent};
  if (isNamed && !llvm::is_contained(getPresetNames(), config.preset))
    return refuseFlag(loc, "preset",
                      "one of " + llvm::join(getPresetNames(), ", "),
                      config.preset);
  FailureOr<FormatFields> fields = readFormat(
      loc, config.preset, config.layout,
      {.headDim = config.latent ? config.valueDim.value_or(config.headDim)
                                : config.headDim,
       .ropeChannels = config.ropeChannels.value_or(0),
       .isLatent = config.latent});
  // A list of slots does not say which of its tokens a preset would keep raw.
  if (succeeded(fields) && isNamed && config.sparse)
    fields->rawFirst = fields->rawLast = 0;
  return fields;
}

FormatAttr getLayerFormat(Location loc, const LayerConfig &config) {
  FailureOr<FormatFields> fields = readPreset(loc, config);
  if (failed(fields))
    return {};
  SideFields &key = fields->key, &value = fields->value;
  // Keys follow the presets; values take the norm that is cheapest to decode.
  const NormMode folded = NormMode::Folded;
  const NormMode keyNorm =
      fields->layout == CacheLayout::SoA ? folded : NormMode::Corrected;
  const StringRef keyText = StringRef(config.key).trim();
  const bool hasParts = keyText.starts_with("[");
  // Each part has its own rotation.
  if (hasParts)
    std::tie(key.encoding, key.rotation) = std::pair(nullptr, nullptr);
  else if (!keyText.empty())
    fields->keyParts = nullptr;
  if (failed(hasParts
                 ? readKeyParts(loc, keyText, fields->keyParts)
                 : readPart(loc, "key", config.key, keyNorm, key.encoding)) ||
      failed(readPart(loc, "value", config.value, folded, value.encoding)) ||
      failed(readPart(loc, "key-rotation", config.keyRotation, folded,
                      key.rotation)) ||
      failed(readPart(loc, "value-rotation", config.valueRotation, folded,
                      value.rotation)) ||
      failed(readScale(loc, "key-scale", config.keyScale, key.scale)) ||
      failed(readScale(loc, "value-scale", config.valueScale, value.scale)))
    return {};
  return FormatAttr::getChecked([&] { return emitError(loc); },
                                loc.getContext(), *fields);
}

} // namespace mlir::kvq
