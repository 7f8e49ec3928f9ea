// Products of f32 matrices on Intel's AMX.
//
// Its tiles multiply pairs of bf16, and add up each pair. So an f32 becomes a
// high and a low term, which keep 16 of its bits, and a product takes the three
// partial products that have a high one. Along the summed axis, 32 numbers
// become 16 words of high terms and then 16 of low ones.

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
  /// `columns`. Zeros fill up the summed axis.
  Matrix splitLeft(const Matrix &source, Value rows);
  Matrix splitLeftTransposed(const Matrix &source, Value rows, Value columns);
  Matrix splitRight(const Matrix &source, VectorBuilder::Operand rows);

  /// Sets the block of `result` at `row` and `column` to that of left · right,
  /// or `adds` to it.
  void multiply(const Matrix &left, const Matrix &right, Value row,
                Value column, VectorBuilder::Operand depth,
                const Matrix &result, bool adds);

private:
  std::array<Value, 2> split(Value first, Value second);
  std::array<Value, 2> splitRows(const Matrix &source, Value rows, Value row,
                                 Value column, int64_t width);
  void call(StringRef name, ArrayRef<int64_t> tiles, Value address = {},
            int64_t pitch = 0);

  TaskBuilder &b;
};

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_TILEUNIT_H
