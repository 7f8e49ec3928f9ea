// Random inputs for a layer's attention, where its kernels run.

#ifndef KVQ_LIB_TUNING_WORKLOAD_H
#define KVQ_LIB_TUNING_WORKLOAD_H

#include "LoadedBundle.h"
#include "kvq/Compiler/Compiler.h"

#include <random>

namespace mlir::kvq::tuning {

struct BatchShape {
  std::string spell() const;

  /// Of each sequence. Its query tokens are the last of its context.
  int64_t sequences = 1, context = 1, queryTokens = 1;
};

class Workload {
public:
  /// `bundle` has the entries of `layer`. Its `store` fills the cache.
  Workload(const LoadedBundle &bundle, const LayerConfig &layer,
           BatchShape shape);

  /// Launches the attention of another bundle of that layer, and returns the
  /// output.
  std::vector<float> attend(const LoadedBundle &candidate);
  /// The median, on a GPU.
  double timeMicroseconds(const LoadedBundle &candidate);

private:
  int64_t countRows(StringRef tensor) const;
  int64_t countColumns(StringRef tensor) const;
  KvqTensor describe(const KvqTensorInfo &info) const;
  std::vector<char> draw(const KvqTensor &tensor);
  /// An entry's tensors, each made when it is first named.
  std::vector<KvqTensor> gather(const KvqEntry *entry);
  std::vector<char> drawTable(const KvqTensor &table);
  KvqTensor place(KvqTensor tensor, ArrayRef<char> pattern);
  void fillCache();
  void reserveScratch(const KvqEntry *entry);

  LoadedBundle bundle;
  LayerConfig layer;
  BatchShape shape;
  int64_t blocksPerSequence, poolBlocks, storedBlocks;
  std::mt19937 random;
  std::map<std::string, KvqTensor> tensors;
  std::vector<std::shared_ptr<char>> allocations;
  /// Attention's tensors, once for each table of blocks.
  std::vector<KvqTensor> sets;
  size_t setSize = 0;
  std::shared_ptr<char> scratch;
  uint64_t scratchBytes = 0;
};

} // namespace mlir::kvq::tuning

#endif // KVQ_LIB_TUNING_WORKLOAD_H
