// The vocabulary in which an encoding states its arithmetic once, for the
// reference and for the GPU kernels alike.

#ifndef KVQ_DIALECT_KVQ_IR_ROWBUILDER_H
#define KVQ_DIALECT_KVQ_IR_ROWBUILDER_H

#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinTypes.h"

namespace mlir::kvq {

/// Min and Max skip NaNs. AbsMax is the largest magnitude, or NaN if any is.
enum class Reduction : uint8_t { Sum, Min, Max, AbsMax };

/// Builds IR on statically shaped [rows, columns] tensors, where a row is one
/// token of one head. Elementwise work uses arith and math ops directly. Their
/// types may carry a tensor encoding, so derive them with `clone`. A builder
/// may pad rows beyond the head size; the padding never reaches another column.
class RowBuilder {
public:
  explicit RowBuilder(ImplicitLocOpBuilder &builder) : builder(builder) {}
  virtual ~RowBuilder() = default;

  /// Combines each run of `group` columns into one.
  virtual Value reduce(Reduction kind, Value rows, int64_t group) = 0;
  /// Repeats each column of `groups` until it has the shape of `like`.
  virtual Value broadcast(Value groups, Value like) = 0;
  /// rows / broadcast(groups, rows).
  virtual Value divide(Value rows, Value groups) = 0;
  /// For each f32, the i32 count of the ascending `thresholds` that are <= it.
  virtual Value bucketize(Value rows, ArrayRef<float> thresholds) = 0;
  /// For each i32 index, the f32 `table[index]`.
  virtual Value lookup(Value indices, ArrayRef<float> table) = 0;
  /// The same, in each row's `learnedLevels`.
  virtual Value lookupLearned(Value indices);
  /// The orthonormal Hadamard transform of each run of `size` channels.
  virtual Value butterfly(Value rows, int64_t size) = 0;
  /// Multiplies each channel by its own factor.
  virtual Value scaleChannels(Value rows, ArrayRef<float> factors) = 0;
  /// rows * matrix, for a square matrix in row-major order.
  virtual Value multiply(Value rows, ArrayRef<float> matrix) = 0;
  /// Cuts the columns into runs of `length`, and interleaves each `ways` runs.
  /// Two runs of four give 0, 4, 1, 5, 2, 6, 3, 7, and four runs of two undo
  /// that.
  virtual Value interleave(Value rows, int64_t ways, int64_t length) = 0;

  ImplicitLocOpBuilder &builder;
  /// For an encoding that learns its levels: each of them, as f32 [rows, 1].
  SmallVector<Value> learnedLevels;
};

/// A linear map of a row's channels: optional signs and then Hadamard blocks,
/// or else a matrix.
struct ChannelMap {
  static ChannelMap hadamard(int64_t headDim, std::optional<uint64_t> seed);
  static ChannelMap gaussian(int64_t headDim, uint64_t seed);
  static ChannelMap orthogonal(int64_t headDim, uint64_t seed);

  /// Maps f32 rows. The transpose of a rotation is its inverse.
  Value apply(RowBuilder &rowBuilder, Value rows, bool transposed) const;

  int64_t headDim = 0;
  SmallVector<float, 0> signs;
  /// Whether the Hadamard blocks' results are interleaved.
  bool interleaves = false;
  /// In row-major order; a row x maps to matrix * x.
  SmallVector<float, 0> matrix;
};

/// A second term of a decoded row, which the codes give in another basis:
/// transpose(projection) * (levels[code] * DecodeFactors::sketchScale).
struct Sketch {
  ChannelMap projection;
  SmallVector<float> levels;
};

/// A scalar, or one scalar per group, stored beside a row's codes.
struct Field {
  StringRef name;
  /// f16, f32 or i8, or i32 for a plane of bits.
  Type type;
  int64_t count = 1;
};

struct EncodedRows {
  /// i32, one for each channel.
  Value codes;
  /// [rows, Field::count] of Field::type, in the order of the fields. A plane
  /// of bits is not among them.
  SmallVector<Value> fields;
};

/// A channel decodes to level[code] * scale + offset. Each is f32
/// [rows, groups], or null where the encoding has none.
struct DecodeFactors {
  Value scale;
  Value offset;
  Value sketchScale;
};

} // namespace mlir::kvq

#endif // KVQ_DIALECT_KVQ_IR_ROWBUILDER_H
