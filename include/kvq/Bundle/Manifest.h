// What a bundle's manifest.json says. The compiler writes it and the runtime
// reads it, so nothing here may depend on LLVM.

#ifndef KVQ_BUNDLE_MANIFEST_H
#define KVQ_BUNDLE_MANIFEST_H

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace kvq::bundle {

inline constexpr int manifestVersion = 2;
/// Of what a format's bytes mean: the layouts, the encodings, and the rotations
/// that seeds give.
inline constexpr int cacheLayoutVersion = 1;

/// A fixed extent, or the name of one that is known at run time. Within an
/// entry, equal names stand for equal extents.
using Extent = std::variant<int64_t, std::string>;

/// ceil((constant + sum of factor * named extent) / divisor).
struct Formula {
  int64_t constant = 0;
  std::map<std::string, int64_t> factors;
  int64_t divisor = 1;
};

enum class Access : uint8_t { Read, Write, ReadWrite };

/// The tensors, by name, from which one attention op finds its cached tokens.
struct PagedRead {
  std::string blockTable;
  std::string seqLens;
  /// Without it, each sequence has one query token.
  std::optional<std::string> queryStartLoc;
  /// The rows that `queryStartLoc` shares out, unless the entry computes them.
  std::optional<Extent> queryRows;
  std::optional<int64_t> window;
  /// The query tokens' own keys and values do not come from the cache.
  bool rawChunk = false;

  bool operator==(const PagedRead &) const = default;
};

/// The caller's tensors that index a cache.
struct CacheIndices {
  /// The slot mappings of the ops that write tokens, and of those that read.
  /// Attention reads raw tokens by a table of them.
  std::vector<std::string> slotWrites, slotReads;
  std::vector<PagedRead> pagedReads;
};

/// What the bytes of a cache tensor mean.
struct CacheFormat {
  /// The `#kvq.format` attribute as text.
  std::string format;
  /// Empty when no preset has this format.
  std::string preset;
  std::string layout;
  int64_t headDim = 0;
  int64_t layoutVersion = cacheLayoutVersion;
};

/// Marks a tensor that holds the first query row of each sequence, and then the
/// end of the last sequence's rows.
struct QueryStarts {
  /// The tensor's extent must be one more.
  Extent sequences;
  /// The most rows of one sequence that the kernels compute.
  int64_t maxQueryLength = 1;
};

/// A part of an earlier tensor, its base.
struct View {
  std::string base;
  /// The index of its first element in each dimension of the base.
  std::vector<int64_t> offsets;
  /// For each of its own dimensions: the base's dimension that it runs along,
  /// and how many indices of that lie between two of its own.
  std::vector<int64_t> dimensions, steps;
};

/// A value between two launches. It lies dense in the scratch.
struct Temporary {
  Formula offset;
};

struct Constant {
  std::vector<uint8_t> bytes;
};

/// Where the runtime finds a tensor that the caller does not supply.
using Origin = std::variant<View, Temporary, Constant>;

/// A dimension whose stride no launch takes as an argument must be dense over
/// the dimensions after it.
struct Tensor {
  std::string name;
  /// bf16, f16, f32, u8, i32 or i64.
  std::string dtype;
  std::vector<Extent> shape;
  Access access = Access::Read;
  /// In bytes; holds for the pointer and for every stride that is an argument.
  int64_t alignment = 1;
  /// If set, it replaces `alignment` for the strides after the first.
  std::optional<int64_t> innerAlignment;
  std::optional<CacheFormat> cache;
  std::optional<QueryStarts> queryStarts;
  /// A cache has them, unless its manifest is older than they are.
  std::optional<CacheIndices> indices;
  std::optional<Origin> origin;
};

/// Whether each element of `tensor`, which is `view`, is one of `base`. The
/// view's lists must fit their ranks.
inline bool liesWithin(const View &view, const Tensor &tensor,
                       const Tensor &base) {
  for (size_t along = 0; along < base.shape.size(); ++along) {
    __int128 last = view.offsets[along];
    int wholes = 0;
    for (size_t d = 0; d < tensor.shape.size(); ++d) {
      if (view.dimensions[d] != static_cast<int64_t>(along))
        continue;
      if (const auto *fixed = std::get_if<int64_t>(&tensor.shape[d]))
        last += __int128{*fixed - 1} * view.steps[d];
      else if (tensor.shape[d] == base.shape[along] && view.steps[d] == 1)
        ++wholes;
      else
        return false;
    }
    const auto *extent = std::get_if<int64_t>(&base.shape[along]);
    if (extent ? last >= *extent : last != 0 || wholes != 1)
      return false;
  }
  return true;
}

/// Pointers come first; the rest are unsigned 32-bit scalars.
struct Argument {
  enum class Kind : uint8_t { Pointer, Scratch, Extent, ByteStride };
  Kind kind = Kind::Pointer;
  /// Unused for Scratch.
  std::string tensor;
  /// For Extent and ByteStride.
  int64_t dimension = 0;
};

/// On `cpu` a kernel is `void kernel(void **arguments)`, called once, where
/// arguments[i] points at the value of argument i.
struct Launch {
  std::string kernel;
  /// In workgroups. A launch with an empty grid is skipped.
  std::array<Formula, 3> grid;
  std::array<int64_t, 3> workgroup = {1, 1, 1};
  std::vector<Argument> arguments;
  /// The compile report: registers, LDS, occupancy and the like.
  std::map<std::string, int64_t> resources;
  /// On `cpu`: the kernel returns null, or a static message if it failed.
  bool returnsError = false;
  /// The LDS to ask for, beside the kernel's static LDS.
  int64_t dynamicLdsBytes = 0;
  /// Whether the kernel may start while the one ahead of it in the stream runs.
  bool overlaps = false;
};

/// One function of the compiled program. Its launches run in order.
struct Entry {
  std::string name;
  /// In a parsed manifest, those with an origin come last.
  std::vector<Tensor> tensors;
  /// Scratch needs no initialisation.
  Formula scratchBytes;
  int64_t scratchAlignment = 16;
  std::vector<Launch> launches;
  /// The lowerings chosen and why, for people to read.
  std::vector<std::string> remarks;
};

/// Tells a code object from a damaged one, and from another bundle's.
struct CodeDigest {
  static CodeDigest of(std::string_view code);

  int64_t bytes = 0;
  int64_t crc32 = 0;
};

struct Manifest {
  int version = manifestVersion;
  std::string chip;
  /// The file beside the manifest that holds every kernel.
  std::string codeObject;
  std::vector<Entry> entries;
  /// Version 1 has none.
  std::optional<CodeDigest> codeDigest;
  /// On `cpu`: what the processor must have, by the names of HostFeatures.h.
  std::vector<std::string> features;
};

std::string toJson(const Manifest &manifest);

} // namespace kvq::bundle

#endif // KVQ_BUNDLE_MANIFEST_H
