// Formats, their presets and their rotations.

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

#include <array>

namespace mlir::kvq {
namespace {

struct Preset {
  StringLiteral name;
  FormatAttr (*build)(MLIRContext *, CacheLayout);
};

/// The parameters of a `#kvq.format`, which may come in any order.
struct FormatParameters {
  ParseResult parseOne(AsmParser &parser);

  llvm::StringSet<> given;
  std::string preset;
  EncodingAttrInterface key, value;
  RotationAttrInterface keyRotation;
  CacheLayout layout = CacheLayout::AoS;
};

} // namespace

static FormatAttr turboQuant4Bit(MLIRContext *context, CacheLayout layout) {
  const NormMode norm =
      layout == CacheLayout::SoA ? NormMode::Folded : NormMode::Corrected;
  return FormatAttr::get(context, CodebookAttr::get(context, 4, norm),
                         UniformAttr::get(context, 4),
                         HadamardAttr::get(context), layout);
}

static FormatAttr ultraQuant4Bit(MLIRContext *context, CacheLayout layout) {
  return FormatAttr::get(context, MXFP4Attr::get(context),
                         MXFP4Attr::get(context), HadamardAttr::get(context),
                         layout);
}

static constexpr std::array presets = {
    Preset{"turboquant_4bit_nc", turboQuant4Bit},
    Preset{"ultraquant_4bit", ultraQuant4Bit},
};

SmallVector<StringRef> FormatAttr::getPresetNames() {
  SmallVector<StringRef> names;
  for (const Preset &preset : presets)
    names.push_back(preset.name);
  return names;
}

FormatAttr FormatAttr::getPreset(MLIRContext *context, StringRef name,
                                 CacheLayout layout) {
  for (const Preset &preset : presets)
    if (preset.name == name)
      return preset.build(context, layout);
  return {};
}

StringRef FormatAttr::getPresetName() const {
  for (const Preset &preset : presets)
    if (preset.build(getContext(), getLayout()) == *this)
      return preset.name;
  return {};
}

LogicalResult
FormatAttr::verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                          int64_t headDim) const {
  if (failed(getKey().verifyHeadDim(emitError, headDim)) ||
      failed(getValue().verifyHeadDim(emitError, headDim)))
    return failure();
  return getKeyRotation() ? getKeyRotation().verifyHeadDim(emitError, headDim)
                          : success();
}

LogicalResult
HadamardAttr::verifyHeadDim(function_ref<InFlightDiagnostic()> emitError,
                            int64_t headDim) const {
  if (llvm::isPowerOf2_64(headDim))
    return success();
  return emitError() << "expected a head size that is a power of two, for the "
                     << "Hadamard rotation, but got " << headDim;
}

template <typename Interface>
static ParseResult parseInterface(AsmParser &parser, StringRef expected,
                                  Interface &result) {
  const SMLoc loc = parser.getCurrentLocation();
  Attribute attribute;
  if (parser.parseAttribute(attribute))
    return failure();
  result = dyn_cast<Interface>(attribute);
  if (result)
    return success();
  return parser.emitError(loc)
         << "expected " << expected << ", but got " << attribute;
}

ParseResult FormatParameters::parseOne(AsmParser &parser) {
  const SMLoc loc = parser.getCurrentLocation();
  StringRef name;
  if (parser.parseKeyword(&name) || parser.parseEqual())
    return failure();
  if (!given.insert(name).second)
    return parser.emitError(loc) << "'" << name << "' is given twice";
  if (name == "preset")
    return parser.parseString(&preset);
  if (name == "key" || name == "value")
    return parseInterface(parser, "an encoding", name == "key" ? key : value);
  if (name == "key_rotation")
    return parseInterface(parser, "a rotation", keyRotation);
  if (name == "layout") {
    const auto parsed = FieldParser<CacheLayout>::parse(parser);
    layout = parsed.value_or(layout);
    return success(succeeded(parsed));
  }
  return parser.emitError(loc)
         << "expected preset, key, value, key_rotation or layout, but got '"
         << name << "'";
}

Attribute FormatAttr::parse(AsmParser &parser, Type /*type*/) {
  const SMLoc loc = parser.getCurrentLocation();
  FormatParameters parsed;
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::LessGreater,
                                     [&] { return parsed.parseOne(parser); }))
    return {};

  const bool isPreset = parsed.given.contains("preset");
  const bool isComplete =
      isPreset ? parsed.given.size() == 2 : parsed.key && parsed.value;
  if (!isComplete || !parsed.given.contains("layout")) {
    parser.emitError(loc, "expected a layout, and either a preset alone or "
                          "key and value encodings");
    return {};
  }
  if (!isPreset)
    return get(parser.getContext(), parsed.key, parsed.value,
               parsed.keyRotation, parsed.layout);
  const FormatAttr format =
      getPreset(parser.getContext(), parsed.preset, parsed.layout);
  if (!format)
    parser.emitError(loc) << "expected one of the presets "
                          << llvm::join(getPresetNames(), ", ") << ", but got '"
                          << parsed.preset << "'";
  return format;
}

void FormatAttr::print(AsmPrinter &printer) const {
  printer << "<key = " << getKey() << ", value = " << getValue();
  if (getKeyRotation())
    printer << ", key_rotation = " << getKeyRotation();
  printer << ", layout = " << stringifyCacheLayout(getLayout()) << ">";
}

} // namespace mlir::kvq
