// Turns a step's codes into a matrix operand, and the factors that go with it.

#ifndef KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_STEPREADER_H
#define KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_STEPREADER_H

#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::wg {

/// It builds each tile where that is first asked for, to keep few in registers.
class StepReader {
public:
  /// `sections` are the step's packets and fields.
  StepReader(TileBuilder &b, LoadCodesOp load, ValueRange sections);

  Value build(Factor factor, bool finite);
  /// Does what `kvq_wg.drop_non_finite` says, and gives the new bias.
  Value dropNonFinite(Value condition, Value bias);

private:
  Value shiftFp4(Type type, Value ratios) const;
  Value decode(Decoder decoder, const DecodedLevels &decoded,
               Value ratios) const;
  Value levels(bool finite);
  Value groupRatios(bool finite) const;
  Value perGroup(Value scales) const;
  Value largestScale() const;
  Value tokenScale();
  Value squaredLevels() const;
  Value inverseNorm(Value squares) const;
  void evenOutRows();
  void foldScale();
  Value lift(Value levels) const;
  double liftedGain() const;
  void foldScaleAndOffset();
  Value unitOfRows() const;
  void multiplyOut();
  DecodedLevels sketchLevels() const;

  TileBuilder &b;
  Decoding decoding;
  Value packets;
  /// A learned codebook's centroids, times the decoder's gain.
  SmallVector<Value> learned;
  Value isLive;
  /// As the fields give them, and with zeros for dead tokens. The scale is
  /// never null.
  DecodeFactors stored, factors;
  /// The levels, once they are decoded.
  Value operand;
  /// For each token, the inverse of what `operand` was multiplied by to even
  /// out the rows' sizes. Null if it was not.
  Value rowUnit;
  /// The levels and the scale, where the decoding folds its factors.
  Value folded, foldedScale;
};

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_STEPREADER_H
