// Keeps diagnostics located.

#ifndef KVQ_SUPPORT_LOCATIONS_H
#define KVQ_SUPPORT_LOCATIONS_H

#include "mlir/IR/Operation.h"

namespace mlir::kvq {

/// Folding hoists constants and erases their locations. This gives each that of
/// a user, so that an error about it still points into the program.
inline void locateConstants(Operation *root) {
  root->walk([](Operation *op) {
    if (isa<UnknownLoc>(op->getLoc()) && !op->use_empty())
      op->setLoc(op->user_begin()->getLoc());
  });
}

} // namespace mlir::kvq

#endif // KVQ_SUPPORT_LOCATIONS_H
