#include "SlotCopy.h"

#include "kvq/Dialect/Workgroup/IR/Packing.h"

namespace mlir::kvq::wg {

/// A wave copies every row that it reads. So the waves share out only the last
/// bits of the row, and only those that all loads agree on.
static Layout findCopiedRows(ArrayRef<LoadSectionOp> loads,
                             const Target &target) {
  // Fewer would ask for more sectors twice, and more would leave lanes idle.
  constexpr int64_t linesAtOnce = 8;
  const Layout &first = layoutOf(loads.front()->getResult(0));
  int64_t rows = first.extent(Axis::Row);
  Bits waves(first.waves.size());
  while (rows * linesAtOnce > target.lanes) {
    Bit last = rowBit(llvm::Log2_64(rows / 2));
    auto placeIn = [&](LoadSectionOp load) -> int64_t {
      const Bits &bits = layoutOf(load).waves;
      return llvm::is_contained(bits, last)
                 ? llvm::find(bits, last) - bits.begin()
                 : -1;
    };
    if (placeIn(loads.front()) < 0 ||
        !llvm::all_equal(llvm::map_range(loads, placeIn)))
      break;
    waves[placeIn(loads.front())] = last;
    rows /= 2;
  }
  while (!waves.empty() && waves.back().axis == Axis::None)
    waves.pop_back();
  Layout layout = perRow(Layout::rowMajor(rows, linesAtOnce, 1, target.lanes));
  layout.waves = waves;
  return layout;
}

static Value shiftsOf(KernelBuilder &b, Value offsets) {
  return b.bitAnd(b.resize(offsets, b.getI32Type()), widestAccess - 1);
}

SlotCopy::SlotCopy(KernelBuilder &b, const CacheAccess &cache,
                   ArrayRef<LoadSectionOp> loads,
                   function_ref<RowAddresses(const Layout &)> locate)
    : pitch(findCopyPitch(cache.geometry.slot())) {
  Layout rows = findCopiedRows(loads, b.target);
  int64_t ofWave =
      spread(rows.lanes, -1).row + spread(rows.registers, -1).row + 1;
  buffer = LdsAllocOp::create(
      b, LdsType::get(b.getContext(), 1, ofWave * pitch, b.getI8Type(), {},
                      /*perWave=*/true, /*swizzled=*/false));
  auto [bases, bandStarts, offsets] = locate(rows);
  Value lines = b.bitAnd(offsets, -widestAccess);
  CopyRowsOp::create(
      b, cache.pointer, bases, bandStarts ? b.add(lines, bandStarts) : lines,
      shiftsOf(b, offsets), buffer, cache.geometry.slot().bytes, pitch);
  AwaitCopiesOp::create(b);
}

Value SlotCopy::read(KernelBuilder &b, LoadSectionOp op, const Section &section,
                     Value offsets, int64_t alignment) const {
  int64_t columns = 8 * section.bytes / op.getType().getElementTypeBitWidth();
  return ReadRowsOp::create(
      b, op.getType(), buffer, b.add(shiftsOf(b, offsets), section.offset),
      pitch, alignment,
      columns < shapeOf(op).columns ? b.getI64IntegerAttr(columns) : nullptr);
}

} // namespace mlir::kvq::wg
