// The sizes and layouts that the two attention kernels are built from.

#ifndef KVQ_LIB_CONVERSION_KVQTOTILE_ATTENTIONPLAN_H
#define KVQ_LIB_CONVERSION_KVQTOTILE_ATTENTIONPLAN_H

#include "KernelBuilder.h"
#include "kvq/Conversion/GPUPasses.h"

namespace mlir::kvq::tile {

/// With T tokens in a step, N queries and D channels, a step computes
///   scores[T, N] = keys[T, D] * query[N, D]^T
///   output[D, N] += values[T, D]^T * weights[T, N]
/// Any order of a summed axis gives the same sum, and any order of the output's
/// channels will do, so the orders are those that memory is best read in.
struct AttentionLayouts {
  Layout keys, query, scores, weights, values, output;
};

struct AttentionPlan {
  static FailureOr<AttentionPlan> get(PagedAttentionOp op,
                                      const TileGQAPassOptions &options);

  /// Waves that read the same tokens, each for its own query heads.
  int64_t wavesPerWorker() const { return queryHeads / group * wavesPerGroup; }
  /// One token in each lane, with its `count` scalars.
  Layout scalarLayout(int64_t count) const;

  /// Scratch holds a range for each sequence: its first and last slot. Records
  /// follow, one for each slot, query token and head: a part's output, and its
  /// log-sum-exp in base 2.
  static constexpr int64_t sectorBytes = 32;
  static constexpr int64_t rangeBytes = sectorBytes;
  int64_t lseOffset() const { return 4 * headDim; }
  int64_t recordBytes() const { return lseOffset() + sectorBytes; }
  /// For each bit of a channel, its bit in the channel's place in a record.
  /// Neighbouring lanes write neighbouring places.
  SmallVector<int32_t> recordBits() const;
  int64_t recordsPerSlot() const { return queryTokens * queryHeads; }
  /// `record` is query token * queryHeads + head.
  Value recordOffset(KernelBuilder &b, Value slot, Value record) const;

  /// How many of a sequence's last tokens a window can reach; zero for all.
  int64_t keptTokens() const {
    return op.getWindow() ? *op.getWindow() + queryTokens - 1 : 0;
  }
  /// The most tokens that a sequence can have, given the table and the cache.
  Value maxLength(KernelBuilder &b) const;

  mutable PagedAttentionOp op;
  const Target *target = nullptr;
  LoweringAttr lowering;
  const MatrixInstruction *keyInstruction = nullptr;
  const MatrixInstruction *valueInstruction = nullptr;
  int64_t headDim = 0;
  int64_t queryHeads = 0;
  /// The most query tokens of a sequence.
  int64_t queryTokens = 1;
  /// The query heads of a KV head. One wave takes them, for every query token,
  /// if they fit.
  int64_t group = 0;
  int64_t wavesPerGroup = 0;
  int64_t queriesPerWave = 0;
  int64_t stepTokens = 0;
  /// The tokens of a step that are sure to lie in one block.
  int64_t pageTokens = 0;
  int64_t wavesPerWorkgroup = 0;
  /// Exactly one of these is not zero.
  int64_t workers = 0;
  int64_t splits = 0;
  AttentionLayouts layouts;
};

LogicalResult buildPartsKernel(const KernelSource &source,
                               const AttentionPlan &plan);
void buildMergeKernel(const KernelSource &source, const AttentionPlan &plan);

/// 1 / mass, or zero for queries that saw no token.
Value normalizer(TileBuilder &b, Value mass);

/// Below every logit, yet finite, so that no difference is a NaN.
inline constexpr double initialShift = -1e30;
inline constexpr double negativeInfinity =
    -std::numeric_limits<double>::infinity();

} // namespace mlir::kvq::tile

#endif // KVQ_LIB_CONVERSION_KVQTOTILE_ATTENTIONPLAN_H
