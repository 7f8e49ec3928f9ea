// A task's buffer of f32, in row-major order.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_MATRIX_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_MATRIX_H

#include "TaskBuilder.h"

namespace mlir::kvq::cpu {

struct Matrix {
  Matrix() = default;
  /// A row shorter than a register follows the one before it with no gap. A
  /// register may be read from any element.
  Matrix(TaskBuilder &b, int64_t rows, int64_t columns)
      : rows(rows), columns(columns), pitch(columns) {
    // Rows an even number of lines apart would crowd into a few of L1's sets.
    constexpr int64_t line = cacheLineBytes / sizeof(float);
    if (columns % (4 * line) == 0)
      pitch += line;
    address = b.allocate(rows * pitch + 2 * line);
  }

  Value at(VectorBuilder &b, VectorBuilder::Operand row,
           VectorBuilder::Operand column) const {
    return b.element(address, row, pitch, column);
  }
  void fill(VectorBuilder &b, Value scalar) const {
    Value repeated = b.splat(scalar, b.unit.lanes);
    b.forEach(0, rows * pitch + b.unit.lanes, b.unit.lanes,
              [&](Value i) { b.store(repeated, b.element(address, i)); });
  }

  int64_t rows = 0, columns = 0, pitch = 0;
  Value address;
};

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_MATRIX_H
