// Each op checks its tiles' shapes, and their layouts once they have them.

#ifndef KVQ_LIB_DIALECT_TILE_IR_SHAPECHECKS_H
#define KVQ_LIB_DIALECT_TILE_IR_SHAPECHECKS_H

#include "kvq/Dialect/Tile/IR/Tile.h"

namespace mlir::kvq::tile {

LogicalResult expectShape(Operation *op, StringRef what, Value tile,
                          const TileShape &expected);

/// Checks that each lane holds the elements of `small` that stand for its
/// elements of `large`. The order of the registers is free.
LogicalResult expectReduced(Operation *op, StringRef what, Value small,
                            const TileShape &large, int64_t rows,
                            int64_t columns);
LogicalResult expectReduced(Operation *op, StringRef what, Value small,
                            Value large);
LogicalResult expectOnePerRow(Operation *op, StringRef what, Value perRow,
                              Value tile);

/// For an op that only the passes after --kvq-assign-layouts make.
LogicalResult expectLayout(Operation *op, Value tile);

} // namespace mlir::kvq::tile

#endif // KVQ_LIB_DIALECT_TILE_IR_SHAPECHECKS_H
