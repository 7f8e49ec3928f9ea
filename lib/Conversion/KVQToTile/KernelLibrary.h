// Where a pass keeps the kernels that it builds, each only once.
//
// A kernel names its tensors by their roles in the op, so it serves any op that
// is equal, in any function.

#ifndef KVQ_LIB_CONVERSION_KVQTOTILE_KERNELLIBRARY_H
#define KVQ_LIB_CONVERSION_KVQTOTILE_KERNELLIBRARY_H

#include "kvq/Dialect/Tile/IR/Tile.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/IR/BuiltinOps.h"

#include <map>

namespace mlir::kvq::tile {

class KernelLibrary;

/// A graph op on its way to kernels.
struct KernelSource {
  /// The role of one of the op's operands or results.
  StringRef nameOf(Value tensor) const;
  /// ceil((base + factor * the first extent of `tensor`) / divisor)
  CountAttr count(int64_t base, int64_t factor, Value tensor,
                  int64_t divisor = 1) const;

  Operation *op;
  const Target *target;
  KernelLibrary *library;
  gpu::GPUModuleOp module;
};

class KernelLibrary {
public:
  using Build = function_ref<LogicalResult(Operation *, KernelLibrary &)>;

  /// Checks that the caller supplies all of each op's tensors. Then calls
  /// `build` for the first of each set of equal ops, and gives the others its
  /// kernels.
  static LogicalResult buildAll(ArrayRef<Operation *> ops, Build build);

  FailureOr<KernelSource> getSource(Operation *op, const Target &target);

  /// Takes a finished kernel, and appends it to those of the source's op. Ops
  /// that differ may still have a kernel in common, such as their merge.
  void add(const KernelSource &source, gpu::GPUFuncOp kernel);

private:
  SymbolTableCollection symbols;
  std::multimap<size_t, gpu::GPUFuncOp> kernelsByHash;
};

/// Checks that any kernels already in `top` are for this chip.
LogicalResult checkChip(ModuleOp top, const Target &target);

} // namespace mlir::kvq::tile

#endif // KVQ_LIB_CONVERSION_KVQTOTILE_KERNELLIBRARY_H
