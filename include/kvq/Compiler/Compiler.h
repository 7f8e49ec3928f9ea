// What kvq-compile does, as a library. Failures come with a diagnostic, and the
// context must have the dialects of `registerDialects`.

#ifndef KVQ_COMPILER_COMPILER_H
#define KVQ_COMPILER_COMPILER_H

#include "kvq/Compiler/Backend.h"

namespace mlir::kvq {

/// One attention layer, as kvq-compile's flags give it.
struct LayerConfig {
  /// A name, or a `#kvq.format`.
  std::string preset;
  std::string layout;
  std::string dtype;
  int64_t headDim = 0;
  int64_t queryHeads = 0;
  int64_t kvHeads = 0;
  int64_t blockSize = 0;
  /// Above 1, attention takes a query_start_loc.
  int64_t maxQueryLength = 1;
  bool sinks = false;
  std::optional<int64_t> window;
  std::optional<double> softCap;
  /// Each that is not empty replaces that part of the preset. With both
  /// encodings given, the preset may be empty.
  std::string key, value, keyRotation, valueRotation;
  /// Attention takes the query tokens' own keys and values, unquantized.
  bool rawChunk = false;
  /// Multiplies each logit, in place of 1/sqrt(headDim).
  std::optional<double> scale;
  /// The channels of a value, if they are not `headDim`.
  std::optional<int64_t> valueDim;
  /// per_tensor, per_head or per_channel, for a scale that the entries take.
  std::string keyScale, valueScale;
  /// A query token also sees this many later tokens.
  std::optional<int64_t> lookahead;
  /// Attention takes alibi_slopes, a tree_mask, or span_ends.
  bool alibi = false, treeMask = false, spans = false;
  /// Those of a key that RoPE turns, for a preset that depends on them.
  std::optional<int64_t> ropeChannels;
  /// A key starts with its value, and only the rest of it is stored.
  bool latent = false;
  /// Attention takes slots in place of a block_table and seq_lens.
  bool sparse = false;
};

/// Graph IR with the entries @store and @attention; null on failure.
OwningOpRef<ModuleOp> buildLayerProgram(Location loc,
                                        const LayerConfig &config);

/// Lowers `module` in place, and makes an entry of each public function.
FailureOr<Bundle> compile(ModuleOp module, const Backend &backend);

/// Lowers `module` in place, and prints it at `level`: graph, fused, reference
/// or one of the backend's stages.
LogicalResult emitLevel(ModuleOp module, const Backend &backend,
                        StringRef level, raw_ostream &os);

/// Replaces a file in one step, or appends to a stream such as /dev/stdout.
LogicalResult writeFile(Location loc, StringRef path, StringRef contents);

/// Creates `directory` if need be. At no time does it hold a manifest beside
/// another compilation's code object.
LogicalResult writeBundle(Location loc, StringRef directory,
                          const Bundle &bundle);

} // namespace mlir::kvq

#endif // KVQ_COMPILER_COMPILER_H
