// The passes within the tile level.

#ifndef KVQ_DIALECT_TILE_TRANSFORMS_PASSES_H
#define KVQ_DIALECT_TILE_TRANSFORMS_PASSES_H

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Pass/Pass.h"

namespace mlir::kvq::tile {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kvq/Dialect/Tile/Transforms/Passes.h.inc"

} // namespace mlir::kvq::tile

#endif // KVQ_DIALECT_TILE_TRANSFORMS_PASSES_H
