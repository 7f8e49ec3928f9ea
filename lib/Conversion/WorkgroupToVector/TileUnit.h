// Products of f32 matrices on Intel's AMX.
//
// Its tiles multiply pairs of bf16, and add up each pair. So an f32 becomes a
// pair of terms in the same word, which keeps 16 of its bits. A product with
// the other factor's word, and one with that word's halves swapped, give all
// four partial products.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_TILEUNIT_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_TILEUNIT_H

#include "Matrix.h"

namespace mlir::kvq::cpu {

class TileUnit {
public:
  /// A product gives this many rows and columns at once.
  static constexpr int64_t block = 32;

  /// The unit is this task's until `release`.
  explicit TileUnit(TaskBuilder &b);
  void release();

  /// These take the first `rows` of `source`. The second transposes its first
  /// `columns`, and the third puts each row's swapped words after it.
  Matrix splitLeft(const Matrix &source, Value rows);
  Matrix splitLeftTransposed(const Matrix &source, Value rows, Value columns);
  Matrix splitRight(const Matrix &source, VectorBuilder::Operand rows);

  /// Sets the block of `result` at `row` and `column` to that of left · right,
  /// or `adds` to it.
  void multiply(const Matrix &left, const Matrix &right, Value row,
                Value column, VectorBuilder::Operand depth,
                const Matrix &result, bool adds);

private:
  Value split(Value floats);
  void call(StringRef name, ArrayRef<int64_t> tiles, Value address = {},
            int64_t pitch = 0);

  TaskBuilder &b;
};

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_TILEUNIT_H
