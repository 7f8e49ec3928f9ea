// From a step's logits to the weights of its values.

#ifndef KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_STEPWEIGHTS_H
#define KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_STEPWEIGHTS_H

#include "kvq/Dialect/Workgroup/Transforms/Visibility.h"

namespace mlir::kvq::wg {

/// What a `!kvq_wg.softmax` holds, with a column for each query.
struct Sums {
  Value shift, output, mass;
  /// Null unless the values have offsets.
  Value offsets;

  static Sums from(ValueRange all) {
    return {all[0], all[1], all[2], all.size() > 3 ? all[3] : Value()};
  }
  SmallVector<Value> list() const {
    SmallVector<Value> all{shift, output, mass, offsets};
    llvm::erase(all, Value());
    return all;
  }
};

class StepWeights {
public:
  /// `isPlain` is what `arePlain` said of the logits before their expansion.
  StepWeights(TileBuilder &b, const Sweep &sweep, MaskOp op, bool isPlain,
              Value codes);

  /// Gives the rounded weights. It moves the shift if need be, and adds to
  /// the sums all that takes no matrix product.
  Value weigh(Sums &sums);
  Value levels() const;
  /// `output` plus the values' FP4 codes times what `weigh` gave.
  Value sumFp4(Value weights, Value output) const;

private:
  Value biasOfLogits() const;
  Value toBaseTwo(Value plainLogits, Value addend) const;
  Value maskedLogits() const;
  Value inverseScale() const;
  void addOffsets(Sums &sums, Value weights, Value rounded, Value inLevels);
  Value weighAnyStep(Sums &sums);
  Value weighUsualStepFirst(Sums &sums);

  TileBuilder &b;
  const Sweep &sweep;
  MaskOp op;
  bool isPlain;
  Decoding values;
  Visibility visibility;
  Value codes, scale;
  /// log2 of each token's scale, or -inf for a dead one.
  Value bias;
  /// For each query, in this step. Only FP4 values need them.
  Value largestWeights;
  /// Whether the rows' bounds differ in this step. Null if they never do.
  Value differs;
  /// Whether some query may not see a token that another does.
  bool hides;
};

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_STEPWEIGHTS_H
