// Short names for arithmetic, so that generated formulas read as formulas.

#ifndef KVQ_SUPPORT_ARITHBUILDER_H
#define KVQ_SUPPORT_ARITHBUILDER_H

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Builders.h"

#include <concepts>
#include <variant>

namespace mlir::kvq {

/// Works alike on scalars, vectors and tiles, of floats or of unsigned
/// integers. The second operand may be a C++ number.
class ArithBuilder : public ImplicitLocOpBuilder {
public:
  struct Operand {
    template <std::convertible_to<Value> T>
    Operand(T value) : held(Value(value)) {}
    template <std::integral T>
    Operand(T value) : held(static_cast<int64_t>(value)) {}
    Operand(double value) : held(value) {}
    std::variant<Value, int64_t, double> held;
  };

  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;

  /// `operand` itself, or a constant of `type`.
  Value materialize(Type type, Operand operand);
  Value i32(int64_t value) { return materialize(getI32Type(), value); }
  Value i64(int64_t value) { return materialize(getI64Type(), value); }
  Value f32(double value) { return materialize(getF32Type(), value); }

  Value add(Value a, Operand b);
  Value sub(Value a, Operand b);
  Value mul(Value a, Operand b);
  Value div(Value a, Operand b);
  Value rem(Value a, Operand b);
  Value ceilDiv(Value a, int64_t b) { return div(add(a, b - 1), b); }
  /// a - b, or zero where b is larger.
  Value saturatingSub(Value a, Operand b) { return sub(max(a, b), b); }
  /// Zero where `a` is negative as a signed integer.
  Value nonNegative(Value a);
  /// On floats these skip NaNs.
  Value min(Value a, Operand b);
  Value max(Value a, Operand b);
  Value bitAnd(Value a, Operand b);
  Value bitOr(Value a, Operand b);
  Value shiftLeft(Value a, Operand b);
  Value shiftRight(Value a, Operand b);
  Value less(Value a, Operand b);
  Value atMost(Value a, Operand b);
  Value equal(Value a, Operand b);
  Value isNot(Value condition);
  Value select(Value condition, Value a, Operand b);
  Value fma(Value a, Operand b, Operand c);

  /// The largest power of two that is at most the positive f32 `a`.
  Value powerOfTwoBelow(Value a);

  /// These may be off by an ulp or two, and may flush subnormals.
  Value exp2(Value a);
  Value log2(Value a);
  Value rsqrt(Value a);
  Value reciprocal(Value a);

  /// Extends or truncates the elements.
  Value resize(Value a, Type element);
  /// Rounds an f32 result to `element`. One that quantization has pushed just
  /// past f16's range saturates, and only a larger one becomes infinite.
  Value narrow(Value a, Type element);
  Value toI64(Value a) { return resize(a, getI64Type()); }
  /// The 64-bit product of two 32-bit numbers.
  Value wideMul(Value a, Operand b);
  /// Reads each element's bits as `element`, which is as wide.
  Value reinterpret(Value a, Type element);

  void when(Value condition, function_ref<void()> body);
  /// condition ? change() : values
  SmallVector<Value> changeIf(Value condition, ValueRange values,
                              function_ref<SmallVector<Value>()> change);
  using LoopBody = function_ref<SmallVector<Value>(Value, ValueRange)>;
  /// for (i = begin; i < end; i += step) carried = body(i, carried)
  Operation *loop(Value begin, Value end, int64_t step, ValueRange carried,
                  LoopBody body);
  /// while (condition(carried)) carried = body(carried)
  SmallVector<Value>
  loopWhile(ValueRange carried, function_ref<Value(ValueRange)> condition,
            function_ref<SmallVector<Value>(ValueRange)> body);

private:
  template <typename IntOp, typename FloatOp = IntOp>
  Value binary(Value a, Operand b);
  Value compare(arith::CmpIPredicate onInts, arith::CmpFPredicate onFloats,
                Value a, Operand b);
};

} // namespace mlir::kvq

#endif // KVQ_SUPPORT_ARITHBUILDER_H
