// Copies the part of a program that some of its ops need.

#ifndef KVQ_LIB_DIALECT_TILE_TRANSFORMS_SLICE_H
#define KVQ_LIB_DIALECT_TILE_TRANSFORMS_SLICE_H

#include "mlir/IR/Builders.h"

namespace mlir::kvq::tile {

/// Whether `op` does more than give results, and not just through its regions.
bool hasOwnEffect(Operation *op);

/// Clones `top` with the ops in it that are wanted, and those that compute
/// their operands. Loops and branches lose the results that nothing then needs.
void cloneSlice(OpBuilder &b, Operation *top,
                function_ref<bool(Operation *)> isWanted);

} // namespace mlir::kvq::tile

#endif // KVQ_LIB_DIALECT_TILE_TRANSFORMS_SLICE_H
