// An entry with its names looked up once, so that a launch takes linear time.

#ifndef KVQ_LIB_RUNTIME_ENTRYPLAN_H
#define KVQ_LIB_RUNTIME_ENTRYPLAN_H

#include "Backend.h"
#include "Labels.h"
#include "kvq/Bundle/Manifest.h"

#include <bitset>
#include <unordered_map>

namespace kvq::runtime {

/// A dimension of one of an entry's tensors.
struct Dimension {
  size_t tensor;
  size_t index;
};

/// Tensors are numbered in the manifest's order, and the scratch comes last.
struct EntryPlan {
  explicit EntryPlan(const bundle::Entry &entry);

  /// It must precede a launch.
  void shareConstants(Backend &backend);

  /// Refuses the label unless it is that of the cache `tensor`.
  void checkLabel(size_t tensor, const Label &label) const;

  struct Tensor {
    KvqDType dtype;
    /// For each named extent, the first dimension of the entry with that name.
    std::array<Dimension, KVQ_MAX_RANK> firstUses;
    std::bitset<KVQ_MAX_RANK> strideIsArgument;
    /// Of a cache: its format, spelled in full and, if it has one, as a preset.
    std::vector<FormatId> formats;
    /// Of a cache: the tensors that say where its tokens are stored, and
    /// those that say which are loaded.
    std::vector<size_t> slotWrites, slotReads;
    /// Of a constant: where the kernels find it.
    void *constant = nullptr;
  };

  const bundle::Entry &entry;
  std::vector<Tensor> tensors;
  /// The caller supplies this many, and the rest are derived.
  size_t suppliedCount = 0;
  std::unordered_map<std::string_view, size_t> tensorNumbers;
  std::unordered_map<std::string_view, Dimension> firstUses;
  /// The tensor of each argument of each launch.
  std::vector<std::vector<size_t>> argumentTensors;
};

} // namespace kvq::runtime

#endif // KVQ_LIB_RUNTIME_ENTRYPLAN_H
