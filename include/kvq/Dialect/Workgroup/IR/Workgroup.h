// The internal workgroup dialect.

#ifndef KVQ_DIALECT_WORKGROUP_IR_WORKGROUP_H
#define KVQ_DIALECT_WORKGROUP_IR_WORKGROUP_H

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/Tile/IR/Tile.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/IR/SymbolTable.h"

namespace mlir::kvq::wg {
// This level's tiles, and the arithmetic on them, are the tile dialect's.
using namespace tile;
} // namespace mlir::kvq::wg

#include "kvq/Dialect/Workgroup/IR/WorkgroupDialect.h.inc"
#include "kvq/Dialect/Workgroup/IR/WorkgroupEnums.h.inc"

#define GET_ATTRDEF_CLASSES
#include "kvq/Dialect/Workgroup/IR/WorkgroupAttrs.h.inc"

#define GET_TYPEDEF_CLASSES
#include "kvq/Dialect/Workgroup/IR/WorkgroupTypes.h.inc"

#define GET_OP_CLASSES
#include "kvq/Dialect/Workgroup/IR/WorkgroupOps.h.inc"

namespace mlir::kvq::wg {

/// The op that lists `rows`: its producer, or the `for_each_row_tile`.
Operation *findLister(Value rows);
/// The op that loaded a step's codes. Null for other codes.
LoadCodesOp findLoad(Value codes);

/// The part of `op`'s rows that an access to codes or to a section names.
/// A raw chunk is cut as its cache is.
RowPart findPart(Operation *op, Value tensor, std::optional<Side> side,
                 size_t part);
template <typename Access>
RowPart findPart(Access op) {
  return findPart(op, op.getTensor(), op.getSide(), op.getPart());
}

/// Refuses an op that `pass`, which comes earlier, would have expanded.
template <typename... Ops>
LogicalResult expectNone(KernelOp kernel, StringRef pass) {
  auto check = [&](Operation *op) -> WalkResult {
    if (isa<Ops...>(op))
      return op->emitOpError() << "expected --" << pass << " to have run";
    return WalkResult::advance();
  };
  return failure(kernel.walk(check).wasInterrupted());
}

/// Refuses a kernel that still has an op on codes or on a softmax.
LogicalResult expectExpanded(KernelOp kernel);
/// False for a kernel's tensors, which may have two dimensions too.
bool isTileOfKernel(Value value);

/// These check what every kernel needs of quantized rows, and of a cache.
LogicalResult checkEncoding(Operation *op, EncodingAttrInterface encoding,
                            int64_t channels);
LogicalResult checkParts(Operation *op, CacheType cache);
/// The same, and what a GPU needs of the blocks.
LogicalResult checkCache(Operation *op, CacheType cache);
/// The same, and what its attention needs to read them by a block table.
LogicalResult checkPages(Operation *op, CacheType cache);

} // namespace mlir::kvq::wg

#endif // KVQ_DIALECT_WORKGROUP_IR_WORKGROUP_H
