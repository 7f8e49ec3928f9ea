#include "VectorBuilder.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <numbers>

namespace mlir::kvq::cpu {

Type VectorBuilder::getPointerType() {
  return getType<LLVM::LLVMPointerType>();
}

Value VectorBuilder::splat(Value scalar, int64_t width) {
  return createOrFold<vector::BroadcastOp>(
      VectorType::get(width, scalar.getType()), scalar);
}

Value VectorBuilder::constants(ArrayRef<float> elements) {
  return arith::ConstantOp::create(*this, getF32VectorAttr(elements));
}

Value VectorBuilder::integers(int64_t width,
                              function_ref<int64_t(int64_t)> element) {
  return arith::ConstantOp::create(
      *this,
      getI32VectorAttr(llvm::map_to_vector(llvm::seq(width), [&](int64_t i) {
        return static_cast<int32_t>(element(i));
      })));
}

Value VectorBuilder::extract(Value vector, int64_t position) {
  return createOrFold<vector::ExtractOp>(vector, position);
}

Value VectorBuilder::shuffle(Value vector, int64_t width,
                             function_ref<int64_t(int64_t)> source,
                             Value second) {
  return createOrFold<vector::ShuffleOp>(
      vector, second ? second : vector,
      llvm::map_to_vector(llvm::seq(width), source));
}

Value VectorBuilder::slice(Value vector, int64_t first, int64_t width) {
  int64_t held = widthOf(vector);
  if (first == 0 && width == held)
    return vector;
  return shuffle(
      vector, width, [&](int64_t i) { return std::min(first + i, held); },
      first + width > held ? zeros(vector.getType()) : Value());
}

Value VectorBuilder::concatenate(ValueRange vectors) {
  if (vectors.size() == 1)
    return vectors.front();
  size_t half = llvm::PowerOf2Ceil(vectors.size()) / 2;
  Value low = concatenate(vectors.take_front(half));
  Value high = concatenate(vectors.drop_front(half));
  // LLVM shuffles only vectors of one length.
  int64_t each = std::max(widthOf(low), widthOf(high));
  Value first = slice(low, 0, each);
  return shuffle(
      first, widthOf(low) + widthOf(high),
      [&](int64_t i) { return i < widthOf(low) ? i : i - widthOf(low) + each; },
      slice(high, 0, each));
}

Value VectorBuilder::mapRegisters(Value vector,
                                  function_ref<Value(Value)> map) {
  Values mapped;
  for (int64_t first = 0; first < widthOf(vector); first += unit.lanes)
    mapped.push_back(map(slice(vector, first, unit.lanes)));
  return slice(concatenate(mapped), 0, widthOf(vector));
}

Value VectorBuilder::fold(Value vector, int64_t width,
                          function_ref<Value(Value, Value)> combine) {
  int64_t runs = widthOf(vector) / width;
  if (runs == 1)
    return vector;
  int64_t low = static_cast<int64_t>(llvm::PowerOf2Ceil(runs)) / 2 * width;
  int64_t high = widthOf(vector) - low;
  Value first = slice(vector, 0, low), second = slice(vector, low, high);
  if (low == high)
    return fold(combine(first, second), width, combine);
  first = fold(first, width, combine);
  return combine(first, fold(second, width, combine));
}

Value VectorBuilder::sum(Value vector, int64_t width) {
  return fold(vector, width, [&](Value a, Value b) { return add(a, b); });
}

Value VectorBuilder::recut(Value vector, Type element) {
  int64_t bits =
      widthOf(vector) * getElementTypeOrSelf(vector).getIntOrFloatBitWidth();
  return createOrFold<vector::BitCastOp>(
      VectorType::get(bits / element.getIntOrFloatBitWidth(), element), vector);
}

Value VectorBuilder::cloneElementwise(Operation *original, ValueRange operands,
                                      int64_t width) {
  Type element = getElementTypeOrSelf(original->getResult(0));
  OperationState state(original->getLoc(), original->getName(), operands,
                       VectorType::get(width, element), original->getAttrs());
  return OpBuilder::create(state)->getResult(0);
}

Value VectorBuilder::signedIndex(Value integer) {
  auto vector = dyn_cast<VectorType>(integer.getType());
  Type type = vector ? Type(vector.clone(getI64Type())) : getI64Type();
  return createOrFold<arith::ExtSIOp>(type, integer);
}

Value VectorBuilder::signedMin(Value a, Operand b) {
  return createOrFold<arith::MinSIOp>(a, materialize(a.getType(), b));
}

Value VectorBuilder::signedMax(Value a, Operand b) {
  return createOrFold<arith::MaxSIOp>(a, materialize(a.getType(), b));
}

Value VectorBuilder::signedLess(Value a, Operand b) {
  return createOrFold<arith::CmpIOp>(arith::CmpIPredicate::slt, a,
                                     materialize(a.getType(), b));
}

Value VectorBuilder::decay(Value x) {
  // Adding this rounds to an integer, and leaves that with f32's exponent bias
  // in the lowest bits.
  constexpr double rounder = 0x1.8p23 + 127;
  constexpr int64_t mantissaBits = 23, degree = 6;
  constexpr double flushedBelow = -64;
  Value rounded = fma(x, std::numbers::log2e, rounder);
  Value rest = fma(sub(rounded, rounder), -std::numbers::ln2, x);
  // Taylor's series, which is good to 2e-7 for |rest| <= ln(2) / 2.
  auto term = [](int64_t power) { return 1 / std::tgamma(power + 1); };
  Value series = materialize(x.getType(), term(degree));
  for (int64_t power = degree - 1; power >= 0; --power)
    series = fma(series, rest, term(power));
  Value scale =
      reinterpret(shiftLeft(reinterpret(rounded, getI32Type()), mantissaBits),
                  getF32Type());
  return select(less(x, flushedBelow), zeros(x.getType()), mul(series, scale));
}

Value VectorBuilder::offset(Value pointer, Operand bytes) {
  return LLVM::GEPOp::create(*this, getPointerType(), getI8Type(), pointer,
                             ValueRange(index(bytes)));
}

Value VectorBuilder::element(Value buffer, Operand row, int64_t pitch,
                             Operand column) {
  Value start = mul(index(row), pitch);
  return offset(buffer, mul(add(start, column), sizeof(float)));
}

Value VectorBuilder::load(Type type, Value pointer) {
  return LLVM::LoadOp::create(*this, type, pointer, /*alignment=*/1);
}

void VectorBuilder::store(Value value, Value pointer) {
  LLVM::StoreOp::create(*this, value, pointer, /*alignment=*/1);
}

void VectorBuilder::prefetch(Value pointer) {
  // A head's rows may lie a page apart, and would then crowd into one set of
  // L1.
  constexpr int32_t forReading = 0, intoL2 = 2, asData = 1;
  LLVM::Prefetch::create(*this, pointer, forReading, intoL2, asData);
}

void VectorBuilder::forEach(Operand begin, Operand end, Operand step,
                            function_ref<void(Value)> body) {
  accumulate(begin, end, step, {}, [&](Value i, ValueRange) {
    body(i);
    return Values();
  });
}

Values VectorBuilder::accumulate(Operand begin, Operand end, Operand step,
                                 ValueRange start, LoopBody body) {
  const std::array bounds{index(begin), index(end), index(step)};
  return scf::ForOp::create(
             *this, bounds[0], bounds[1], bounds[2], start,
             [&](OpBuilder &, Location, Value i, ValueRange carried) {
               scf::YieldOp::create(*this, body(i, carried));
             })
      .getResults();
}

Values VectorBuilder::choose(Value condition, function_ref<Values()> ifTrue,
                             function_ref<Values()> ifFalse) {
  return scf::IfOp::create(
             *this, condition,
             [&](OpBuilder &, Location) {
               scf::YieldOp::create(*this, ifTrue());
             },
             [&](OpBuilder &, Location) {
               scf::YieldOp::create(*this, ifFalse());
             })
      .getResults();
}

} // namespace mlir::kvq::cpu
