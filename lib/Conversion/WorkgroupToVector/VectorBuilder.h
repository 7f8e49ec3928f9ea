// Builds loops, memory accesses and shuffles for a vector unit.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_VECTORBUILDER_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_VECTORBUILDER_H

#include "kvq/Support/ArithBuilder.h"
#include "kvq/Target/VectorUnit.h"

namespace mlir::kvq::cpu {

using Values = SmallVector<Value>;

inline int64_t widthOf(Value vector) {
  return cast<VectorType>(vector.getType()).getNumElements();
}

/// Vectors have one dimension of any length, and LLVM cuts them into registers.
/// Indices and sizes are i64.
class VectorBuilder : public ArithBuilder {
public:
  VectorBuilder(Location loc, const VectorUnit &unit)
      : ArithBuilder(loc, loc.getContext()), unit(unit) {}

  Type getPointerType();
  VectorType floats(int64_t width) {
    return VectorType::get(width, getF32Type());
  }
  Value index(Operand value) { return materialize(getI64Type(), value); }
  Value zeros(Type type) { return materialize(type, 0); }
  Value splat(Value scalar, int64_t width);
  Value constants(ArrayRef<float> elements);
  Value integers(int64_t width, function_ref<int64_t(int64_t)> element);
  Value extract(Value vector, int64_t position);

  /// Element i is element `source(i)` of `vector`, which `second` continues.
  Value shuffle(Value vector, int64_t width,
                function_ref<int64_t(int64_t)> source, Value second = {});
  /// Zeros follow the end of `vector`.
  Value slice(Value vector, int64_t first, int64_t width);
  Value concatenate(ValueRange vectors);
  /// Applies `map` to each register's worth of elements.
  Value mapRegisters(Value vector, function_ref<Value(Value)> map);
  /// Combines the elements whose positions are equal modulo `width`.
  Value fold(Value vector, int64_t width,
             function_ref<Value(Value, Value)> combine);
  Value sum(Value vector, int64_t width = 1);
  /// Reads the same bits as other elements.
  Value recut(Value vector, Type element);
  /// An arith or math op on vectors, in place of `original`'s operands.
  Value cloneElementwise(Operation *original, ValueRange operands,
                         int64_t width);

  /// The signed twins of ArithBuilder's.
  Value signedIndex(Value integer);
  Value signedMin(Value a, Operand b);
  Value signedMax(Value a, Operand b);
  Value signedLess(Value a, Operand b);
  /// e^x, for x of at most 0. It flushes results that would make subnormal
  /// products, which are slow.
  Value decay(Value x);

  Value offset(Value pointer, Operand bytes);
  /// The address of a buffer's f32 at that row and column.
  Value element(Value buffer, Operand row, int64_t pitch = 1,
                Operand column = 0);
  Value load(Type type, Value pointer);
  void store(Value value, Value pointer);
  void prefetch(Value pointer);

  /// The bounds are signed.
  void forEach(Operand begin, Operand end, Operand step,
               function_ref<void(Value)> body);
  Values accumulate(Operand begin, Operand end, Operand step, ValueRange start,
                    LoopBody body);
  Values choose(Value condition, function_ref<Values()> ifTrue,
                function_ref<Values()> ifFalse);

  const VectorUnit &unit;
};

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_VECTORBUILDER_H
