// Builds tile ops, working out their types.

#ifndef KVQ_DIALECT_TILE_IR_TILEBUILDER_H
#define KVQ_DIALECT_TILE_IR_TILEBUILDER_H

#include "kvq/Dialect/Tile/IR/Tile.h"
#include "kvq/Support/ArithBuilder.h"

namespace mlir::kvq::tile {

/// One element for each row of a tile, or for each column.
Layout perRow(const Layout &layout);
Layout perColumn(const Layout &layout);
TileShape perRow(const TileShape &shape);
TileShape perColumn(const TileShape &shape);

/// Its tiles have layouts if those that it is given do.
class TileBuilder : public ArithBuilder {
public:
  using ArithBuilder::ArithBuilder;

  Value fill(const TileShape &shape, double value);
  Value iota(const TileShape &shape, Axis axis);
  /// Whether each run of columns lies below `count`. The runs are as long as
  /// can be, since CDNA has registers for few masks.
  Value isColumnBelow(const TileShape &shape, int64_t count);
  Value transpose(Value tile);
  Value convert(Value tile, const TileShape &shape);
  /// Repeats a scalar or a smaller tile, moving it between lanes if need be.
  Value expand(Value small, const TileShape &shape);
  Value expand(Value small, Value like) { return expand(small, shapeOf(like)); }
  /// `expand`, which makes a constant tile of a constant from anywhere.
  Value spread(Value small, const TileShape &shape);
  /// What `scalarOp`, of a region, computes for tiles of one shape.
  Value applyToTiles(Operation &scalarOp, ValueRange tiles);
  /// `scalar`, repeated to the shape of `other` if that is a tile.
  Value matching(Value scalar, Value other);
  Value reduce(Combiner combiner, Value tile, int64_t rows, int64_t columns);
  Value reduceRows(Combiner combiner, Value tile);
  Value reduceColumns(Combiner combiner, Value tile);
  /// Combines a whole i32 tile into a scalar.
  Value reduceAll(Combiner combiner, Value tile);
  Value total(Value tile) { return reduceAll(Combiner::Sum, tile); }
  /// The first row of a column that is true, or the number of rows if none is.
  Value findFirst(Value column);
  /// Tells the runtime, if `condition` holds.
  void reportIf(Value condition, Fault fault, function_ref<Value()> index);

  Value load(Value pointer, ValueRange bases, Value offsets, int64_t alignment,
             const TileShape &shape, Type element, int64_t columns = 0,
             IntegerAttr swap = {});
  /// Zero `columns`, here and in `load`, stands for all of the tile's.
  void store(Value tile, Value pointer, Value offsets, Value mask,
             int64_t alignment, int64_t columns = 0,
             ArrayRef<int32_t> columnBits = {});

  /// With `items` runs laid end to end, the run that holds `position` and the
  /// length of those before it. `lengthsFrom(i)` gives the lengths from run i
  /// on, one in each of `lanes` lanes, and zeros past the last.
  std::pair<Value, Value> locate(Value position, Value items, int64_t lanes,
                                 function_ref<Value(Value)> lengthsFrom);
};

} // namespace mlir::kvq::tile

#endif // KVQ_DIALECT_TILE_IR_TILEBUILDER_H
