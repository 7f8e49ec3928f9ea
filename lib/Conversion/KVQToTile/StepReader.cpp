#include "StepReader.h"

#include "TileRowBuilder.h"

#include "mlir/Dialect/Math/IR/Math.h"

namespace mlir::kvq::tile {

/// Keeps a scale's logarithm and reciprocal finite.
static constexpr double smallestScale = 0x1p-60;

StepReader::StepReader(KernelBuilder &b, const AttentionPlan &plan, Side side,
                       const StepReader *sibling)
    : job(plan.job(side)), decoder(plan.decoder(side)), b(b), plan(plan),
      packing(job.encoding, plan.headDim),
      operandLayout(side == Side::Key ? plan.layouts.keys
                                      : plan.layouts.values),
      table(buildTable(job.levels, decoder, sibling)) {
  if (!job.encoding.hasSketch())
    return;
  sketch = job.encoding.getSketch(plan.headDim);
  sketchTable = buildTable(sketch->levels, job.sketchDecoder(decoder), nullptr);
}

StepReader::Table StepReader::buildTable(ArrayRef<float> levels, Decoder chosen,
                                         const StepReader *sibling) const {
  Table built{chosen, DecodedLevels(levels, chosen)};
  if (chosen != Decoder::PairLut)
    return built;
  if (sibling && sibling->table.decoded.levels == built.decoded.levels)
    built.address = sibling->table.address;
  if (!built.address)
    built.address = PairTableOp::create(b, built.decoded.levels);
  return built;
}

/// Where the operand gives a lane too few neighbouring bytes for a good load,
/// the lane loads other bytes and trades them afterwards.
Value StepReader::loadCodes(const TokenSource &source, const Step &step) const {
  Layout wanted = packing.layoutFor(operandLayout).withRowMajorRegisters();
  // Shorter runs of three-byte packets are not whole words.
  bool isOdd = packing.bytes == 3;
  int64_t enough = isOdd ? packing.perAccess
                         : std::min(packing.perAccess,
                                    b.target.narrowestCodeLoad / packing.bytes);
  bool isDirect = wanted.columnRun() >= enough &&
                  operandLayout.columnRun() >= packing.codes;
  Layout layout = isDirect ? wanted : wanted.withColumnRun(packing.perAccess);
  Value codes = source.load(job.side, 0, layout, packing.type);
  // No scale could undo a dead token's NaN.
  if (decoder == Decoder::Passthrough)
    codes = keepHalves(b, codes, step.isLive(b, perRow(layout)));
  if (isOdd && !isDirect)
    codes = WidenOp::create(b, tileType(layout, b.getI32Type()), codes);
  return codes;
}

StepTiles StepReader::load(const TokenSource &source, const Step &step) const {
  Value codes = loadCodes(source, step);
  SmallVector<Value> fields;
  for (const Field &field : job.encoding.getFields(plan.headDim))
    fields.push_back(source.load(job.side, 1 + fields.size(),
                                 plan.scalarLayout(field.count), field.type));
  TileRowBuilder rowBuilder(b, plan.headDim, TileRowBuilder::Rounding::Any);
  DecodeFactors factors = job.encoding.decodeFactors(rowBuilder, fields);
  if (!factors.scale)
    factors.scale = b.fill(plan.scalarLayout(1), 1);
  Value isLive = step.isLive(b, plan.scalarLayout(1));
  for (Value *factor : {&factors.scale, &factors.offset, &factors.sketchScale})
    if (*factor)
      *factor = b.select(b.expand(isLive, *factor), *factor, 0);
  return {codes, factors};
}

Value StepReader::arrangeCodes(const StepTiles &tiles) const {
  return b.convert(tiles.codes,
                   packing.layoutFor(operandLayout).withRowMajorRegisters());
}

Value StepReader::largestScale(const StepTiles &tiles) const {
  return b.max(b.reduceRows(Combiner::Max, tiles.factors.scale), smallestScale);
}

Value StepReader::decode(const StepTiles &tiles) const {
  if (!tiles.operand)
    tiles.operand = buildOperand(tiles);
  return tiles.operand;
}

Value StepReader::buildOperand(const StepTiles &tiles) const {
  if (decoder == Decoder::Passthrough)
    return b.reinterpret(b.convert(tiles.codes, operandLayout),
                         job.operandType());
  Value ratios;
  if (job.groups > 1) {
    // f16 cannot span the scales' range, only their ratios within a token.
    Value scales = tiles.factors.scale;
    ratios = b.mul(scales, b.expand(b.reciprocal(largestScale(tiles)), scales));
    ratios = arrangeScales(ratios);
  }
  return DecodeOp::create(b, tileType(operandLayout, b.getF16Type()), decoder,
                          arrangeCodes(tiles), ratios, table.address,
                          table.decoded.levels);
}

Value StepReader::arrangeScales(Value scales) const {
  int64_t groups = operandLayout.extent(Axis::Column) /
                   job.encoding.getGroupSize(plan.headDim);
  return b.expand(scales, operandLayout.reducedTo(plan.stepTokens, groups));
}

Value StepReader::decodeSketch(const StepTiles &tiles) const {
  return DecodeOp::create(b, tileType(operandLayout, b.getF16Type()),
                          sketchTable->decoder, arrangeCodes(tiles), Value(),
                          sketchTable->address, sketchTable->decoded.levels);
}

Value StepReader::squaredLevels(const StepTiles &tiles) const {
  TileRowBuilder rowBuilder(b, plan.headDim, TileRowBuilder::Rounding::Any);
  Value levels = rowBuilder.clearPadding(decode(tiles));
  if (job.side == Side::Key)
    return SquaredNormOp::create(
        b, tileType(perRow(operandLayout), b.getF32Type()), levels,
        plan.keyInstruction->name);
  // A register of values holds two tokens, so no dot product can sum it.
  levels = b.resize(levels, b.getF32Type());
  return b.reduceRows(Combiner::Sum, b.mul(levels, levels));
}

Value StepReader::tokenScale(const StepTiles &tiles) const {
  Value scale = largestScale(tiles);
  if (!job.encoding.normalizesLevels())
    return scale;
  Value squares = b.convert(squaredLevels(tiles), layoutOf(scale));
  return b.mul(scale, b.rsqrt(b.add(squares, levelNormEpsilon)));
}

Value StepReader::sketchScale(const StepTiles &tiles) const {
  return b.mul(tiles.factors.sketchScale, gain() / sketchTable->decoded.gain);
}

Value StepReader::withoutScaleFloor(Value mean) const {
  // A row of zeros takes the level zero if there is one.
  if (job.levels.empty() || llvm::is_contained(job.levels, 0))
    return mean;
  Value floor = b.fill(layoutOf(mean), 2 * smallestScale);
  return b.select(b.less(math::AbsFOp::create(b, mean), floor),
                  b.fill(layoutOf(mean), 0), mean);
}

double StepReader::gain() const {
  return job.encoding.normalizesLevels() ? 1 : table.decoded.gain;
}

Value StepReader::channelGains(const Layout &channels) const {
  if (decoder != Decoder::BitArithmetic)
    return b.fill(channels, gain());
  int64_t period = std::min(packing.codes, operandLayout.columnRun());
  Value inPacket = b.rem(b.iota(channels, Axis::Row), period);
  Value shift = b.rem(b.mul(inPacket, job.encoding.getBits()), 8);
  Value power =
      b.reinterpret(b.shiftLeft(b.add(shift, 127), 23), b.getF32Type());
  return b.mul(power, gain());
}

} // namespace mlir::kvq::tile
