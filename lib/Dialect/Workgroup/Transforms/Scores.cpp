// A step's first product: the keys times the queries.

#include "Periods.h"
#include "TileRowBuilder.h"

#include "mlir/Dialect/Math/IR/Math.h"

namespace mlir::kvq::wg {

/// The largest magnitude of a query, once scaled.
static constexpr double queryMagnitude = 256;
/// Most queries take one gain instead. It suits those whose largest magnitude
/// then lies in this range, which leaves their small channels as much of f16's.
static constexpr double usualGain = 0x1p9, leastUsual = 0x1p7,
                        mostUsual = 0x1p15;
static constexpr double largestByte = 127;
/// Magnitudes that sum to no more than this project to within f16's range.
static constexpr double sketchedMagnitudes = 0x1p16;
static constexpr double smallestQuery = 0x1p-100;

namespace {
/// The queries as the matrix unit takes them, which is work for once in a
/// split.
class Queries {
public:
  Queries(TileBuilder &b, ScoresOp op, const Sweep &sweep);

  /// `start`, which may be null, is added to the product.
  Value score(Value codes, Value start) const;
  /// For rows of f16 that need no decoding.
  Value scoreRows(Value rows, const MatrixInstruction &instruction) const;

private:
  Value normalize(Value rows);
  bool suitsUsualGain() const;
  Value keepUsualGain(Value largest, Value unit);
  void splitIntoTerms(Value columns);
  void splitIntoFp8Terms(Value columns);
  Value multiply(Value codes, Value start) const;

  TileBuilder &b;
  const Sweep &sweep;
  Decoding keys;
  /// Null unless the queries are just as they were loaded or rounded.
  Type exactType;
  /// The right operand of the product, as a sum.
  SmallVector<Value> terms;
  /// For a scaled instruction, the terms' scale for each 32 channels.
  Value termScales;
  /// The right operand for the keys' sketch, and each query's sum of channels
  /// for their offset. Null if they have none.
  Value sketch, channelSums;
  /// For each query, what turns a product into a score.
  Value toScore;
  /// With the usual gain, these replace it: each query's own factor, and
  /// whether any of a wave's is not 1.
  Value units, hasUnits;
  double commonFactor = 0;
};
} // namespace

Decoding decodingOf(LoadCodesOp load, const Sweep &sweep) {
  return sweep.decoding(load.getSide().value_or(Side::Key), load.getPart());
}

static Type findExactType(Value rows) {
  if (auto load = rows.getDefiningOp<LoadRowsOp>())
    return getElementTypeOrSelf(load.getTensor());
  auto widened = rows.getDefiningOp<arith::ExtFOp>();
  return widened ? getElementTypeOrSelf(widened.getIn()) : Type();
}

Queries::Queries(TileBuilder &b, ScoresOp op, const Sweep &sweep)
    : b(b), sweep(sweep), keys(decodingOf(findLoad(op.getKeys()), sweep)),
      exactType(findExactType(op.getQueries())) {
  TileRowBuilder rowBuilder(b, keys.channels, TileRowBuilder::Rounding::Any);
  Value rows = rowBuilder.fillPadding(op.getQueries(), 0);
  commonFactor = op.getScale().convertToDouble() / keys.gain();
  toScore = b.fill(perRow(shapeOf(rows)), commonFactor);
  if (!keys.operandType().isBF16())
    rows = normalize(rows);
  toScore = b.transpose(toScore);
  splitIntoTerms(b.transpose(rows));
  if (keys.encoding.hasSketch()) {
    Value projected = keys.encoding.getSketch(keys.channels)
                          .projection.apply(rowBuilder, rows,
                                            /*transposed=*/false);
    sketch = b.resize(b.transpose(projected), b.getF16Type());
  }
  // The offset cancels against the levels, so it must see the query as they do.
  if (keys.hasOffset())
    channelSums = b.mul(
        b.reduceColumns(Combiner::Sum, b.resize(terms.front(), b.getF32Type())),
        keys.gain());
}

/// The branch for unusual queries costs a lone wave of few logits more than it
/// saves, as it does where the decoder applies groups' scales. Consumers must
/// keep their scores for a step's second try.
bool Queries::suitsUsualGain() const {
  constexpr int64_t fewestLogitsPerLane = 16;
  if (!keys.hasOneFactor())
    return false;
  if (sweep.hasProducers())
    return !keys.inBytes && sweep.parts(Side::Key).size() == 1 &&
           countConsumerRegisters(sweep, sweep.schedule,
                                  /*keepsScores=*/true) <=
               sweep.target->consumerRegisters(
                   sweep.schedule.getWaves(),
                   sweep.schedule.getProducerRegisters());
  int64_t columns =
      std::max(sweep.tileQueries(), sweep.instruction->onChip().n());
  return sweep.teamWaves() > 1 || sweep.stepTokens * columns >=
                                      fewestLogitsPerLane * sweep.target->lanes;
}

/// With a factor for each token and one for each query, every logit would take
/// two multiplications. So only an unusual query keeps its own `unit`.
Value Queries::keepUsualGain(Value largest, Value unit) {
  Value gained = b.mul(largest, usualGain);
  Value isUsual =
      b.bitAnd(b.atMost(b.fill(shapeOf(gained), leastUsual), gained),
               b.less(gained, mostUsual));
  isUsual = b.bitOr(isUsual, b.equal(largest, 0));
  unit = b.select(b.isNot(isUsual), unit, 1 / usualGain);
  // The copy takes the scores' layout, in which a wave has all of its queries.
  Value columns = b.transpose(b.mul(unit, usualGain));
  units = BroadcastOp::create(b, columns.getType(), columns);
  hasUnits = AnyOp::create(b, b.isNot(b.equal(units, 1)), /*per_wave=*/true);
  return unit;
}

/// Scales each query to suit f16 and E4M3.
Value Queries::normalize(Value rows) {
  Value exactLargest =
      b.reduceRows(Combiner::Max, math::AbsFOp::create(b, rows));
  Value largest = b.max(exactLargest, smallestQuery);
  double magnitude = queryMagnitude;
  if (keys.inBytes) {
    magnitude = largestByte;
    // Integers would lose a NaN, as the maximum does.
    largest = b.add(largest, b.reduceRows(Combiner::Sum, b.mul(rows, 0)));
  }
  if (keys.encoding.hasSketch())
    magnitude =
        std::min(magnitude, sketchedMagnitudes /
                                static_cast<double>(shapeOf(rows).columns));
  Value unit = b.mul(largest, 1 / magnitude);
  // A power of two keeps a 16-bit query exact.
  if (exactType && !keys.inBytes)
    unit = b.mul(b.powerOfTwoBelow(unit), 2);
  if (suitsUsualGain())
    unit = keepUsualGain(exactLargest, unit);
  else
    toScore = b.mul(toScore, unit);
  return b.mul(rows, b.expand(b.reciprocal(unit), rows));
}

/// E4M3 spans too little for a whole row: where the keys' groups differ much in
/// scale, a query's small channels matter as much as its large ones.
void Queries::splitIntoFp8Terms(Value columns) {
  TileShape shape = shapeOf(columns);
  int64_t groups = shape.rows / keys.encoding.getGroupSize(keys.channels);
  Value largest = b.reduce(Combiner::Max, math::AbsFOp::create(b, columns),
                           groups, shape.columns);
  termScales = b.mul(b.powerOfTwoBelow(b.max(largest, smallestQuery)),
                     2 / queryMagnitude);
  columns = b.mul(columns, b.expand(b.reciprocal(termScales), columns));
  SmallVector<Type> types(sweep.batch.lowering.getQueryTerms(),
                          tileType(shape, b.getI8Type()));
  terms = SplitFp8Op::create(b, types, columns).getTerms();
}

void Queries::splitIntoTerms(Value columns) {
  if (keys.decoder == Decoder::ScaledMfma)
    return splitIntoFp8Terms(columns);
  if (keys.inBytes) {
    // Near this, an f32's last byte is that of the nearest integer.
    constexpr double integerBase = 0x3p22;
    terms = {
        b.resize(b.reinterpret(b.add(columns, integerBase), b.getI32Type()),
                 b.getI8Type())};
    return;
  }
  FloatType type = keys.operandType();
  terms = {b.resize(columns, type)};
  // One bf16 is too coarse for any query but one that is bf16 already.
  if (type.isBF16() && exactType != type)
    terms.push_back(b.resize(
        b.sub(columns, b.resize(terms.front(), b.getF32Type())), type));
}

Value Queries::multiply(Value codes, Value start) const {
  auto factor = [&](Factor which) { return factorOf(b, which, codes, keys); };
  TileShape shape(sweep.stepTokens, sweep.tileQueries());
  if (keys.decoder == Decoder::ScaledMfma) {
    Value scales = factor(Factor::GroupScales);
    return ScaledMatmulOp::create(b, tileType(shape, b.getF32Type()),
                                  sweep.scaledInstruction().name,
                                  factor(Factor::Packets), scales, terms,
                                  termScales, sweep.usedQueries());
  }
  auto addProduct = [&](Value lhs, Value rhs, Value sum) -> Value {
    return MatmulOp::create(
        b,
        (keys.inBytes ? sweep.target->groupByteInstruction : sweep.instruction)
            ->name,
        lhs, rhs, sum, sweep.usedQueries());
  };
  Value levels =
      factorOf(b, Factor::Levels, codes, keys, /*finite=*/keys.servesScores);
  Value scale = keys.hasScale() ? factor(Factor::Scale) : Value();
  Value zeros = b.fill(shape, 0);
  Value sum = start ? start : zeros;
  for (Value term : terms)
    sum = addProduct(levels, term, sum);
  if (units)
    sum = b.changeIf(hasUnits, sum, [&]() -> SmallVector<Value> {
             return {b.mul(sum, b.expand(units, shape))};
           }).front();
  if (scale)
    sum = b.mul(sum, b.expand(scale, shape));
  if (channelSums) {
    Value offsets = b.expand(factor(Factor::Offset), shape);
    sum = b.fma(offsets, b.expand(channelSums, shape), sum);
  }
  if (!sketch)
    return sum;
  Value signs = addProduct(factor(Factor::SketchLevels), sketch, zeros);
  return b.fma(signs, b.expand(factor(Factor::SketchScale), shape), sum);
}

Value Queries::score(Value codes, Value start) const {
  Value product = multiply(codes, start);
  if (units)
    return b.mul(product, commonFactor / usualGain);
  return b.mul(product, b.expand(toScore, product));
}

Value Queries::scoreRows(Value rows,
                         const MatrixInstruction &instruction) const {
  TileShape shape(shapeOf(rows).rows, sweep.tileQueries());
  Value product = MatmulOp::create(b, instruction.name, rows, terms.front(),
                                   b.fill(shape, 0), sweep.usedQueries());
  return b.mul(product, b.expand(toScore, product));
}

Value factorOf(TileBuilder &b, Factor factor, Value codes,
               const Decoding &decoding, bool finite) {
  int64_t rows = cast<CodesType>(codes.getType()).getRows();
  return FactorOp::create(b, decoding.getFactorType(factor, rows), factor,
                          codes, finite);
}

/// A product of bf16 has no factor but the softmax's scale. So it can start
/// from other scores, which saves their registers.
static arith::AddFOp findSumToContinue(ScoresOp op, const Sweep &sweep) {
  auto sum =
      op->hasOneUse() ? dyn_cast<arith::AddFOp>(*op->user_begin()) : nullptr;
  if (!sum || sum.getRhs() != op || sum->getPrevNode() != op ||
      !isModest(op.getScale().convertToDouble()) ||
      !decodingOf(findLoad(op.getKeys()), sweep).operandType().isBF16())
    return nullptr;
  return sum;
}

void expandScores(ScoresOp op, const Sweep &sweep) {
  // Before the loop, if the queries come from outside it.
  TileBuilder b(op.getLoc(),
                op.getQueries().getParentBlock()->findAncestorOpInBlock(*op));
  Queries queries(b, op, sweep);
  b.setInsertionPoint(op);
  if (LoadCodesOp load = findLoad(op.getKeys());
      load.getTensor() == sweep.batch.ropeTable)
    return op.replaceAllUsesWith(scorePeriods(
        b, sweep, load, [&](Value rows, const MatrixInstruction &instruction) {
          return queries.scoreRows(rows, instruction);
        }));
  Value start;
  if (arith::AddFOp sum = findSumToContinue(op, sweep)) {
    start = scalePlain(b, sum.getLhs(), 1 / op.getScale().convertToDouble(),
                       /*addend=*/{});
    sum.replaceAllUsesWith(op.getResult());
  }
  op.replaceAllUsesWith(queries.score(op.getKeys(), start));
}

} // namespace mlir::kvq::wg
