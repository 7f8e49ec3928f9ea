// A format's checks and its text.

#include "kvq/Dialect/KVQ/IR/Presets.h"
#include "kvq/Support/Limits.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

#include <variant>

namespace mlir::kvq {

SmallVector<PartAttr> FormatAttr::getKeyParts() const {
  const ArrayAttr parts = getFields().keyParts;
  return parts ? llvm::to_vector(parts.getAsRange<PartAttr>())
               : SmallVector<PartAttr>();
}

bool FormatAttr::rotates(Side side) const {
  return getRotation(side) ||
         (side == Side::Key && llvm::any_of(getKeyParts(), [](PartAttr part) {
            return part.getRotation() != nullptr;
          }));
}

bool FormatAttr::hasWholeRows() const {
  return getFields().rawTokens() == 0 &&
         llvm::all_of(bothSides, [&](Side side) {
           const SideFields fields = getFields().of(side);
           return fields.encoding && !fields.encoding.learnsLevels() &&
                  fields == SideFields{fields.encoding, fields.rotation};
         });
}

bool FormatAttr::isPlain() const {
  return hasWholeRows() && llvm::all_of(bothSides, [&](Side side) {
           return getEncoding(side).getBits() == 16 && !getRotation(side);
         });
}

static LogicalResult verifyKey(function_ref<InFlightDiagnostic()> emitError,
                               const FormatFields &fields) {
  const int64_t parts = fields.keyParts ? std::ssize(fields.keyParts) : 0;
  if (fields.key.encoding ? parts != 0 : parts < 2 || parts > limits::keyParts)
    return emitError() << "expected the key to be an encoding or a list of 2 "
                       << "to " << limits::keyParts << " parts, but got "
                       << parts;
  if (parts != 0 && (fields.key.rotation || fields.key.hasMatrix))
    return emitError() << "expected the key's parts to name their own "
                       << "rotations, but got a "
                       << (fields.key.rotation ? "key_rotation" : "key_matrix");
  if (fields.rope != RopePairs::None && fields.isLatent)
    return emitError() << "expected either rope or latent, but got both";
  if (fields.rope != RopePairs::None && !fields.key.hasMean)
    return emitError() << "expected a key_mean for rope to turn, but got none";
  if (fields.rope == RopePairs::None && fields.ropeChannels != 0)
    return emitError() << "expected rope with rope_channels, but got none";
  return success();
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): TableGen declares it.
LogicalResult FormatAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                 FormatFields fields) {
  constexpr int64_t widestAlignment = 16;
  if (failed(verifyKey(emitError, fields)))
    return failure();
  if (fields.value.encoding.hasSketch())
    return emitError() << "expected values with no sketch, which estimates "
                       << "inner products and so serves only keys, but got "
                       << fields.value.encoding;
  for (auto [name, count, most] :
       {std::tuple("raw_first", fields.rawFirst, limits::rawTokens),
        std::tuple("raw_last", fields.rawLast, limits::rawTokens),
        std::tuple("rope_channels", fields.ropeChannels, limits::headDim)})
    if (count < 0 || count > most)
      return emitError() << "expected " << name << " from 0 to " << most
                         << ", but got " << count;
  if (!llvm::isPowerOf2_64(fields.slotAlignment) || fields.slotAlignment < 1 ||
      fields.slotAlignment > widestAlignment)
    return emitError() << "expected a slot_alignment of 1, 2, 4, 8 or 16, but "
                       << "got " << fields.slotAlignment;
  if (fields.layout == CacheLayout::SoA &&
      (fields.fieldsLast || fields.slotAlignment != 1))
    return emitError() << "expected fields_last and slot_alignment only with "
                          "the layout aos, but got soa";
  return success();
}

namespace {

/// A field's name in the text, and where its value lies.
struct NamedField {
  StringLiteral name;
  std::variant<EncodingAttrInterface *, RotationAttrInterface *, Granularity *,
               RopePairs *, CacheLayout *, bool *, int64_t *>
      place;
};

/// In the order in which they are printed.
SmallVector<NamedField> nameFields(FormatFields &fields) {
  return {{"key", &fields.key.encoding},
          {"value", &fields.value.encoding},
          {"key_rotation", &fields.key.rotation},
          {"value_rotation", &fields.value.rotation},
          {"key_scale", &fields.key.scale},
          {"value_scale", &fields.value.scale},
          {"key_mean", &fields.key.hasMean},
          {"value_mean", &fields.value.hasMean},
          {"key_matrix", &fields.key.hasMatrix},
          {"value_matrix", &fields.value.hasMatrix},
          {"rope", &fields.rope},
          {"rope_channels", &fields.ropeChannels},
          {"raw_first", &fields.rawFirst},
          {"raw_last", &fields.rawLast},
          {"latent", &fields.isLatent},
          {"fields_last", &fields.fieldsLast},
          {"slot_alignment", &fields.slotAlignment},
          {"layout", &fields.layout}};
}

/// Reads the fields, which may come in any order.
struct FormatParser {
  ParseResult parseField();
  /// Fills in the fields that were not given from the preset.
  ParseResult applyPreset(SMLoc loc);

  AsmParser &parser;
  llvm::StringSet<> given;
  std::string preset;
  int64_t headDim = 0;
  FormatFields fields;
};

} // namespace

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

static ParseResult parseValue(AsmParser &parser, EncodingAttrInterface &value) {
  return parseInterface(parser, "an encoding", value);
}

static ParseResult parseValue(AsmParser &parser, RotationAttrInterface &value) {
  return parseInterface(parser, "a rotation", value);
}

static ParseResult parseValue(AsmParser &parser, bool &value) {
  value = succeeded(parser.parseOptionalKeyword("true"));
  if (value || succeeded(parser.parseOptionalKeyword("false")))
    return success();
  return parser.emitError(parser.getCurrentLocation(),
                          "expected true or false");
}

template <typename Scalar>
static ParseResult parseValue(AsmParser &parser, Scalar &value) {
  const FailureOr<Scalar> parsed = FieldParser<Scalar>::parse(parser);
  value = parsed.value_or(value);
  return success(succeeded(parsed));
}

static ParseResult parseParts(AsmParser &parser, ArrayAttr &list) {
  SmallVector<Attribute> parts;
  auto parsePart = [&] {
    PartAttr part;
    const ParseResult result = parseInterface(parser, "a #kvq.part", part);
    parts.push_back(part);
    return result;
  };
  if (parser.parseCommaSeparatedList(parsePart) || parser.parseRSquare())
    return failure();
  list = parser.getBuilder().getArrayAttr(parts);
  return success();
}

ParseResult FormatParser::parseField() {
  const SMLoc loc = parser.getCurrentLocation();
  StringRef name;
  if (parser.parseKeyword(&name) || parser.parseEqual())
    return failure();
  if (!given.insert(name).second)
    return parser.emitError(loc) << "'" << name << "' is given twice";
  if (name == "preset")
    return parser.parseString(&preset);
  if (name == "head_dim")
    return parser.parseInteger(headDim);
  if (name == "key" && succeeded(parser.parseOptionalLSquare()))
    return parseParts(parser, fields.keyParts);
  std::string known = "preset, head_dim";
  for (const NamedField &field : nameFields(fields)) {
    if (field.name == name)
      return std::visit([&](auto *place) { return parseValue(parser, *place); },
                        field.place);
    known += ((field.name == "layout" ? " or " : ", ") + field.name).str();
  }
  return parser.emitError(loc)
         << "expected " << known << ", but got '" << name << "'";
}

ParseResult FormatParser::applyPreset(SMLoc loc) {
  FailureOr<FormatFields> merged = getPreset(
      [&] { return parser.emitError(loc); }, parser.getContext(), preset,
      {fields.layout, headDim, fields.ropeChannels, fields.isLatent});
  if (failed(merged))
    return failure();
  // Some presets take rope_channels as an option, and have no such field.
  if (merged->rope == RopePairs::None && !given.contains("rope"))
    given.erase("rope_channels");
  for (auto [own, ofPreset] :
       llvm::zip(nameFields(fields), nameFields(*merged)))
    if (given.contains(own.name))
      std::visit(
          [&](auto *place) { *place = *std::get<decltype(place)>(own.place); },
          ofPreset.place);
  fields = *merged;
  return success();
}

Attribute FormatAttr::parse(AsmParser &parser, Type /*type*/) {
  const SMLoc loc = parser.getCurrentLocation();
  FormatParser parsed{parser};
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::LessGreater,
                                     [&] { return parsed.parseField(); }))
    return {};

  auto has = [&](StringRef name) { return parsed.given.contains(name); };
  const bool isComplete =
      has("preset") ? !has("key") && !has("value") && !has("key_rotation") &&
                          !has("value_rotation")
                    : has("key") && has("value") && !has("head_dim");
  if (!isComplete || !has("layout")) {
    parser.emitError(loc, "expected a layout, and either a preset alone or "
                          "key and value encodings");
    return {};
  }
  if (has("preset") && parsed.applyPreset(loc))
    return {};
  return parser.getChecked<FormatAttr>(loc, parser.getContext(), parsed.fields);
}

void FormatAttr::print(AsmPrinter &printer) const {
  FormatFields fields = getFields();
  FormatFields defaults;
  llvm::ListSeparator comma;
  printer << "<";
  if (fields.keyParts) {
    printer << StringRef(comma) << "key = [";
    llvm::interleaveComma(fields.keyParts, printer);
    printer << "]";
  }
  for (auto [field, usual] :
       llvm::zip(nameFields(fields), nameFields(defaults)))
    std::visit(
        [&]<typename Value>(Value *place) {
          if (*place == *std::get<Value *>(usual.place) &&
              field.name != "layout")
            return;
          printer << StringRef(comma) << field.name << " = ";
          if constexpr (std::is_enum_v<Value>)
            printer << stringifyEnum(*place);
          else
            printer << *place;
        },
        field.place);
  printer << ">";
}

} // namespace mlir::kvq
