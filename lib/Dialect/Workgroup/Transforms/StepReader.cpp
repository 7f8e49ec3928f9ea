#include "StepReader.h"

#include "Numerics.h"
#include "TileRowBuilder.h"

#include "mlir/Dialect/Math/IR/Math.h"

namespace mlir::kvq::wg {

static constexpr double evenNorm = 0x1p8;
/// The most that one f16 factor makes of a masked code.
static constexpr double maskedCodeUnit = 0x1p-9;

Value placeValues(TileBuilder &b, Value channels, const Decoding &decoding) {
  Value inPacket = b.rem(channels, decoding.gainPeriod());
  Value shift = b.rem(b.mul(inPacket, decoding.encoding.getBits()), 8);
  return b.reinterpret(b.shiftLeft(b.add(shift, 127), 23), b.getF32Type());
}

StepReader::StepReader(TileBuilder &b, LoadCodesOp load, ValueRange sections)
    : b(b), decoding(decodingOf(load, Sweep::around(load))),
      packets(sections.front()) {
  TileRowBuilder rowBuilder(b, decoding.channels,
                            TileRowBuilder::Rounding::Any);
  factors = decoding.encoding.decodeFactors(rowBuilder, sections.drop_front());
  for (Value centroid : load.getCentroids())
    learned.push_back(b.mul(centroid, decoding.decoded.gain));
  TileShape perToken = perRow(shapeOf(packets));
  if (!factors.scale)
    factors.scale = b.fill(perToken, 1);
  isLive = LiveOp::create(b, tileType(perToken, b.getI1Type()), load.getRows());
  stored = factors;
  for (Value *factor : {&factors.scale, &factors.offset, &factors.sketchScale})
    if (*factor)
      *factor = b.select(b.expand(isLive, *factor), *factor, 0);
}

Value StepReader::dropNonFinite(Value condition, Value bias) {
  SmallVector<Value> after = b.changeIf(condition, {packets, bias}, [&] {
    Value marks =
        NonFiniteOp::create(b, tileType(shapeOf(bias), b.getI32Type()), packets,
                            decoding.encoding.getCodeType());
    Value isFinite = b.equal(marks, 0);
    return SmallVector<Value>{KeepRowsOp::create(b, packets, isFinite),
                              b.select(isFinite, bias, NAN)};
  });
  packets = after[0];
  operand = folded = {};
  return after[1];
}

/// The decoder leaves the levels far too small. A wave's ratios are below 2, so
/// they can make up for that too.
Value StepReader::shiftFp4(Type type, Value ratios) const {
  auto shifted = llvm::map_to_vector(
      decoding.levels, [](float level) { return level * fp4ShiftGain; });
  auto shift = [&]() -> Value {
    return DecodeOp::create(b, type, Decoder::Fp4Shift, packets,
                            /*scales=*/Value(), /*table=*/Value(),
                            /*learned=*/{}, shifted,
                            /*fnuz=*/false, /*period=*/nullptr);
  };
  auto spread = [&](Value factors) {
    return b.expand(b.resize(factors, b.getF16Type()), shapeOf(type));
  };
  if (ratios && !decoding.isStaged) {
    Value tile = shift();
    return b.mul(tile, spread(b.mul(ratios, 1 / fp4ShiftGain)));
  }
  // A producer has no room for the tile while its ratios change lanes.
  Value factors = ratios ? spread(ratios) : Value();
  Value tile = b.mul(shift(), 1 / fp4ShiftGain);
  return factors ? b.mul(tile, factors) : tile;
}

Value StepReader::decode(Decoder decoder, const DecodedLevels &decoded,
                         Value ratios) const {
  Type type =
      tileType({shapeOf(packets).rows, paddedChannels(decoding.channels)},
               decoding.inBytes ? Type(b.getI8Type()) : decoding.operandType());
  IntegerAttr period;
  if (decoder == Decoder::BitArithmetic)
    period = b.getI64IntegerAttr(decoding.gainPeriod());
  if (decoder == Decoder::Fp4Shift)
    return shiftFp4(type, ratios);
  // They take fewer registers and bytes of LDS on their way.
  if (ratios && decoder != Decoder::HardwareConversion)
    ratios = b.resize(ratios, b.getF16Type());
  return DecodeOp::create(b, type, decoder, packets, ratios, /*table=*/Value(),
                          learned, decoded.levels,
                          decoding.fp8Kind() == Fp8Kind::FNUZ, period);
}

Value StepReader::largestScale() const {
  Value stored = b.reduceRows(Combiner::Max, factors.scale);
  Value floored = b.max(stored, smallestScale);
  // The groups' ratios to it must be exact in f16.
  if (decoding.groups > 1)
    floored = b.powerOfTwoBelow(floored);
  // The maximum drops a NaN. This brings it back, and makes one of an infinity.
  return decoding.hasScale() ? b.fma(stored, 0, floored) : floored;
}

/// A row of one group has a padded tile of two.
Value StepReader::perGroup(Value scales) const {
  int64_t groups = paddedChannels(decoding.channels) /
                   decoding.encoding.getGroupSize(decoding.channels);
  return b.expand(scales, TileShape(shapeOf(scales).rows, groups));
}

/// f16 cannot span the scales' range, only their ratios within a token.
Value StepReader::groupRatios(bool finite) const {
  if (decoding.groups == 1)
    return {};
  Value unit = b.mul(b.reciprocal(largestScale()), decoding.largestRatio());
  Value ratios = b.mul(factors.scale, b.expand(unit, factors.scale));
  return finite ? b.min(ratios, 2 * decoding.largestRatio()) : ratios;
}

Value StepReader::levels(bool finite) {
  if (operand)
    return operand;
  operand = decode(decoding.decoder, decoding.decoded, groupRatios(finite));
  if (decoding.evensOutRows())
    evenOutRows();
  return operand;
}

/// Multiplies each row by the power of two that brings its norm near 2^8.
void StepReader::evenOutRows() {
  constexpr double largestFactor = 0x1p15;
  // Small enough to weigh nothing, yet keeps the token's weight within f32.
  constexpr double unitOfZeros = 0x1p-36;
  Value squares = squaredLevels();
  Value factor = b.powerOfTwoBelow(
      b.min(b.mul(b.rsqrt(squares), evenNorm), largestFactor));
  operand = b.mul(operand, b.expand(b.resize(factor, b.getF16Type()), operand));
  Value unit = b.reciprocal(factor);
  if (decoding.encoding.normalizesLevels())
    unit = b.mul(unit, inverseNorm(squares));
  rowUnit =
      b.select(b.less(b.fill(shapeOf(squares), 0), squares), unit, unitOfZeros);
}

Value StepReader::squaredLevels() const {
  TileRowBuilder rowBuilder(b, decoding.channels,
                            TileRowBuilder::Rounding::Any);
  Value halves = rowBuilder.clearPadding(operand);
  Type perToken = tileType(perRow(shapeOf(halves)), b.getF32Type());
  bool isLeftOperand = decoding.side == Side::Key && !decoding.isStaged;
  return SquaredNormOp::create(
      b, perToken, halves,
      isLeftOperand ? b.getStringAttr(decoding.instruction.name) : nullptr);
}

Value StepReader::inverseNorm(Value squares) const {
  double gain = decoding.decoded.gain;
  return b.rsqrt(b.add(squares, levelNormEpsilon * gain * gain));
}

Value StepReader::tokenScale() {
  Value scale = largestScale();
  if (!decoding.evensOutRows() && !decoding.encoding.normalizesLevels())
    return scale;
  // Neither kind of row has groups, whose ratios alone may not be finite.
  levels(/*finite=*/false);
  return b.mul(scale, rowUnit ? rowUnit : inverseNorm(squaredLevels()));
}

/// Multiplies the levels out to the row itself, over the power of two that
/// keeps it within f16's range. For usual rows that is one.
void StepReader::foldScale() {
  constexpr double smallestRow = 0x1p-9;
  constexpr double largestRow = 0x1p14;
  double largest =
      std::abs(std::ranges::max(decoding.decoded.levels, {},
                                [](float level) { return std::abs(level); }));
  largest = decoding.evensOutRows() ? evenNorm : largest;
  Value factor = b.mul(tokenScale(), 1 / decoding.unfoldedGain());
  // Capping the factor first keeps the product finite.
  Value size = b.mul(b.min(factor, 0x1p127 / largest), largest);
  // The factor must be a normal f16 too.
  double unit = std::ldexp(1, std::ilogb(largest));
  size = b.powerOfTwoBelow(size);
  Value wanted = b.min(b.max(size, std::max(smallestRow, unit * 0x1p-13)),
                       std::min(largestRow, unit * 0x1p14));
  Value inverse = b.mul(wanted, b.reciprocal(b.min(size, 0x1p126)));
  foldedScale = b.fma(factor, 0, b.reciprocal(inverse));
  // A token whose scale is NaN gets zeros.
  factor =
      b.select(b.equal(foldedScale, foldedScale), b.mul(factor, inverse), 0);
  if (decoding.groups > 1) {
    Value ratios = groupRatios(/*finite=*/true);
    folded = decode(decoding.decoder, decoding.decoded,
                    b.mul(ratios, b.expand(factor, ratios)));
    return;
  }
  folded = levels(/*finite=*/false);
  folded = b.mul(folded, b.expand(b.resize(factor, b.getF16Type()), folded));
}

/// Masked codes are subnormal, and each has its place value. This gives all
/// levels `liftedGain`.
Value StepReader::lift(Value levels) const {
  if (decoding.decoder != Decoder::BitArithmetic)
    return levels;
  Value channels = b.iota(perColumn(shapeOf(levels)), Axis::Column);
  Value lifts = b.mul(b.reciprocal(placeValues(b, channels, decoding)),
                      maskedCodeUnit / decoding.unfoldedGain());
  return b.mul(levels, b.expand(b.resize(lifts, b.getF16Type()), levels));
}

double StepReader::liftedGain() const {
  return decoding.decoder == Decoder::BitArithmetic ? maskedCodeUnit
                                                    : decoding.unfoldedGain();
}

/// `foldScale` for evenly spaced levels. Their scale and offset are f16
/// already, so f16 holds a small row exactly, and only a large one needs a
/// unit.
void StepReader::foldScaleAndOffset() {
  constexpr double largeUnit = 1 / maskedCodeUnit, leastLarge = 0x1p15;
  Type f16 = b.getF16Type();
  folded = lift(levels(/*finite=*/false));
  Value scale = b.resize(stored.scale, f16);
  Value offset = b.resize(stored.offset, f16);
  // The sum bounds the row, and half of what multiplies the levels.
  Value isUsual = b.less(b.fma(math::AbsFOp::create(b, scale), largeUnit / 2,
                               math::AbsFOp::create(b, offset)),
                         leastLarge);
  Value isFinite =
      b.less(math::AbsFOp::create(b, b.fma(scale, 0, offset)), INFINITY);
  isFinite = b.bitAnd(isFinite, isLive);
  auto byUnit = [&](Value like, double usual, double large) {
    return b.select(isUsual, b.materialize(like.getType(), usual), large);
  };
  foldedScale = b.exp2(
      b.select(isFinite, byUnit(stored.scale, 0, std::log2(largeUnit)), NAN));
  // A token that is dead or not finite gets zeros.
  auto spread = [&](Value number, double factor) {
    number = b.mul(number, byUnit(number, factor, factor / largeUnit));
    return b.expand(b.select(isFinite, number, 0), folded);
  };
  folded = b.fma(folded, spread(scale, 1 / liftedGain()), spread(offset, 1));
}

/// The power of two that brings each row, and its levels' factors, within f16's
/// range. It is NaN if a factor is not finite.
Value StepReader::unitOfRows() const {
  float largest = 0;
  for (float level : decoding.levels)
    largest = std::fmax(largest, level);
  double usualSize = 0x1p14 * std::min(1.0, largest * liftedGain());
  Value sizes = math::AbsFOp::create(b, factors.scale);
  sizes = factors.offset
              ? b.fma(sizes, largest, math::AbsFOp::create(b, factors.offset))
              : b.mul(sizes, largest);
  Value unit = b.powerOfTwoBelow(b.max(
      b.mul(b.reduceRows(Combiner::Max, sizes), 1 / usualSize), smallestScale));
  // The maximum drops a NaN. This brings it back, and makes one of an infinity.
  return b.fma(b.reduceRows(Combiner::Sum, sizes), 0, unit);
}

/// Works the row out over its unit, and rounds it once. Beside an offset the
/// scale is an f16 already, and any other is the sum of two.
void StepReader::multiplyOut() {
  Type f16 = b.getF16Type();
  Value isFinite = b.equal(foldedScale, foldedScale);
  Value inverse = b.reciprocal(foldedScale);
  Value codes = lift(decode(decoding.decoder, decoding.decoded, /*ratios=*/{}));
  auto overUnit = [&](Value groups) {
    groups = b.mul(groups, b.expand(inverse, groups));
    return b.select(b.expand(isFinite, groups), groups, 0);
  };
  auto spread = [&](Value groups) {
    return b.expand(b.resize(groups, f16), codes);
  };
  Value scale = overUnit(b.mul(factors.scale, 1 / liftedGain()));
  Value rest =
      factors.offset
          ? spread(overUnit(factors.offset))
          : b.mul(codes, spread(b.sub(scale, b.resize(b.resize(scale, f16),
                                                      b.getF32Type()))));
  folded = b.fma(codes, spread(scale), rest);
}

DecodedLevels StepReader::sketchLevels() const {
  return {decoding, decoding.encoding.getSketch(decoding.channels).levels,
          decoding.sketchDecoder(decoding.decoder)};
}

Value StepReader::build(Factor factor, bool finite) {
  if (decoding.roundsOnce && !foldedScale)
    foldedScale = unitOfRows();
  if (decoding.roundsOnce && !folded && factor == Factor::Levels)
    multiplyOut();
  if (decoding.foldsFactors && !foldedScale)
    factors.offset ? foldScaleAndOffset() : foldScale();
  switch (factor) {
  case Factor::Levels:
    return folded ? folded : levels(finite);
  case Factor::Scale:
    return foldedScale ? foldedScale : tokenScale();
  case Factor::Offset:
    return factors.offset;
  case Factor::SketchLevels:
    return decode(decoding.sketchDecoder(decoding.decoder), sketchLevels(),
                  /*ratios=*/{});
  case Factor::SketchScale:
    return b.mul(factors.sketchScale, decoding.gain() / sketchLevels().gain);
  case Factor::Packets:
    return packets;
  case Factor::GroupScales:
    return decoding.side == Side::Value ? groupRatios(finite)
                                        : perGroup(factors.scale);
  }
  llvm_unreachable("unknown factor");
}

} // namespace mlir::kvq::wg
