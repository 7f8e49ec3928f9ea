// The addresses of a kernel on rows. Each wave takes a few whole rows, and
// needs no other wave.

#include "CacheAccess.h"
#include "kvq/Dialect/Workgroup/Transforms/Layouts.h"

#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq::wg {

static constexpr int64_t wavesPerWorkgroup = 2;

namespace {
/// Past the last row these repeat it, so that any may be loaded.
struct Rows {
  Value token, head, exists;
};

/// The slot of each row's token.
struct Slots {
  Value block, position;
  /// Neither holds for a negative slot, which is padding.
  Value isInCache, isPastCache;
};

/// Where memory holds one section of quantized rows.
struct Place {
  Value pointer;
  /// In bytes, for each row.
  Value offsets;
  int64_t alignment, bytes;
};

class RowTileExpander {
public:
  RowTileExpander(KernelBuilder &b, ForEachRowTileOp loop)
      : b(b), loop(loop), count(loop.getRows().getType().getCount()),
        heads(loop.getHeadsAttr().getInt()),
        keepsToOneHead(
            loop.walk([](TransformRowsOp) { return WalkResult::interrupt(); })
                .wasInterrupted()) {}

  void run();

private:
  /// These are for the lanes that hold the rows of a tile.
  Rows findRows(const Layout &tile);
  Slots findSlots(Value rows, const Layout &tile);
  template <typename Access>
  Place findPlace(Access op, const Layout &tile, Value block);

  Value load(LoadSectionOp op);
  void store(StoreSectionOp op);
  void report(ReportSlotsOp op);
  void expand(Operation *op);

  KernelBuilder &b;
  ForEachRowTileOp loop;
  int64_t count, heads;
  /// The rows of a matrix product must all have the same matrix.
  bool keepsToOneHead;
  DenseMap<std::pair<Value, Type>, Slots> knownSlots;
};
} // namespace

Rows RowTileExpander::findRows(const Layout &tile) {
  Layout column = perRow(tile);
  Value wave = WaveIdOp::create(b);
  if (keepsToOneHead) {
    Value first = b.expand(b.mul(b.div(wave, heads), count), column);
    Value token = b.add(b.iota(column, Axis::Row), first);
    Value last = b.expand(b.sub(b.extent(loop.getTokens(), 0), 1), column);
    return {b.min(token, last), b.expand(b.rem(wave, heads), column),
            b.atMost(token, last)};
  }
  Value first = b.mul(wave, count);
  Value row = b.iota(column, Axis::Row);
  row = b.add(row, b.expand(first, column));
  Value lastRow =
      b.expand(b.sub(b.mul(b.extent(loop.getTokens(), 0), heads), 1), column);
  Value exists = b.atMost(row, lastRow);
  row = b.min(row, lastRow);
  return {b.div(row, heads), b.rem(row, heads), exists};
}

/// They are loaded once, before any store that a second load would wait for.
Slots RowTileExpander::findSlots(Value rows, const Layout &tile) {
  Slots &slots = knownSlots[{rows, tileType(perRow(tile), b.getI1Type())}];
  if (slots.block)
    return slots;
  auto op = rows.getDefiningOp<SlotsOp>();
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPoint(op);
  CacheAccess cache(b, op.getCache());
  int64_t blockSize = cache.type.getBlockSize();
  Value start = b.pointer(op.getMapping(), sizeof(int64_t));
  Value offsets = b.wideMul(findRows(tile).token, sizeof(int64_t));
  Value slot = b.load(start, b.i64(0), offsets, sizeof(int64_t), perRow(tile),
                      b.getI64Type());
  // As unsigned, a negative slot lies beyond the cache too.
  Value isInCache =
      b.less(slot, b.expand(b.wideMul(cache.blockCount(), blockSize), slot));
  Value isOutside = b.isNot(isInCache);
  slots = {.block = b.resize(b.div(slot, blockSize), b.getI32Type()),
           .position = b.resize(b.rem(slot, blockSize), b.getI32Type()),
           .isInCache = isInCache,
           .isPastCache = b.bitAnd(isOutside, b.atMost(slot, INT64_MAX))};
  return slots;
}

/// `block` is null unless the op's tensor is a cache.
template <typename Access>
Place RowTileExpander::findPlace(Access op, const Layout &tile, Value block) {
  Value tensor = op.getTensor();
  Rows rows = findRows(tile);
  if (block) {
    CacheAccess cache(b, tensor);
    Section section = cache.geometry.sections(op.getSide().value_or(Side::Key),
                                              op.getPart())[op.getSection()];
    Value position = findSlots(op.getRows(), tile).position;
    Value offsets = cache.blockOffset(block);
    offsets = b.add(offsets, cache.tokenOffset(section, position));
    offsets = b.add(offsets, cache.headOffset(section, rows.head));
    return {cache.pointer, offsets, cache.alignmentOf(section), section.bytes};
  }
  RowPart part = findPart(op);
  SmallVector<int64_t> bytes = getSectionBytes(part.encoding, part.channels);
  int64_t first = llvm::sum_of(ArrayRef(bytes).take_front(op.getSection()));
  int64_t alignment = b.rowAlignment(tensor);
  return {b.pointer(tensor, alignment),
          b.add(b.offsetOf(tensor, rows.token, rows.head), first),
          std::gcd(alignment, first), bytes[op.getSection()]};
}

static int64_t columnsIn(const Place &place, Value tile) {
  return 8 * place.bytes / getElementTypeOrSelf(tile).getIntOrFloatBitWidth();
}

Value RowTileExpander::load(LoadSectionOp op) {
  const Layout &layout = layoutOf(op);
  auto loadFrom = [&](Value block) -> SmallVector<Value> {
    Place place = findPlace(op, layout, block);
    return {b.load(place.pointer, b.i64(0), place.offsets, place.alignment,
                   layout, op.getType().getElementType(),
                   columnsIn(place, op))};
  };
  if (!isa<CacheType>(op.getTensor().getType()))
    return loadFrom({}).front();
  // A row outside the cache reads the first block. The cache has one if some
  // other row is inside.
  Slots slots = findSlots(op.getRows(), layout);
  Value zeros = b.materialize(op.getType(), 0);
  Value block = b.select(slots.isInCache, slots.block, 0);
  return b
      .changeIf(AnyOp::create(b, slots.isInCache), zeros,
                [&] { return loadFrom(block); })
      .front();
}

void RowTileExpander::store(StoreSectionOp op) {
  const Layout &layout = layoutOf(op.getValue());
  Value mask = findRows(layout).exists;
  Value block;
  if (isa<CacheType>(op.getTensor().getType())) {
    Slots slots = findSlots(op.getRows(), layout);
    mask = b.bitAnd(mask, slots.isInCache);
    block = slots.block;
  }
  Place place = findPlace(op, layout, block);
  b.store(op.getValue(), place.pointer, place.offsets, mask, place.alignment,
          columnsIn(place, op.getValue()));
}

void RowTileExpander::report(ReportSlotsOp op) {
  Layout layout = rowsAcrossLanes(count, 1, b.target);
  Value isPast = findSlots(op.getRows(), layout).isPastCache;
  b.reportIf(AnyOp::create(b, isPast),
             op.getUnwritten() ? Fault::Store : Fault::Load, [&] {
               return b.reduceAll(Combiner::Max,
                                  b.select(isPast, findRows(layout).token, 0));
             });
}

void RowTileExpander::expand(Operation *op) {
  b.setInsertionPoint(op);
  b.setLoc(op->getLoc());
  TypeSwitch<Operation *>(op)
      .Case([&](LoadRowsOp access) {
        Rows rows = findRows(layoutOf(access));
        access.replaceAllUsesWith(b.loadRows(access, rows.token, rows.head));
      })
      .Case([&](StoreRowsOp access) {
        Rows rows = findRows(layoutOf(access.getValue()));
        b.storeRows(access, rows.token, rows.head, rows.exists);
      })
      .Case([&](LoadParameterOp access) {
        access.replaceAllUsesWith(
            b.loadParameter(access, findRows(layoutOf(access)).head, heads));
      })
      .Case([&](TransformRowsOp transform) {
        transform.replaceAllUsesWith(
            b.transform(transform, b.rem(WaveIdOp::create(b), heads), heads));
      })
      .Case([&](RowIndexOp index) {
        Rows rows = findRows(layoutOf(index).transposed());
        index.replaceAllUsesWith(
            b.transpose(index.getHead() ? rows.head : rows.token));
      })
      .Case([&](LookUpOp found) { b.lookUp(found); })
      .Case([&](HasRowsOp check) { b.checkRows(check); })
      .Case([&](LoadSectionOp access) {
        access.replaceAllUsesWith(load(access));
      })
      .Case([&](StoreSectionOp access) { store(access); })
      .Case([&](LiveOp live) {
        live.replaceAllUsesWith(
            findSlots(live.getRows(), layoutOf(live)).isInCache);
      })
      .Case([&](PastCacheOp past) {
        past.replaceAllUsesWith(
            findSlots(past.getRows(), layoutOf(past)).isPastCache);
      })
      .Case([&](ReportSlotsOp slots) { report(slots); });
}

void RowTileExpander::run() {
  b.setGrid(wavesPerWorkgroup,
            countOf(keepsToOneHead ? (count - 1) * heads : 0, heads,
                    loop.getTokens(), count * wavesPerWorkgroup));
  loop.getBody()->walk([&](Operation *op) { expand(op); });
  b.setInsertionPoint(loop);
  b.take(loop.getBody());
}

void expandGrid(KernelBuilder &b, ForEachRowTileOp op) {
  RowTileExpander(b, op).run();
}

} // namespace mlir::kvq::wg
