#include "StepReader.h"

namespace mlir::kvq::tile {

/// Keeps a scale's logarithm and reciprocal finite.
static constexpr double smallestScale = 0x1p-60;

/// Token strides are even, so this many tokens span whole wide accesses.
static constexpr int64_t alignedTokens = widestAccess / 2;
/// Wider loads cost more selects and registers than they save in accesses.
static constexpr int64_t realignedLoadBytes = 8;

StepReader::StepReader(KernelBuilder &b, const AttentionPlan &plan,
                       const CacheAccess &cache, Side side, Value head,
                       const StepReader *sibling)
    : job(cache.type, side, b.target),
      decoder(side == Side::Key ? plan.lowering.getKey()
                                : plan.lowering.getValue()),
      decoded(job, decoder), b(b), plan(plan), cache(cache), head(head),
      operandLayout(side == Side::Key ? plan.layouts.keys
                                      : plan.layouts.values),
      codeLayout(operandLayout.reducedTo(plan.stepTokens, plan.headDim / 2)
                     .withRowMajorRegisters()) {
  if (decoder != Decoder::PairLut)
    return;
  if (sibling && sibling->table && sibling->decoded.levels == decoded.levels)
    table = sibling->table;
  else
    table = PairTableOp::create(b, decoded.levels);
}

Value StepReader::loadSection(const Section &section, ArrayRef<Page> pages,
                              const Layout &layout, Type element) const {
  // Rows that differ in no lane bit share their offsets, which saves registers.
  int64_t band = 1;
  for (Bit bit : layout.lanes)
    if (bit.axis == Axis::Row)
      band = std::max<int64_t>(band, 2 << bit.position);
  band = std::clamp(band, alignedTokens, plan.pageTokens);
  SmallVector<Value> bases;
  for (const Page &page : pages) {
    Value start =
        b.add(page.blockOffset, cache.tokenOffset(section, page.position));
    for (int64_t first = 0; first < plan.pageTokens; first += band)
      bases.push_back(b.add(start, cache.tokenOffset(section, b.i32(first))));
  }
  Value inBand = b.rem(b.iota(perRow(layout), Axis::Row), band);
  Value offsets = cache.tokenOffset(section, inBand);
  offsets = b.add(offsets, b.expand(cache.headOffset(section, head), offsets));
  int64_t alignment = cache.alignmentOf(section);
  int64_t unit = std::min<int64_t>(realignedLoadBytes, layout.columnRun());
  if (b.target.unalignedAccess || alignment >= 4 || unit < 4)
    return b.load(cache.pointer, bases, offsets, alignment, layout, element);

  // Bands start aligned, so a row is off by the same amount in every step. Each
  // unit that is loaded holds a byte of the row.
  auto loadFrom = [&](Value start) {
    return b.load(cache.pointer, bases, b.bitAnd(start, -unit), unit, layout,
                  element);
  };
  Value below = loadFrom(offsets);
  Value above = loadFrom(b.add(offsets, unit - 1));
  Value shifts = b.resize(b.bitAnd(offsets, unit - 1), b.getI32Type());
  return RealignOp::create(b, below, above, shifts, unit);
}

StepTiles StepReader::load(ArrayRef<Page> pages, Value isLive) const {
  // Where the operand gives a lane too few neighbouring bytes for a good load,
  // the lane loads other bytes and trades them afterwards.
  bool loadsDirectly = codeLayout.columnRun() >= b.target.narrowestCodeLoad;
  Value codes = loadSection(
      cache.geometry.codes(job.side), pages,
      loadsDirectly ? codeLayout : codeLayout.withColumnRun(widestAccess),
      b.getI8Type());

  SmallVector<Value> fields;
  for (auto [index, field] :
       llvm::enumerate(job.encoding.getFields(plan.headDim)))
    fields.push_back(loadSection(cache.geometry.field(job.side, index), pages,
                                 plan.scalarLayout(field.count), field.type));
  TileRowBuilder rowBuilder(b);
  DecodeFactors factors = job.encoding.decodeFactors(rowBuilder, fields);
  for (Value *factor : {&factors.scale, &factors.offset})
    if (*factor)
      *factor = b.select(b.expand(isLive, *factor), *factor, 0);
  return {codes, factors};
}

Value StepReader::arrangeCodes(const StepTiles &tiles) const {
  return b.convert(tiles.codes, codeLayout);
}

Value StepReader::tokenScale(const StepTiles &tiles) const {
  return b.max(b.reduceRows(Combiner::Max, tiles.factors.scale), smallestScale);
}

Value StepReader::decode(const StepTiles &tiles) const {
  Value ratios;
  if (job.groups > 1) {
    // f16 cannot span the scales' range, only their ratios within a token.
    Value scales = tiles.factors.scale;
    ratios = b.mul(scales, b.expand(b.reciprocal(tokenScale(tiles)), scales));
    ratios =
        b.convert(ratios, operandLayout.reducedTo(plan.stepTokens, job.groups));
  }
  return DecodeOp::create(b, tileType(operandLayout, b.getF16Type()), decoder,
                          arrangeCodes(tiles), ratios, table, decoded.levels);
}

/// An encoding tells only by building its factors, so build them in a block
/// that is thrown away.
bool StepReader::hasOffset() const {
  Block scratch;
  TileBuilder trial(b.getLoc(), b.getContext());
  trial.setInsertionPointToEnd(&scratch);
  for (const Field &field : job.encoding.getFields(plan.headDim))
    scratch.addArgument(tileType(plan.scalarLayout(field.count), field.type),
                        b.getLoc());
  TileRowBuilder rowBuilder(trial);
  return static_cast<bool>(
      job.encoding.decodeFactors(rowBuilder, scratch.getArguments()).offset);
}

} // namespace mlir::kvq::tile
