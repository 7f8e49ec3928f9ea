// Where an entry's derived tensors lie, once its kernels' needs are known.

#ifndef KVQ_LIB_TARGET_GPU_PLACEMENT_H
#define KVQ_LIB_TARGET_GPU_PLACEMENT_H

#include "kvq/Bundle/Manifest.h"
#include "mlir/IR/Location.h"

namespace mlir::kvq {

/// Passes each view's alignment on to its base, and refuses a view of a dense
/// base that no launch could be given.
LogicalResult checkViews(Location loc, ::kvq::bundle::Entry &entry);

/// Lays them after the kernels' own scratch.
void placeTemporaries(::kvq::bundle::Entry &entry);

} // namespace mlir::kvq

#endif // KVQ_LIB_TARGET_GPU_PLACEMENT_H
