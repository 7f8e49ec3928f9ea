// How a lane reaches its part of a tile whose rows are each contiguous.

#ifndef KVQ_LIB_CONVERSION_TILETOLANE_RUNS_H
#define KVQ_LIB_CONVERSION_TILETOLANE_RUNS_H

#include "LaneBuilder.h"

namespace mlir::kvq::tile {

/// The widest accesses that cover a lane's part of a tile.
struct Runs {
  Runs(LaneBuilder &b, Type tile, int64_t alignment,
       std::optional<uint64_t> columns, ArrayRef<int32_t> columnBits = {});

  int64_t registerOf(int64_t row, int64_t column) const {
    return layout.registerOf({row, column});
  }
  /// Whether this lane's run lies within the row. Null if every lane's does.
  Value exists(LaneBuilder &b, int64_t column) const;
  /// `bytes`, the run's distance from the lane's first. A lane beyond the row's
  /// end gets that of the row's first run instead.
  Value keepInRow(LaneBuilder &b, int64_t column, Value bytes) const;
  /// Columns that no run covers are zero.
  SmallVector<Pick> startPicks(LaneBuilder &b) const;

  /// Its columns are places in memory.
  Layout layout;
  Type element;
  int64_t width;
  /// The columns that a row has; zero for all.
  int64_t end;
  int64_t length = 1;
  /// The first column of each run, by row, for lane 0.
  std::map<int64_t, SmallVector<int64_t>> starts;
  Value laneColumn;
  Value laneBytes;
};

/// The element of a tile of one column. `perRow` is the lane's part of `tile`.
Value ofRow(LaneBuilder &b, Value perRow, Value tile, int64_t row);
/// The base of `row`'s band, where some of the row's bits come from the lane.
Value baseOfRow(LaneBuilder &b, ValueRange bases, const Layout &layout,
                int64_t rows, int64_t row);

} // namespace mlir::kvq::tile

#endif // KVQ_LIB_CONVERSION_TILETOLANE_RUNS_H
