// Runs the arithmetic of encodings and rotations on tiles.

#ifndef KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_TILEROWBUILDER_H
#define KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_TILEROWBUILDER_H

#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Workgroup/IR/Workgroup.h"

namespace mlir::kvq::wg {

class TileRowBuilder : public RowBuilder {
public:
  /// What is stored must round as its format says; the rest may be quicker.
  enum class Rounding : uint8_t { AsSpecified, Any };

  TileRowBuilder(TileBuilder &b, int64_t channels, Rounding rounding)
      : RowBuilder(b), b(b), channels(channels), rounding(rounding) {}

  Value reduce(Reduction kind, Value rows, int64_t group) override;
  Value broadcast(Value groups, Value like) override;
  Value divide(Value rows, Value groups) override;
  Value bucketize(Value rows, ArrayRef<float> thresholds) override;
  Value lookup(Value indices, ArrayRef<float> table) override;
  Value butterfly(Value rows, int64_t size) override;
  Value scaleChannels(Value rows, ArrayRef<float> factors) override;
  Value multiply(Value rows, ArrayRef<float> matrix) override;
  Value interleave(Value rows, int64_t ways, int64_t length) override;

  /// Sets the padding of f32 rows.
  Value fillPadding(Value rows, double value);
  /// Zeroes the padding of 16-bit rows.
  Value clearPadding(Value rows);

private:
  /// One for each run of columns; null if there is no padding.
  Value isChannel(const TileShape &shape);
  Value constants(ArrayRef<float> elements);

  TileBuilder &b;
  int64_t channels;
  Rounding rounding;
};

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_TILEROWBUILDER_H
