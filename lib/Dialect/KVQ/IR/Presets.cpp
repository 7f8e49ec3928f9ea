#include "kvq/Dialect/KVQ/IR/Presets.h"

#include "kvq/Dialect/KVQ/IR/Spelling.h"
#include "kvq/Support/Limits.h"
#include "kvq/Support/TextCheck.h"
#include "mlir/AsmParser/AsmParser.h"
#include "llvm/ADT/StringExtras.h"

#include <array>
#include <random>

namespace mlir::kvq {

/// Octave rotates and scales a key in blocks of this many channels.
static constexpr int64_t octaveBlock = 64;

template <unsigned KeyBits, unsigned ValueBits>
static FormatFields turboQuant(MLIRContext *context,
                               const PresetOptions &options) {
  const NormMode norm = options.layout == CacheLayout::SoA || options.isLatent
                            ? NormMode::Folded
                            : NormMode::Corrected;
  return {.key = {CodebookAttr::get(context, KeyBits, norm),
                  HadamardAttr::get(context)},
          .value = {UniformAttr::get(context, ValueBits)}};
}

static FormatFields turboQuantFp8Keys(MLIRContext *context,
                                      const PresetOptions &) {
  return {.key = {FloatEncodingAttr::get(Float8E4M3FNType::get(context))},
          .value = {UniformAttr::get(context, 4)}};
}

/// vLLM's scale clips the largest element of many groups. A wide one does not.
template <bool IsWide>
static FormatFields ultraQuant(MLIRContext *context, const PresetOptions &) {
  const MXFP4Attr encoding =
      IsWide ? MXFP4Attr::get(context, 0.2F) : MXFP4Attr::get(context);
  return {.key = {encoding, HadamardAttr::get(context)}, .value = {encoding}};
}

template <typename Element>
static FormatFields plainFloats(MLIRContext *context, const PresetOptions &) {
  const SideFields side{FloatEncodingAttr::get(Element::get(context))};
  return {.key = side, .value = side};
}

template <unsigned Bits>
static FormatFields calibrated(MLIRContext *context,
                               const PresetOptions &options) {
  const SideFields key{.encoding =
                           CodebookAttr::get(context, Bits, NormMode::Folded),
                       .rotation = HadamardAttr::get(context),
                       .scale = Granularity::PerChannel,
                       .hasMean = true};
  // At 4 bits, equal steps are as accurate as a codebook and quicker to decode.
  SideFields value = key;
  if (Bits == 4)
    value.encoding = UniformAttr::get(context, Bits);
  return {.key = key,
          .value = value,
          .rope = RopePairs::Halves,
          .ropeChannels = options.ropeChannels == options.headDim
                              ? 0
                              : options.ropeChannels,
          .rawFirst = 4,
          .rawLast = 32};
}

/// Its signs are what PyTorch's generator, a Mersenne Twister, draws.
static HadamardAttr octaveRotation(MLIRContext *context, int64_t first,
                                   int64_t channels) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): it is part of the format.
  std::mt19937 generator(0x5E17);
  generator.discard(first);
  std::string signs(channels, '+');
  for (char &sign : signs)
    sign = generator() % 2 != 0 ? '-' : '+';
  return HadamardAttr::get(context, std::nullopt,
                           StringAttr::get(context, signs),
                           /*interleaved=*/true);
}

template <unsigned ValueBits, bool IsCompact>
static FormatFields octave(MLIRContext *context, const PresetOptions &options) {
  const int64_t size = options.headDim;
  const int64_t block = IsCompact ? size : octaveBlock;
  const int64_t wide = options.ropeChannels != 0 ? options.ropeChannels : size;
  FormatFields fields{.value = {OctaveAttr::get(context, ValueBits),
                                octaveRotation(context, 0, size)}};
  SmallVector<Attribute> parts;
  for (int64_t first = 0; first < size; first += block) {
    fields.key = {OctaveAttr::get(context, !IsCompact && first < wide ? 4 : 3),
                  octaveRotation(context, first, block)};
    parts.push_back(PartAttr::get(context, block, fields.key.encoding,
                                  fields.key.rotation));
  }
  if (parts.size() > 1) {
    fields.key = {};
    fields.keyParts = ArrayAttr::get(context, parts);
  }
  if (options.layout == CacheLayout::AoS) {
    fields.fieldsLast = true;
    fields.slotAlignment = IsCompact ? 4 : 8;
  }
  return fields;
}

static SideFields plainBF16(MLIRContext *context) {
  return {FloatEncodingAttr::get(BFloat16Type::get(context))};
}

static FormatFields deepSeekFp8(MLIRContext *context, const PresetOptions &) {
  return {.key = plainBF16(context),
          .value = {ScaledFP8Attr::get(context, 128)},
          .isLatent = true};
}

static FormatFields deepSeekNvfp4(MLIRContext *context,
                                  const PresetOptions &options) {
  return {.key = {FloatEncodingAttr::get(Float8E4M3FNType::get(context))},
          .value = {NVFP4Attr::get(context, /*transposed=*/true)},
          .isLatent = true,
          .fieldsLast = options.layout == CacheLayout::AoS};
}

static FormatFields mxfp4Latent(MLIRContext *context, const PresetOptions &) {
  const FloatAttr usual = MXFP4Attr::get(context).getScaleFactor();
  return {.key = plainBF16(context),
          .value = {MXFP4Attr::get(context, usual, /*round_up=*/true)},
          .isLatent = true};
}

/// A latent moves the logits, so it is stored with a key's care. The RoPE part
/// is small, and has large outliers.
static FormatFields toLatent(const FormatFields &usual) {
  constexpr int64_t widestAccess = 16;
  FormatFields fields{.value = usual.keyParts ? usual.value : usual.key,
                      .layout = usual.layout,
                      .rawFirst = usual.rawFirst,
                      .rawLast = usual.rawLast,
                      .isLatent = true};
  if (isa<FloatEncodingAttr>(usual.value.encoding)) {
    fields.key = usual.key;
    return fields;
  }
  fields.key = plainBF16(usual.value.encoding.getContext());
  if (usual.layout == CacheLayout::AoS) {
    fields.fieldsLast = true;
    fields.slotAlignment = widestAccess;
  }
  return fields;
}

static bool fitsAny(const PresetOptions &) { return true; }

/// At other sizes, Octave's blocks for the values are not Hadamard's own.
template <bool IsCompact>
static bool fitsOctave(const PresetOptions &options) {
  const int64_t size = options.headDim;
  return size >= octaveBlock && size <= limits::keyParts * octaveBlock &&
         (llvm::isPowerOf2_64(size) ||
          (!IsCompact && (size & -size) == octaveBlock)) &&
         options.ropeChannels % octaveBlock == 0 &&
         options.ropeChannels <= size;
}

namespace {
struct Preset {
  FormatFields build(MLIRContext *context, const PresetOptions &options) const {
    FormatFields fields = describe(context, options);
    fields.layout = options.layout;
    return options.isLatent && !fields.isLatent ? toLatent(fields) : fields;
  }

  StringLiteral name;
  FormatFields (*describe)(MLIRContext *, const PresetOptions &);
  bool (*fits)(const PresetOptions &) = fitsAny;
};
} // namespace

static constexpr std::array presets = {
    Preset{"turboquant_4bit_nc", turboQuant<4, 4>},
    Preset{"turboquant_k3v4_nc", turboQuant<3, 4>},
    Preset{"turboquant_3bit_nc", turboQuant<3, 3>},
    Preset{"turboquant_k8v4", turboQuantFp8Keys},
    Preset{"ultraquant_4bit", ultraQuant<false>},
    Preset{"bf16", plainFloats<BFloat16Type>},
    Preset{"f16", plainFloats<Float16Type>},
    Preset{"fp8", plainFloats<Float8E4M3FNType>},
    Preset{"fp8_fnuz", plainFloats<Float8E4M3FNUZType>},
    Preset{"kvq_4bit", calibrated<4>},
    Preset{"kvq_3bit", calibrated<3>},
    Preset{"ultraquant_4bit_wide", ultraQuant<true>},
    Preset{"octave_k3v4", octave<4, false>, fitsOctave<false>},
    Preset{"octave_k3v3", octave<3, false>, fitsOctave<false>},
    Preset{"octave_k3v3_compact", octave<3, true>, fitsOctave<true>},
    Preset{"fp8_ds_mla", deepSeekFp8},
    Preset{"nvfp4_ds_mla", deepSeekNvfp4},
    Preset{"mxfp4_mla", mxfp4Latent},
};

SmallVector<StringRef> getPresetNames() {
  return llvm::map_to_vector(
      presets, [](const Preset &preset) -> StringRef { return preset.name; });
}

FailureOr<FormatFields> getPreset(function_ref<InFlightDiagnostic()> emitError,
                                  MLIRContext *context, StringRef name,
                                  const PresetOptions &options) {
  const std::string canonical = canonicalName(name);
  const auto *preset = llvm::find_if(
      presets, [&](const Preset &each) { return each.name == canonical; });
  if (preset == presets.end())
    return emitError() << "expected one of the presets "
                       << llvm::join(getPresetNames(), ", ") << ", but got '"
                       << name << "'";
  if (preset->fits(options))
    return preset->build(context, options);
  return emitError() << "expected " << preset->name
                     << " to have a head_dim of 64, 128, 256 or 512, or unless "
                        "it is compact 192, 320 or 448, and rope_channels that "
                        "are a multiple of 64 within it, but got "
                     << options.headDim << " and " << options.ropeChannels;
}

/// Those with which a preset would give `format`, if any does.
static PresetOptions inferOptions(FormatAttr format) {
  PresetOptions options{.layout = format.getLayout(),
                        .ropeChannels = format.getFields().ropeChannels,
                        .isLatent = format.isLatent()};
  if (const auto rotation =
          dyn_cast_if_present<HadamardAttr>(format.getRotation(Side::Value));
      rotation && rotation.getSigns())
    options.headDim = std::ssize(rotation.getSigns());
  for (const PartAttr part : format.getKeyParts())
    options.ropeChannels +=
        part.getEncoding().getBits() == 4 ? part.getChannels() : 0;
  return options;
}

StringRef FormatAttr::getPresetName() const {
  const PresetOptions options = inferOptions(*this);
  for (const Preset &preset : presets)
    if (preset.fits(options) &&
        preset.build(getContext(), options) == getFields())
      return preset.name;
  return {};
}

bool needsBoundaryLayers(FormatAttr format) {
  const FormatFields fields = format.getFields();
  return !fields.key.hasMean && !fields.isLatent &&
         !isa<OctaveAttr>(fields.value.encoding) &&
         !(isa_and_present<FloatEncodingAttr>(fields.key.encoding) &&
           isa<FloatEncodingAttr>(fields.value.encoding));
}

Attribute parseQuietly(MLIRContext *context, StringRef text,
                       std::string &reason) {
  if (const std::optional<std::string> defect = ::kvq::findTextDefect(text)) {
    reason = ": " + *defect;
    return {};
  }
  const ScopedDiagnosticHandler collect(context, [&](Diagnostic &diagnostic) {
    reason += ": " + diagnostic.str();
  });
  return parseAttribute(text, context);
}

FailureOr<FormatFields> readFormat(Location loc, StringRef text,
                                   StringRef layout, PresetOptions options) {
  constexpr size_t longestQuote = 120;
  const auto order = symbolizeCacheLayout(canonicalName(layout));
  if (!order && !(layout.empty() && spellsFormat(text)))
    return emitError(loc) << "expected the layout to be aos or soa, but got '"
                          << layout << "'";
  if (order && !spellsFormat(text)) {
    options.layout = *order;
    return getPreset([&] { return emitError(loc); }, loc.getContext(), text,
                     options);
  }
  std::string reason;
  const auto format = dyn_cast_if_present<FormatAttr>(
      parseQuietly(loc.getContext(), text.trim(), reason));
  if (!format)
    return emitError(loc) << "expected a preset's name or a #kvq.format, but "
                          << "got '" << text.take_front(longestQuote) << "'"
                          << reason;
  if (order && *order != format.getLayout())
    return emitError(loc) << "expected the format's own layout "
                          << stringifyCacheLayout(format.getLayout())
                          << ", but got '" << layout << "'";
  if (options.isLatent && !format.isLatent())
    return emitError(loc) << "expected a format with latent = true for a "
                          << "latent, but got " << format;
  return format.getFields();
}

} // namespace mlir::kvq
