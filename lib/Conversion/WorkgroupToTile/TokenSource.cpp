#include "TokenSource.h"

#include "CacheAccess.h"

#include <numeric>

namespace mlir::kvq::wg {

/// Wider loads cost more selects and registers than they save in accesses.
static constexpr int64_t realignedLoadBytes = 8;
/// The table entries that each lane checks at once. A group's splits are
/// longer, and CDNA has registers for few masks.
static constexpr int64_t checkedAlone = 4, checkedInGroup = 16;

namespace {
class PagedSource : public TokenSource {
public:
  PagedSource(KernelBuilder &b, const SweepPlan &plan, Value head)
      : TokenSource(b, plan, head), cache(b, plan.batch.cache) {}

  void begin(Step &step, ArrayRef<LoadSectionOp> loads) const override;
  Value load(const Step &step, LoadSectionOp op) const override;
  Value hasBadBlock(const Step &step) const override;
  void warm(const Step &step, Value wanted) const override;

private:
  Page findPage(const Step &step, Value first) const;
  SmallVector<Page> findPages(const Step &step) const;
  Value findBands(const Step &step, const Section &section, const Layout &rows,
                  int64_t band) const;
  /// The fewest tokens that span whole lines of the widest access.
  int64_t countAlignedTokens() const {
    return widestAccess / std::gcd(2, cache.alignmentOf(cache.geometry.slot()));
  }
  Value offsetsInBand(const Section &section, const Layout &rows,
                      int64_t band) const;
  RowAddresses locate(const Step &step, const Section &section,
                      const Layout &rows) const;

  CacheAccess cache;
};

/// Raw tokens, or those of sparse attention. Only the latter have padding.
class SlotSource : public TokenSource {
public:
  SlotSource(KernelBuilder &b, const SweepPlan &plan, Value head, Value cache,
             Value table)
      : TokenSource(b, plan, head), cache(b, cache), table(table) {}

  Value isLive(const Step &step, const Layout &layout) const override;
  Value load(const Step &step, LoadSectionOp op) const override;
  Value hasBadBlock(const Step &step) const override;

private:
  Value findSlots(const Step &step, const Layout &rows) const;

  CacheAccess cache;
  Value table;
};

class ChunkSource : public TokenSource {
public:
  ChunkSource(KernelBuilder &b, const SweepPlan &plan, Value head)
      : TokenSource(b, plan, head) {}

  /// Dead tokens repeat the last live one, as the tensors may end there.
  Value load(const Step &step, LoadSectionOp op) const override {
    const Layout &layout = layoutOf(op);
    const Segment &segment = step.segment;
    Value tokenZero = b.sub(b.add(segment.firstRow, segment.count),
                            b.sub(segment.horizon, segment.base));
    Value row = b.iota(perRow(layout), Axis::Row);
    row = b.add(row, b.expand(b.add(tokenZero, step.token), row));
    row = b.min(row, b.expand(b.sub(b.add(tokenZero, step.end), 1), row));
    RowPart part = findPart(op);
    return b.loadHeads(op.getTensor(), row, head,
                       {part.firstChannel, part.channels}, layout,
                       op.getType().getElementType());
  }

  Value hasBadBlock(const Step &) const override {
    return b.materialize(b.getI1Type(), 0);
  }
};
} // namespace

Value TokenSource::isLive(const Step &step, const Layout &layout) const {
  Value index = b.iota(layout, Axis::Row);
  Value isBeforeEnd =
      b.less(index, b.expand(b.sub(step.end, step.token), index));
  if (!step.firstSeen)
    return isBeforeEnd;
  Value unseen = b.expand(b.saturatingSub(step.firstSeen, step.token), index);
  return b.bitAnd(isBeforeEnd, b.atMost(unseen, index));
}

Section TokenSource::findSection(const CacheGeometry &cache,
                                 LoadSectionOp op) const {
  auto [side, part] =
      plan.origin(op.getSide().value_or(Side::Key), op.getPart());
  return cache.sections(side, part)[op.getSection()];
}

/// `first` is a page's first token, or a tile of such. Pages that no query sees
/// repeat the nearest that one does, so that their table entries are never
/// followed.
Page PagedSource::findPage(const Step &step, Value first) const {
  int64_t blockSize = cache.type.getBlockSize();
  auto like = [&](Value scalar) { return b.matching(scalar, first); };
  Value tensor = plan.batch.blockTable;
  Value table = b.pointer(tensor, 4);
  Value row = b.wideMul(step.segment.sequence, b.stride(tensor, 0));
  if (first != step.token)
    first =
        b.min(first, like(b.bitAnd(b.sub(step.end, 1), -plan.pageTokens())));
  if (step.firstSeen)
    first = b.max(first, like(b.bitAnd(step.firstSeen, -plan.pageTokens())));
  Value entry = b.add(like(row), b.wideMul(b.div(first, blockSize), 4));
  Value block = isTile(first.getType())
                    ? Value(GatherOp::create(b, first.getType(), table, entry))
                    : Value(ReadOp::create(b, table, entry));
  block = b.min(block, like(b.sub(cache.blockCount(), 1)));
  return {cache.blockOffset(block), blockSize == plan.pageTokens()
                                        ? b.materialize(first.getType(), 0)
                                        : b.rem(first, blockSize)};
}

SmallVector<Page> PagedSource::findPages(const Step &step) const {
  SmallVector<Page> found;
  for (int64_t at = 0; at < plan.stepTokens; at += plan.pageTokens())
    found.push_back(
        findPage(step, at == 0 ? step.token : b.add(step.token, at)));
  return found;
}

/// Where each row's band starts. A wave looks up only its own rows' pages.
Value PagedSource::findBands(const Step &step, const Section &section,
                             const Layout &rows, int64_t band) const {
  Layout pages = rows.reducedTo(plan.stepTokens / plan.pageTokens(), 1);
  Layout bands = rows.reducedTo(plan.stepTokens / band, 1);
  Value first = b.mul(b.iota(pages, Axis::Row), plan.pageTokens());
  Page page = findPage(step, b.add(first, b.expand(step.token, pages)));
  Value inPage =
      b.rem(b.mul(b.iota(bands, Axis::Row), band), plan.pageTokens());
  Value position = b.add(b.expand(page.position, bands), inPage);
  return b.expand(b.add(b.expand(page.blockOffset, bands),
                        cache.tokenOffset(section, position)),
                  rows);
}

Value PagedSource::offsetsInBand(const Section &section, const Layout &rows,
                                 int64_t band) const {
  Value offsets =
      cache.tokenOffset(section, b.rem(b.iota(rows, Axis::Row), band));
  return b.add(offsets, b.expand(cache.headOffset(section, head), offsets));
}

RowAddresses PagedSource::locate(const Step &step, const Section &section,
                                 const Layout &rows) const {
  // Rows that differ in no lane bit share their offsets, which saves registers.
  int64_t band = 1;
  for (Bit bit : rows.lanes)
    if (bit.axis == Axis::Row)
      band = std::max<int64_t>(band, 2 << bit.position);
  band = std::clamp(band, countAlignedTokens(), plan.pageTokens());
  RowAddresses found;
  if (plan.stagesSteps() ||
      (plan.multipliesAsGroup() && spread(rows.waves, -1).row != 0)) {
    found.bases = {b.i64(0)};
    found.bandStarts = findBands(step, section, rows, band);
  } else {
    for (const Page &page : step.pages) {
      Value start =
          b.add(page.blockOffset, cache.tokenOffset(section, page.position));
      for (int64_t first = 0; first < plan.pageTokens(); first += band)
        found.bases.push_back(
            b.add(start, cache.tokenOffset(section, b.i32(first))));
    }
  }
  found.offsets = offsetsInBand(section, rows, band);
  return found;
}

void PagedSource::begin(Step &step, ArrayRef<LoadSectionOp> loads) const {
  step.pages = findPages(step);
  if (plan.schedule.getCopySlots() && !loads.empty())
    step.slots.emplace(b, cache, loads, [&](const Layout &rows) {
      return locate(step, cache.geometry.slot(), rows);
    });
}

Value PagedSource::load(const Step &step, LoadSectionOp op) const {
  const Layout &layout = layoutOf(op);
  Section section = findSection(cache.geometry, op);
  int64_t alignment = cache.alignmentOf(section);
  // Bands start aligned, so a slot is off by the same amount in every step.
  if (step.slots)
    return step.slots->read(b, op, section,
                            offsetsInBand(cache.geometry.slot(), perRow(layout),
                                          countAlignedTokens()),
                            alignment);
  RowAddresses rows = locate(step, section, perRow(layout));
  Type element = op.getType().getElementType();
  int64_t width = element.getIntOrFloatBitWidth() / 8;
  int64_t columns = section.bytes / width;
  int64_t unit = std::gcd(realignedLoadBytes, layout.columnRun() * width);
  // Where ptxas puts such a load before the codes', a step takes a tenth
  // longer.
  bool missesLinePerLane = b.target.needsScalarsLast && plan.teamWaves() == 1 &&
                           op.getSection() != 0 &&
                           cache.geometry.hasRuntimeSlotStrides();
  auto loadFrom = [&](Value start, int64_t aligned) {
    Value tile = b.load(cache.pointer, rows.bases,
                        rows.bandStarts ? b.add(start, rows.bandStarts) : start,
                        aligned, layout, element, columns);
    tile.getDefiningOp<tile::LoadOp>().setTrailing(missesLinePerLane);
    return tile;
  };
  Value offsets = rows.offsets;
  if (!needsRealigning(b.target, section) || unit < 4 ||
      columns % layout.columnRun() != 0)
    return loadFrom(offsets, alignment);

  // Each unit that is loaded holds a byte of the row's slot. Where the slot
  // goes on, both loads can share their addresses' registers.
  bool goesOn = section.offset + section.bytes < cache.geometry.slotBytes();
  Value start = b.bitAnd(offsets, -unit);
  Value below = loadFrom(start, unit);
  Value above = loadFrom(goesOn ? b.add(start, unit)
                                : b.bitAnd(b.add(offsets, unit - 1), -unit),
                         unit);
  Value shifts = b.resize(b.bitAnd(offsets, unit - 1), b.getI32Type());
  return RealignOp::create(b, below, above, shifts, unit);
}

/// Checks the entries of `tensor` from the step up to its end. Each entry is
/// for `tokens` tokens, and `toBlocks` gives the blocks that they name. The
/// lanes share the entries, which costs far less than a check in each step.
static Value findBadEntry(KernelBuilder &b, const Sweep &plan, const Step &step,
                          const CacheAccess &cache, Value tensor,
                          int64_t tokens, function_ref<Value(Value)> toBlocks) {
  Value row = b.wideMul(step.segment.sequence, b.stride(tensor, 0));
  Value first = step.firstSeen ? b.max(step.token, step.firstSeen) : step.token;
  Value last = b.div(b.sub(step.end, 1), tokens);
  bool isGroup = plan.hasProducers() || plan.multipliesAsGroup();
  int64_t atOnce = (isGroup ? checkedInGroup : checkedAlone) * b.target.lanes;
  Layout layout = Layout::rowMajor(atOnce, 1, 1, b.target.lanes);
  auto check = [&](Value start, ValueRange found) -> SmallVector<Value> {
    Value entries = b.add(b.iota(layout, Axis::Row), b.expand(start, layout));
    Value offsets = b.wideMul(b.min(entries, b.expand(last, layout)), 4);
    Value blocks = toBlocks(
        b.load(b.pointer(tensor, 4), row, offsets, 4, layout, b.getI32Type()));
    // As unsigned, a negative block lies beyond the cache too.
    Value isBad = b.atMost(b.expand(cache.blockCount(), layout), blocks);
    return {b.bitOr(found.front(), AnyOp::create(b, isBad))};
  };
  return b
      .loop(b.div(first, tokens), b.add(last, 1), atOnce,
            b.materialize(b.getI1Type(), 0), check)
      ->getResult(0);
}

Value PagedSource::hasBadBlock(const Step &step) const {
  return findBadEntry(b, plan, step, cache, plan.batch.blockTable,
                      cache.type.getBlockSize(),
                      [](Value blocks) { return blocks; });
}

Value SlotSource::hasBadBlock(const Step &step) const {
  int64_t blockSize = cache.type.getBlockSize();
  return findBadEntry(
      b, plan, step, cache, table, /*tokens=*/1, [&](Value slots) {
        if (plan.batch.isSparse())
          return b.div(b.nonNegative(slots), blockSize);
        return b.bitOr(b.div(slots, blockSize), b.bitAnd(slots, INT32_MIN));
      });
}

/// Tokens past the end repeat the last one.
Value SlotSource::findSlots(const Step &step, const Layout &rows) const {
  Value token = b.iota(rows, Axis::Row);
  auto each = [&](Value scalar) { return b.expand(scalar, token); };
  token = b.min(b.add(token, each(step.token)), each(b.sub(step.end, 1)));
  Value entry = b.wideMul(token, 4);
  entry =
      b.add(entry, each(b.wideMul(step.segment.sequence, b.stride(table, 0))));
  return GatherOp::create(b, token.getType(), b.pointer(table, 4), entry);
}

Value SlotSource::isLive(const Step &step, const Layout &layout) const {
  Value isListed = TokenSource::isLive(step, layout);
  if (!plan.batch.isSparse())
    return isListed;
  return b.bitAnd(isListed, b.atMost(findSlots(step, layout), INT32_MAX));
}

Value SlotSource::load(const Step &step, LoadSectionOp op) const {
  const Layout &layout = layoutOf(op);
  Value slot = findSlots(step, perRow(layout));
  int64_t blockSize = cache.type.getBlockSize();
  Section section = findSection(cache.geometry, op);
  Value block = b.div(slot, blockSize);
  Value offsets = cache.blockOffset(
      b.min(block, b.expand(b.sub(cache.blockCount(), 1), block)));
  offsets = b.add(offsets, cache.tokenOffset(section, b.rem(slot, blockSize)));
  Type element = op.getType().getElementType();
  return b.load(cache.pointer, cache.headOffset(section, head), offsets,
                cache.alignmentOf(section), layout, element,
                8 * section.bytes / element.getIntOrFloatBitWidth());
}

Value loadPeriods(KernelBuilder &b, const Step &step, LoadPeriodsOp op) {
  TileShape shape = shapeOf(op);
  int64_t channels = op.getTable().getType().getDimSize(1);
  int64_t alignment = b.target.unalignedAccess ? 2 : widestAccess;
  Value first = b.bitAnd(b.div(step.token, ropePeriod), -shape.rows);
  Value last = b.sub(b.div(b.sub(step.end, 1), ropePeriod), first);
  Value later = b.iota(perRow(shape), Axis::Row);
  later = b.min(later, b.expand(last, later));
  int64_t rowBytes = 2 * channels;
  return b.load(b.pointer(op.getTable(), alignment), b.wideMul(first, rowBytes),
                b.toI64(b.mul(later, rowBytes)), alignment, shape,
                b.getF16Type(), channels);
}

/// A worker's heads share a page's bytes equally, whoever will read them. The
/// ranges are those of a dense block, which is the least that a block spans.
void PagedSource::warm(const Step &step, Value wanted) const {
  int64_t tokenStride = cache.geometry.sections(Side::Value)[0].tokenStride;
  int64_t bytes = plan.pageTokens() == cache.type.getBlockSize()
                      ? cache.geometry.blockBytes()
                      : plan.pageTokens() * tokenStride;
  int64_t share = llvm::alignTo(
      llvm::divideCeil(bytes, cache.type.getKvHeads()), widestAccess);
  Value own = b.min(b.mul(b.toI64(head), share), bytes - share);
  auto warmPage = [&](const Page &page, Value isWanted) {
    Value start =
        b.add(page.blockOffset, b.wideMul(page.position, tokenStride));
    WarmOp::create(b, cache.pointer, b.add(start, own), isWanted, share);
  };
  if (!plan.hasProducers() && !plan.multipliesAsGroup()) {
    for (const Page &page : findPages(step))
      warmPage(page, wanted);
    return;
  }
  int64_t waves = plan.hasProducers() ? groupWaves : plan.teamWaves();
  Value ofWave = b.mul(b.rem(WaveIdOp::create(b), waves), plan.pageTokens());
  for (int64_t first = 0; first < plan.stepTokens;
       first += waves * plan.pageTokens()) {
    Value at = b.add(ofWave, first);
    warmPage(findPage(step, b.add(step.token, at)),
             b.bitAnd(wanted, b.less(at, plan.stepTokens)));
  }
}

std::unique_ptr<TokenSource>
TokenSource::create(KernelBuilder &b, const SweepPlan &plan, Value kvHead) {
  if (plan.kind == SweepKind::Chunk)
    return std::make_unique<ChunkSource>(b, plan, kvHead);
  const Batch &batch = plan.batch;
  if (plan.kind == SweepKind::Raw)
    return std::make_unique<SlotSource>(b, plan, kvHead, batch.rawCache,
                                        batch.rawSlots);
  if (batch.isSparse())
    return std::make_unique<SlotSource>(b, plan, kvHead, batch.cache,
                                        batch.blockTable);
  return std::make_unique<PagedSource>(b, plan, kvHead);
}

} // namespace mlir::kvq::wg
