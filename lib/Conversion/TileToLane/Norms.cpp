// Distributes the squared norms of decoded rows.

#include "Distribution.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace mlir::kvq::tile {

/// For each row, `dot(word, sum)` adds up its words, starting from `zero`.
static Values sumWords(LaneBuilder &b, SquaredNormOp op, Value source,
                       Value zero, function_ref<Value(Value, Value)> dot) {
  const Layout &from = layoutOf(op.getSource());
  int64_t perWord = 4 / byteWidth(op.getSource().getType().getElementType());
  Values sums(layoutOf(op).registerCount(), zero);
  for (int64_t reg = 0; reg < from.registerCount(); reg += perWord) {
    Value &sum = sums[reducedRegister(from, reg, layoutOf(op))];
    sum = dot(b.extract(source, reg / perWord), sum);
  }
  return sums;
}

static Values squaresByDot(LaneBuilder &b, SquaredNormOp op, Value source) {
  return sumWords(b, op, source, b.f32(0), [&](Value word, Value sum) -> Value {
    return lane::HalfDotOp::create(b, word, word, sum);
  });
}

static Values squaresInF32(LaneBuilder &b, SquaredNormOp op, Value source) {
  const Layout &from = layoutOf(op.getSource());
  Value halves = b.unpack(source, op.getSource().getType());
  // Each half of a word adds to a sum of its own, which shortens their chains.
  Values low(layoutOf(op).registerCount(), b.f32(-0.0));
  Values high(low);
  for (int64_t reg : llvm::seq(from.registerCount())) {
    Value level = b.resize(b.extract(halves, reg), b.getF32Type());
    Value &sum =
        (reg % 2 == 0 ? low : high)[reducedRegister(from, reg, layoutOf(op))];
    sum = b.fma(level, level, sum);
  }
  for (auto [sum, other] : llvm::zip(low, high))
    sum = b.add(sum, other);
  return low;
}

/// Sums of this many squares are rounded to f16. Over a whole row, that moves a
/// logit less than the rounding of its query does.
static constexpr int64_t squaresInHalf = 4;

/// Whether all such sums are normal numbers.
static bool suitsHalves(SquaredNormOp op) {
  auto decode = op.getSource().getDefiningOp<DecodeOp>();
  auto suits = [](float level) {
    return level * level >= 0x1p-14 && level * level * squaresInHalf <= 0x1p15;
  };
  return decode && !decode.getScales() && decode.getLearned().empty() &&
         !decode.getLevels().empty() && llvm::all_of(decode.getLevels(), suits);
}

static Values squaresInHalves(LaneBuilder &b, SquaredNormOp op, Value source) {
  const Layout &from = layoutOf(op.getSource());
  auto pair = VectorType::get(2, b.getF16Type());
  SmallVector<Values> rows(layoutOf(op).registerCount());
  for (int64_t reg = 0; reg < from.registerCount(); reg += 2)
    rows[reducedRegister(from, reg, layoutOf(op))].push_back(
        vector::BitCastOp::create(b, pair, b.slice(source, reg / 2, 1)));
  return llvm::map_to_vector(rows, [&](ArrayRef<Value> pairs) {
    Value sum = b.f32(-0.0);
    for (size_t first = 0; first < pairs.size(); first += squaresInHalf) {
      Value some = b.materialize(pair, -0.0);
      for (Value levels : pairs.drop_front(first).take_front(squaresInHalf))
        some = b.fma(levels, levels, some);
      some = b.resize(some, b.getF32Type());
      sum = b.add(sum, b.add(b.extract(some, 0), b.extract(some, 1)));
    }
    return sum;
  });
}

static Values squaresOfBytes(LaneBuilder &b, SquaredNormOp op, Value source) {
  Values sums =
      sumWords(b, op, source, b.i32(0), [&](Value word, Value sum) -> Value {
        return lane::ByteDotOp::create(b, word, word, sum, /*with_signs=*/true);
      });
  for (Value &sum : sums)
    sum = arith::SIToFPOp::create(b, b.getF32Type(), sum);
  return sums;
}

/// Takes the diagonal of the tile times its own transpose. Some of a left
/// operand's registers are a right operand of the same rows.
static Values squaresByProduct(LaneBuilder &b, SquaredNormOp op, Value source) {
  const Layout &from = layoutOf(op.getSource());
  const MatrixInstruction &instruction = *b.kernel.target.normInstruction;
  const Layout &square = instruction.result;
  int64_t lhsRegisters = instruction.lhs.registerCount();
  Value laneRow = b.laneCoordinate(square, Axis::Row);
  Value laneColumn = b.laneCoordinate(square, Axis::Column);

  Values sums;
  for (int64_t sum : llvm::seq(layoutOf(op).registerCount())) {
    int64_t row = layoutOf(op).coordinateOf(sum).row;
    int64_t rowInFragment =
        instruction.lhs.coordinateOf(from.registerOf({row, 0}) % lhsRegisters)
            .row;
    Value product =
        b.materialize(laneType(square.registerCount(), b.getF32Type()), 0);
    for (int64_t first = 0; first < from.registerCount();
         first += lhsRegisters) {
      int64_t own = first + instruction.lhs.registerOf({rowInFragment, 0});
      if (from.coordinateOf(own).row != row)
        continue;
      Value rhs = b.gather(
          source, b.getF16Type(), instruction.rhs.registerCount(),
          [&](int64_t reg) {
            return own + instruction.lhs.registerOf(
                             {0, instruction.rhs.coordinateOf(reg).row});
          });
      product = lane::MmaOp::create(
          b, instruction.name, b.slice(source, first / 2, lhsRegisters / 2),
          rhs, product, ValueRange());
    }
    Value diagonal = b.f32(0);
    for (int64_t reg : llvm::seq(square.registerCount()))
      if (Coordinate at = square.coordinateOf(reg); at.row == rowInFragment) {
        Value isOwn = b.equal(laneRow, b.add(laneColumn, at.column));
        diagonal = b.select(isOwn, b.extract(product, reg), diagonal);
      }
    sums.push_back(diagonal);
  }
  return sums;
}

static Values squaredNorm(LaneBuilder &b, SquaredNormOp op,
                          SquaredNormOp::Adaptor lane) {
  const Layout &from = layoutOf(op.getSource());
  const Target &target = b.kernel.target;
  auto *square = squaresInF32;
  if (op.getSource().getType().getElementType().isInteger())
    square = squaresOfBytes;
  else if (target.hasHalfDot && from.registerOf({0, 1}) == 1)
    square = squaresByDot;
  else if (from.registerOf({0, 1}) == 1 && suitsHalves(op))
    square = squaresInHalves;
  // A wave's own products are slow between those of its group.
  else if (target.normInstruction && op.getInstruction() && from.waves.empty())
    square = squaresByProduct;
  Values sums = square(b, op, lane.getSource());
  return {b.reduceLanes(Combiner::Sum, b.vectorOf(sums), from, layoutOf(op))};
}

void addNormPatterns(Distribution &distribution) {
  distribution.add(squaredNorm);
}

} // namespace mlir::kvq::tile
