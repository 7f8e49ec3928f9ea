// Between 3-bit codes in two planes, and words of eight nibbles. A byte of the
// low plane has two bits of four codes, and one of the high plane a bit of
// eight.

#ifndef KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_BITPLANES_H
#define KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_BITPLANES_H

#include "kvq/Dialect/Tile/IR/TileBuilder.h"

namespace mlir::kvq::tile {

Value joinPlanes(TileBuilder &b, Value low, Value high);
/// The low plane, and the high one.
std::pair<Value, Value> splitIntoPlanes(TileBuilder &b, Value nibbles);

} // namespace mlir::kvq::tile

#endif // KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_BITPLANES_H
