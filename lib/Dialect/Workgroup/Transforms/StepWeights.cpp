#include "StepWeights.h"

#include "Numerics.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/UB/IR/UBOps.h"

#include <numbers>

namespace mlir::kvq::wg {

/// Work for each token is cheaper than work for each logit. So a dead token is
/// hidden by its bias, and the rows' own bounds apply only where they differ.
StepWeights::StepWeights(TileBuilder &b, const Sweep &sweep, MaskOp op,
                         bool isPlain, Value loaded)
    : b(b), sweep(sweep), op(op), isPlain(isPlain),
      values(sweep.decoding(Side::Value)),
      visibility(
          b, sweep,
          Segment::of(b, op.getTokens().getDefiningOp<TokensOp>().getSplit())),
      codes(loaded) {
  auto tokens = op.getTokens().getDefiningOp<TokensOp>();
  differs = visibility.differsAt(tokens.getFirst());
  hides = differs || !isPlain;
  scale = factorOf(b, Factor::Scale, codes, values);
  Value isLive =
      LiveOp::create(b, tileType(shapeOf(scale), b.getI1Type()), tokens);
  bias = values.hasScale() ? b.log2(scale) : b.fill(shapeOf(scale), 0);
  bias = b.select(isLive, bias, negativeInfinity);
  // A weight of zero would not hide a NaN.
  if (hides && values.encoding.getCodeType()) {
    auto drop = DropNonFiniteOp::create(
        b, codes, bias, isPlain ? differs : b.materialize(b.getI1Type(), 1));
    codes = drop.getNewCodes();
    bias = drop.getNewBias();
    if (values.servesScores)
      loaded.replaceUsesWithIf(codes, [](OpOperand &use) {
        auto factor = dyn_cast<FactorOp>(use.getOwner());
        return factor && factor.getFactor() == Factor::Levels;
      });
  }
  if (!values.isStaged)
    return;
  if (values.hasExactScale())
    bias = b.resize(bias, b.getF16Type());
  bias = ConvertLayoutOp::create(b, bias.getType(), bias, /*buffer=*/Value());
}

Value StepWeights::biasOfLogits() const {
  MaskOp mask = op;
  return b.resize(b.expand(bias, mask.getLogits()), b.getF32Type());
}

Value StepWeights::levels() const {
  return factorOf(b, Factor::Levels, codes, values, hides);
}

/// Folding the factor into each part's scores would keep them all until a
/// step's second try.
Value StepWeights::toBaseTwo(Value plainLogits, Value addend) const {
  if (sweep.stagesSteps() && sweep.parts(Side::Key).size() > 2)
    return b.fma(plainLogits, std::numbers::log2e, addend);
  return scalePlain(b, plainLogits, std::numbers::log2e, addend);
}

/// In base 2, with the bias.
Value StepWeights::maskedLogits() const {
  MaskOp mask = op;
  Value logits = mask.getLogits();
  Value addend = biasOfLogits();
  if (isPlain) {
    logits = toBaseTwo(logits, addend);
  } else {
    // Their minimum skips a NaN, which their sum would not.
    Value least = b.min(logits, addend);
    logits = b.select(b.equal(least, negativeInfinity), least,
                      b.fma(logits, std::numbers::log2e, addend));
  }
  if (differs) {
    Value first = mask.getTokens().getDefiningOp<TokensOp>().getFirst();
    Value rows = RowIndexOp::create(
        b, tileType(perColumn(shapeOf(logits)), b.getI32Type()),
        mask.getQueries());
    logits = b.changeIf(differs, logits, [&]() -> SmallVector<Value> {
                return {visibility.mask(logits, first, rows)};
              }).front();
  }
  return withoutPadding(b, sweep, logits, negativeInfinity);
}

/// It is finite for a NaN token, which must not reach the queries that it is
/// hidden from. The others have a NaN weight for it.
Value StepWeights::inverseScale() const {
  constexpr double aboveAnyInverse = 0x1p100;
  if (values.isStaged)
    return b.min(b.exp2(b.mul(biasOfLogits(), -1)), aboveAnyInverse);
  Value inverse = b.reciprocal(scale);
  return hides ? b.max(inverse, 0) : inverse;
}

static Value accumulate(TileBuilder &b, Value sums, Value weights,
                        Value perToken) {
  return AccumulateOp::create(b, sums, weights, b.expand(perToken, weights));
}

/// An offset that cancels against the levels must see the same rounded weights
/// as they do. One far beyond them must not, as its weight may round to zero.
void StepWeights::addOffsets(Sums &sums, Value weights, Value rounded,
                             Value inLevels) {
  float highest = std::ranges::max(values.levels);
  Value isFar = b.less(b.fill(shapeOf(inLevels), 4 * highest),
                       math::AbsFOp::create(b, inLevels));
  Value near = b.select(b.isNot(isFar), inLevels, 0);
  Value sum =
      accumulate(b, sums.offsets, b.resize(rounded, b.getF32Type()), near);
  sums.offsets = b.changeIf(AnyOp::create(b, isFar, /*per_wave=*/true), sum,
                            [&]() -> SmallVector<Value> {
                              return {accumulate(b, sum, weights,
                                                 b.select(isFar, inLevels, 0))};
                            })
                     .front();
}

/// Rounds to E4M3's precision, at any exponent, by Veltkamp's splitting.
static Value keepFourBits(TileBuilder &b, Value numbers) {
  constexpr double droppedBits = 0x1p20;
  return b.fma(numbers, -droppedBits, b.fma(numbers, droppedBits, numbers));
}

/// E4M3 spans too little for a whole split, so each step has its own units.
Value StepWeights::sumFp4(Value weights, Value output) const {
  constexpr double largestWeight = 0x1p7, smallestWeight = 0x1p-100;
  Value largest = b.max(largestWeights, smallestWeight);
  Value units = b.mul(b.powerOfTwoBelow(largest), 1 / largestWeight);
  weights = b.mul(weights, b.expand(b.reciprocal(units), weights));
  Value ratios = factorOf(b, Factor::GroupScales, codes, values, hides);
  Value groups =
      b.expand(b.iota(perColumn(shapeOf(ratios)), Axis::Column), ratios);
  SmallVector<Value> folded;
  for (int64_t group : llvm::seq(shapeOf(ratios).columns)) {
    Value ratio = b.reduceRows(Combiner::Sum,
                               b.select(b.equal(groups, group), ratios, -0.0));
    folded.push_back(
        SplitFp8Op::create(b, tileType(shapeOf(weights), b.getI8Type()),
                           b.mul(weights, b.expand(ratio, weights)))
            .getResult(0));
  }
  return ScaledSumsOp::create(b, sweep.scaledInstruction().name,
                              factorOf(b, Factor::Packets, codes, values),
                              units, output, folded);
}

Value StepWeights::weighAnyStep(Sums &sums) {
  // Weights below this leave the next step's sum room, too.
  constexpr uint32_t largestLog2InTeam = 10;
  Value logits = maskedLogits();
  SmallVector<Value> carried = sums.list();
  ValueRange rescaled = ValueRange(carried).drop_front();
  auto softmax =
      SoftmaxStepOp::create(b, logits.getType(), sums.shift.getType(),
                            rescaled.getTypes(), logits, sums.shift, rescaled);
  if (sweep.stagesSteps())
    softmax.setLargestLog2(largestLog2InTeam);
  sums = Sums::from(softmax.getResults().drop_front());
  Value weights = softmax.getWeights();
  Value rounded;
  // The mass must see these too, or their errors would scale the whole output.
  if (values.decoder == Decoder::ScaledMfma) {
    rounded = weights = keepFourBits(b, weights);
    largestWeights =
        b.exp2(b.sub(b.reduceColumns(Combiner::Max, logits), sums.shift));
  } else {
    rounded = b.resize(weights, values.operandType());
  }

  Value inverse = inverseScale();
  sums.mass = accumulate(b, sums.mass, weights, inverse);
  if (sums.offsets)
    addOffsets(sums, weights, rounded,
               b.mul(factorOf(b, Factor::Offset, codes, values), inverse));
  return rounded;
}

/// In a team's usual step no token has a bias or a mask, and the shift stays.
/// That needs no maximum: the weights' sum shows whether one has left f16's
/// range.
Value StepWeights::weighUsualStepFirst(Sums &sums) {
  constexpr double largestHalf = 65504;
  // Beyond it, a logit's rounding would tell the two kinds of step apart.
  constexpr double largestShift = 0x1p12;
  // Rounding toward zero takes half an ulp on average, and so must the mass
  // lose.
  constexpr double shareLeftByCut = 1 - 0x1p-12 * std::numbers::log2e;
  auto anyInWave = [&](Value tile) -> Value {
    return AnyOp::create(b, tile, /*per_wave=*/true);
  };
  Value isUnusual = anyInWave(
      b.isNot(b.less(math::AbsFOp::create(b, sums.shift), largestShift)));
  if (differs)
    isUnusual = b.bitOr(isUnusual, differs);

  Value logits = op.getLogits();
  TileShape shape = shapeOf(logits);
  auto unset = [&](Type element) -> Value {
    return ub::PoisonOp::create(b, tileType(shape, element));
  };
  auto tryStep = [&]() -> SmallVector<Value> {
    Value weights =
        b.exp2(toBaseTwo(logits, b.expand(b.mul(sums.shift, -1), shape)));
    Value mass =
        AccumulateOp::create(b, b.fill(shape, -0.0), weights, b.fill(shape, 1));
    // The biases come from LDS, and the weights need not wait for them.
    Value fails = b.bitOr(anyInWave(b.less(b.fill(shape, largestHalf), mass)),
                          anyInWave(b.isNot(b.equal(bias, 0))));
    if (!sweep.target->cutsPairs || !values.operandType().isF16())
      return {fails, b.resize(weights, values.operandType()),
              b.add(sums.mass, mass)};
    auto cut =
        arith::TruncFOp::create(b, tileType(shape, b.getF16Type()), weights);
    cut.setRoundingmode(arith::RoundingMode::toward_zero);
    return {fails, cut, b.fma(mass, shareLeftByCut, sums.mass)};
  };
  SmallVector<Value> tried;
  // To consumers a branch costs more than a wasted try, unless many steps have
  // a mask.
  if (!sweep.hasProducers() || !sweep.readsCache() || sweep.batch.window != 0) {
    tried = b.changeIf(
        b.isNot(isUnusual),
        {isUnusual, unset(values.operandType()), unset(b.getF32Type())},
        tryStep);
  } else {
    tried = tryStep();
    tried[0] = b.bitOr(tried[0], isUnusual);
  }
  SmallVector<Value> results = b.changeIf(
      tried[0], {tried[1], sums.shift, sums.output, tried[2]},
      [&]() -> SmallVector<Value> {
        Sums after = sums;
        return {weighAnyStep(after), after.shift, after.output, after.mass};
      });
  sums = Sums::from(ArrayRef(results).drop_front());
  return results.front();
}

Value StepWeights::weigh(Sums &sums) {
  bool hasUsualSteps = sweep.stagesSteps() && isPlain &&
                       values.hasExactScale() && !values.roundsOnce;
  return hasUsualSteps ? weighUsualStepFirst(sums) : weighAnyStep(sums);
}

} // namespace mlir::kvq::wg
