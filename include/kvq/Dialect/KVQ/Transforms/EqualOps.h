// Which graph-level ops can run the same code.

#ifndef KVQ_DIALECT_KVQ_TRANSFORMS_EQUALOPS_H
#define KVQ_DIALECT_KVQ_TRANSFORMS_EQUALOPS_H

#include "mlir/IR/Operation.h"

namespace mlir::kvq {

using OpGroup = SmallVector<Operation *>;

/// True for a kvq op that is neither a view nor a part of another.
bool needsCode(Operation *op);

/// What the code of `op` reads: its operands, with the input of a fused
/// kvq.map_rows in place of its result, and then the captures of those.
SmallVector<Value> listInputs(Operation *op);

/// Groups the ops of one module that differ only in their operands' values, in
/// their locations and in other dialects' attributes. The order is kept.
SmallVector<OpGroup> groupEqualOps(ArrayRef<Operation *> ops);

} // namespace mlir::kvq

#endif // KVQ_DIALECT_KVQ_TRANSFORMS_EQUALOPS_H
