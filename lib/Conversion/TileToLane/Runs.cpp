#include "Runs.h"

#include <bit>
#include <numeric>

namespace mlir::kvq::tile {

Runs::Runs(LaneBuilder &b, Type tile, int64_t alignment,
           std::optional<uint64_t> columns, ArrayRef<int32_t> columnBits)
    : layout(layoutOf(tile).renamed([&](Bit bit) {
        bool moves = bit.axis == Axis::Column && !columnBits.empty();
        return moves ? columnBit(columnBits[bit.position]) : bit;
      })),
      element(getElementTypeOrSelf(tile)), width(byteWidth(element)),
      end(columns.value_or(0)),
      laneColumn(b.laneCoordinate(layout, Axis::Column)) {
  // The back end splits a run of three-byte packets as its alignment needs.
  int64_t limit = b.kernel.target.unalignedAccess || width == 3
                      ? widestAccess
                      : std::min(widestAccess, alignment);
  length = std::gcd(std::clamp<int64_t>(std::bit_floor<uint64_t>(limit / width),
                                        1, layout.columnRun()),
                    end);
  for (int64_t reg : llvm::seq(layout.registerCount()))
    if (Coordinate at = layout.coordinateOf(reg);
        at.column % length == 0 && (end == 0 || at.column < end))
      starts[at.row].push_back(at.column);
  laneBytes = b.toI64(b.mul(laneColumn, width));
}

Value Runs::exists(LaneBuilder &b, int64_t column) const {
  if (end == 0 || column + spread(layout.threads(), -1).column < end)
    return {};
  return b.less(laneColumn, end - column);
}

Value Runs::keepInRow(LaneBuilder &b, int64_t column, Value bytes) const {
  Value isWithin = exists(b, column);
  if (!isWithin)
    return bytes;
  // In order, or kvq_tile.realign would bring in a neighbour's bytes.
  int64_t inRun = column % std::gcd(layout.columnRun(), end);
  return b.select(isWithin, bytes,
                  b.add(b.mul(laneColumn, -width), inRun * width));
}

SmallVector<Pick> Runs::startPicks(LaneBuilder &b) const {
  Pick zero{end != 0 ? b.materialize(laneType(1, element), 0) : Value()};
  return SmallVector<Pick>(layout.registerCount(), zero);
}

Value ofRow(LaneBuilder &b, Value perRow, Value tile, int64_t row) {
  return b.extract(perRow, layoutOf(tile).registerOf({row, 0}));
}

Value baseOfRow(LaneBuilder &b, ValueRange bases, const Layout &layout,
                int64_t rows, int64_t row) {
  if (bases.size() == 1)
    return bases.front();
  int64_t half = rows / 2;
  ValueRange low = bases.take_front(bases.size() / 2);
  ValueRange high = bases.drop_front(bases.size() / 2);
  if (layout.inRegisters(rowBit(llvm::Log2_64(half))))
    return baseOfRow(b, (row & half) != 0 ? high : low, layout, half, row);
  Value isLow = b.equal(b.bitAnd(b.laneCoordinate(layout, Axis::Row), half), 0);
  Value lowBase = baseOfRow(b, low, layout, half, row);
  return b.select(isLow, lowBase, baseOfRow(b, high, layout, half, row));
}

} // namespace mlir::kvq::tile
