// An encoding's and a rotation's arithmetic, on one row in one vector.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_VECTORROWBUILDER_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_VECTORROWBUILDER_H

#include "Codes.h"

namespace mlir::kvq::cpu {

/// Its rows have no padding.
class VectorRowBuilder final : public RowBuilder {
public:
  /// With an `order`, which the rows are in, it can only decode.
  explicit VectorRowBuilder(TaskBuilder &b, ValueRange centroids = {},
                            const WordOrder *order = nullptr)
      : RowBuilder(b), b(b), order(order) {
    learnedLevels = centroids;
  }

  Value reduce(Reduction kind, Value row, int64_t group) override;
  Value broadcast(Value groups, Value like) override;
  Value divide(Value row, Value groups) override;
  Value bucketize(Value row, ArrayRef<float> thresholds) override;
  Value lookup(Value indices, ArrayRef<float> table) override;
  Value lookupLearned(Value indices) override;
  Value butterfly(Value row, int64_t size) override;
  Value scaleChannels(Value row, ArrayRef<float> factors) override;
  Value multiply(Value row, ArrayRef<float> matrix) override;
  Value interleave(Value row, int64_t ways, int64_t length) override;

  /// By a square matrix in memory, whose rows lie `stride` bytes apart.
  Value multiply(Value row, Value matrix, Value stride, bool transposed);
  /// Gives the same bits as `decodeTerms`, in fewer instructions.
  DecodedTerms decode(EncodingAttrInterface encoding, const EncodedRows &row);

private:
  /// `table[index]` for each index, by the unit's permutation.
  Value permute(Value table, Value indices);
  Value permuteRegister(Value table, Value indices);

  TaskBuilder &b;
  const WordOrder *order;
};

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_VECTORROWBUILDER_H
