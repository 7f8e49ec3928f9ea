// Builds the workgroup-level kernels of a graph op.

#ifndef KVQ_LIB_CONVERSION_KVQTOWORKGROUP_KERNELOUTLINER_H
#define KVQ_LIB_CONVERSION_KVQTOWORKGROUP_KERNELOUTLINER_H

#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::wg {

/// Checks that any kernels already in `top` are for this chip.
LogicalResult checkChip(ModuleOp top, const Target &target);

/// A kernel names its tensors by their roles in the op, so it serves any op
/// that is equal, in any function.
class KernelOutliner : public TileBuilder {
public:
  /// Adds an empty kernel to `kernels`, and appends its name to the op's.
  KernelOutliner(Operation *op, StringRef purpose, SymbolTable &kernels);

  bool isForGpu() { return isa<gpu::GPUModuleOp>(kernel->getParentOp()); }
  /// The kernel's argument for an operand or result of the op. Null for null.
  Value tensor(Value ofOp);

  /// These take a tensor of the op, and the channels of `part`. With `swap`,
  /// runs of that many channels change places in pairs.
  Value loadRows(Value ofOp, Value rows, const RowPart &part, int64_t swap = 0);
  void storeRows(Value tile, Value ofOp, Value rows, const RowPart &part,
                 bool saturate = false);
  /// A column with each row's head, or else its token.
  Value indexOf(Value rows, bool isHead);
  LookUpOp lookUp(Value ofOp, ValueRange indices);
  /// A format's scale or mean for each element of `tile`.
  Value loadParameter(Value ofOp, Value rows, const RowPart &part, Value tile);
  /// A learned codebook's centroids, a column each. `ofOp` may be null.
  SmallVector<Value> loadCentroids(Value ofOp, Value rows);
  /// Multiplies by each head's matrix, unless `ofOp` is null.
  Value transform(Value tile, Value ofOp, Value rows, bool inverse);
  /// Zeroes the columns from `channels` on.
  Value clearPadding(Value tile, int64_t channels);
  /// Does nothing for a part with no rotation.
  Value rotate(Value tile, const RowPart &part, bool inverse, bool exact);
  Value loadCodes(Value ofOp, Value rows, const RowPart &part,
                  std::optional<Side> side = {}, size_t index = 0,
                  ValueRange centroids = {});
  void storeCodes(Value codes, Value ofOp, Value rows,
                  std::optional<Side> side = {}, size_t index = 0);
  CodesType codesOf(Value rows, const RowPart &part);

private:
  SideAttr getSideAttr(std::optional<Side> side);

  Operation *op;
  KernelOp kernel;
  DenseMap<Value, Value> arguments;
};

/// The channels of `part` of the result of `op`, as `loadRows` gives them.
Value mapRows(KernelOutliner &b, MapRowsOp op, Value rows, const RowPart &part,
              int64_t swap = 0);

void outlineSweep(PagedAttentionOp op, const Sweep &sweep,
                  SymbolTable &kernels);
/// What any kernel needs of an op that treats each row on its own.
LogicalResult checkRows(Operation *op);
/// These check the op, and add its kernels to `kernels`. The cpu has no
/// `target`.
LogicalResult outlineAttention(PagedAttentionOp op, SymbolTable &kernels);
LogicalResult outlineRows(Operation *op, const Target *target,
                          SymbolTable &kernels);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_KVQTOWORKGROUP_KERNELOUTLINER_H
