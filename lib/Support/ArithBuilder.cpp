#include "kvq/Support/ArithBuilder.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::kvq {

static bool holdsFloats(Value value) {
  return isa<FloatType>(getElementTypeOrSelf(value));
}

static Type withElement(Type type, Type element) {
  auto shaped = dyn_cast<ShapedType>(type);
  return shaped ? shaped.clone(element) : element;
}

Value ArithBuilder::materialize(Type type, Operand operand) {
  if (auto *value = std::get_if<Value>(&operand.held))
    return *value;
  Type element = getElementTypeOrSelf(type);
  const auto *integer = std::get_if<int64_t>(&operand.held);
  TypedAttr number;
  if (isa<FloatType>(element))
    number = getFloatAttr(element, integer ? static_cast<double>(*integer)
                                           : std::get<double>(operand.held));
  else
    number =
        getIntegerAttr(element, APInt(64, std::get<int64_t>(operand.held))
                                    .trunc(element.getIntOrFloatBitWidth()));
  if (auto shaped = dyn_cast<ShapedType>(type))
    number = DenseElementsAttr::get(shaped, Attribute(number));
  return arith::ConstantOp::create(*this, number);
}

template <typename IntOp, typename FloatOp>
Value ArithBuilder::binary(Value a, Operand b) {
  Value rhs = materialize(a.getType(), b);
  return holdsFloats(a) ? createOrFold<FloatOp>(a, rhs)
                        : createOrFold<IntOp>(a, rhs);
}

Value ArithBuilder::add(Value a, Operand b) {
  return binary<arith::AddIOp, arith::AddFOp>(a, b);
}
Value ArithBuilder::sub(Value a, Operand b) {
  return binary<arith::SubIOp, arith::SubFOp>(a, b);
}
Value ArithBuilder::mul(Value a, Operand b) {
  return binary<arith::MulIOp, arith::MulFOp>(a, b);
}
Value ArithBuilder::div(Value a, Operand b) {
  return binary<arith::DivUIOp, arith::DivFOp>(a, b);
}
Value ArithBuilder::rem(Value a, Operand b) {
  return binary<arith::RemUIOp>(a, b);
}
Value ArithBuilder::min(Value a, Operand b) {
  return binary<arith::MinUIOp, arith::MinNumFOp>(a, b);
}
Value ArithBuilder::max(Value a, Operand b) {
  return binary<arith::MaxUIOp, arith::MaxNumFOp>(a, b);
}
Value ArithBuilder::nonNegative(Value a) {
  return binary<arith::MaxSIOp>(a, 0);
}
Value ArithBuilder::bitAnd(Value a, Operand b) {
  return binary<arith::AndIOp>(a, b);
}
Value ArithBuilder::bitOr(Value a, Operand b) {
  return binary<arith::OrIOp>(a, b);
}
Value ArithBuilder::shiftLeft(Value a, Operand b) {
  return binary<arith::ShLIOp>(a, b);
}
Value ArithBuilder::shiftRight(Value a, Operand b) {
  return binary<arith::ShRUIOp>(a, b);
}

Value ArithBuilder::compare(arith::CmpIPredicate onInts,
                            arith::CmpFPredicate onFloats, Value a, Operand b) {
  Value rhs = materialize(a.getType(), b);
  if (holdsFloats(a))
    return arith::CmpFOp::create(*this, onFloats, a, rhs);
  return arith::CmpIOp::create(*this, onInts, a, rhs);
}
Value ArithBuilder::less(Value a, Operand b) {
  return compare(arith::CmpIPredicate::ult, arith::CmpFPredicate::OLT, a, b);
}
Value ArithBuilder::atMost(Value a, Operand b) {
  return compare(arith::CmpIPredicate::ule, arith::CmpFPredicate::OLE, a, b);
}
Value ArithBuilder::equal(Value a, Operand b) {
  return compare(arith::CmpIPredicate::eq, arith::CmpFPredicate::OEQ, a, b);
}

Value ArithBuilder::isNot(Value condition) {
  return binary<arith::XOrIOp>(condition, 1);
}

Value ArithBuilder::select(Value condition, Value a, Operand b) {
  return createOrFold<arith::SelectOp>(condition, a,
                                       materialize(a.getType(), b));
}

Value ArithBuilder::fma(Value a, Operand b, Operand c) {
  Value factor = materialize(a.getType(), b);
  return math::FmaOp::create(*this, a, factor, materialize(a.getType(), c));
}

Value ArithBuilder::powerOfTwoBelow(Value a) {
  constexpr int64_t exponentBits = 0x7F800000;
  return reinterpret(bitAnd(reinterpret(a, getI32Type()), exponentBits),
                     getF32Type());
}

Value ArithBuilder::exp2(Value a) {
  return math::Exp2Op::create(*this, a, arith::FastMathFlags::afn);
}
Value ArithBuilder::log2(Value a) {
  return math::Log2Op::create(*this, a, arith::FastMathFlags::afn);
}
Value ArithBuilder::rsqrt(Value a) {
  return math::RsqrtOp::create(*this, a, arith::FastMathFlags::afn);
}
Value ArithBuilder::reciprocal(Value a) {
  return arith::DivFOp::create(*this, materialize(a.getType(), 1), a,
                               arith::FastMathFlags::afn);
}

Value ArithBuilder::resize(Value a, Type element) {
  Type from = getElementTypeOrSelf(a);
  if (from == element)
    return a;
  Type to = withElement(a.getType(), element);
  bool widens = from.getIntOrFloatBitWidth() < element.getIntOrFloatBitWidth();
  if (holdsFloats(a))
    return widens ? createOrFold<arith::ExtFOp>(to, a)
                  : createOrFold<arith::TruncFOp>(to, a);
  return widens ? createOrFold<arith::ExtUIOp>(to, a)
                : createOrFold<arith::TruncIOp>(to, a);
}

Value ArithBuilder::narrow(Value a, Type element) {
  constexpr double largestHalf = 65504;
  constexpr double overshoot = 1.25;
  if (element.isF16()) {
    Value isNear =
        less(math::AbsFOp::create(*this, a), overshoot * largestHalf);
    a = select(isNear, min(max(a, -largestHalf), largestHalf), a);
  }
  return resize(a, element);
}

Value ArithBuilder::wideMul(Value a, Operand b) {
  Value factor = toI64(materialize(a.getType(), b));
  return mul(toI64(a), factor);
}

Value ArithBuilder::reinterpret(Value a, Type element) {
  return createOrFold<arith::BitcastOp>(withElement(a.getType(), element), a);
}

void ArithBuilder::when(Value condition, function_ref<void()> body) {
  auto ifOp = scf::IfOp::create(*this, condition, /*withElseRegion=*/false);
  InsertionGuard guard(*this);
  setInsertionPointToStart(ifOp.thenBlock());
  body();
}

SmallVector<Value>
ArithBuilder::changeIf(Value condition, ValueRange values,
                       function_ref<SmallVector<Value>()> change) {
  auto ifOp = scf::IfOp::create(*this, values.getTypes(), condition,
                                /*withElseRegion=*/true);
  InsertionGuard guard(*this);
  setInsertionPointToStart(ifOp.thenBlock());
  scf::YieldOp::create(*this, change());
  setInsertionPointToStart(ifOp.elseBlock());
  scf::YieldOp::create(*this, values);
  return ifOp.getResults();
}

Operation *ArithBuilder::loop(Value begin, Value end, int64_t step,
                              ValueRange carried, LoopBody body) {
  auto forOp =
      scf::ForOp::create(*this, begin, end, i32(step), carried,
                         [](OpBuilder &, Location, Value, ValueRange) {});
  InsertionGuard guard(*this);
  setInsertionPointToEnd(forOp.getBody());
  scf::YieldOp::create(
      *this, body(forOp.getInductionVar(), forOp.getRegionIterArgs()));
  return forOp;
}

SmallVector<Value>
ArithBuilder::loopWhile(ValueRange carried,
                        function_ref<Value(ValueRange)> condition,
                        function_ref<SmallVector<Value>(ValueRange)> body) {
  auto loop = scf::WhileOp::create(*this, carried.getTypes(), carried, nullptr,
                                   nullptr);
  InsertionGuard guard(*this);
  setInsertionPointToStart(loop.getBeforeBody());
  scf::ConditionOp::create(*this, condition(loop.getBeforeArguments()),
                           loop.getBeforeArguments());
  setInsertionPointToStart(loop.getAfterBody());
  scf::YieldOp::create(*this, body(loop.getAfterArguments()));
  return loop.getResults();
}

} // namespace mlir::kvq
