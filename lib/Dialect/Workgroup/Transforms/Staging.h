// Putting a tile in LDS, in an order that suits those who read it.

#ifndef KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_STAGING_H
#define KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_STAGING_H

#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Workgroup/IR/Workgroup.h"

namespace mlir::kvq::wg {

/// Returns a new buffer of `type` that holds `tile`.
Value store(TileBuilder &b, Value tile, LdsType type);

/// The same, where the buffer will be read as `reader`.
Value stage(TileBuilder &b, Value tile, const Layout &reader, int64_t columns,
            bool perWave);

/// A wave's own buffer, from which `reader` reads runs of columns.
Value stageRows(TileBuilder &b, Value tile, const Layout &reader);

/// The buffer through which `op` moves its source between waves.
Value stageForWaves(TileBuilder &b, ConvertLayoutOp op);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_STAGING_H
