// The formats that have a name.

#ifndef KVQ_DIALECT_KVQ_IR_PRESETS_H
#define KVQ_DIALECT_KVQ_IR_PRESETS_H

#include "kvq/Dialect/KVQ/IR/KVQ.h"

namespace mlir::kvq {

/// What a preset may depend on.
struct PresetOptions {
  CacheLayout layout = CacheLayout::AoS;
  /// Only Octave's need it. For a latent, it is the latent's channels.
  int64_t headDim = 0;
  /// Those of a key that RoPE turns. Zero for all.
  int64_t ropeChannels = 0;
  bool isLatent = false;
};

SmallVector<StringRef> getPresetNames();

/// Fails, with an error, for an unknown name or a head that it does not fit.
FailureOr<FormatFields> getPreset(function_ref<InFlightDiagnostic()> emitError,
                                  MLIRContext *context, StringRef name,
                                  const PresetOptions &options);

/// Whether the first and last layers stay unquantized beside this format.
/// Floats do without, and so do keys whose mean is removed, and Octave and
/// latents, as in vLLM.
bool needsBoundaryLayers(FormatAttr format);

/// Whether `text` is a `#kvq.format`, and not a preset's name.
inline bool spellsFormat(StringRef text) {
  return text.trim().starts_with("#");
}

/// What users may give for a preset: its name, or a `#kvq.format`. `layout` may
/// be empty for the latter, and stands for the layout of `options`.
FailureOr<FormatFields> readFormat(Location loc, StringRef text,
                                   StringRef layout, PresetOptions options);

/// Null if `text` is no attribute, and then `reason` says why, after a colon.
Attribute parseQuietly(MLIRContext *context, StringRef text,
                       std::string &reason);

} // namespace mlir::kvq

#endif // KVQ_DIALECT_KVQ_IR_PRESETS_H
