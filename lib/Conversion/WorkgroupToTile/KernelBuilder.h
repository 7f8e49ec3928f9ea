// Builds the gpu.func that replaces a workgroup-level kernel, and its argument
// list.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOTILE_KERNELBUILDER_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOTILE_KERNELBUILDER_H

#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Workgroup/IR/Sweep.h"
#include "kvq/Dialect/Workgroup/Transforms/OpChecks.h"

namespace mlir::kvq::wg {

/// ceil((base + factor * the first extent of `tensor`) / divisor)
CountAttr countOf(int64_t base, int64_t factor, Value tensor,
                  int64_t divisor = 1);

/// Some neighbouring channels of a row.
struct Channels {
  template <typename Access>
  static Channels of(Access op) {
    return {static_cast<int64_t>(op.getFirstChannel()),
            static_cast<int64_t>(op.getChannels())};
  }

  int64_t first = 0, count = 0;
};

/// Asking for a pointer, extent or stride makes it an argument.
class KernelBuilder : public TileBuilder {
public:
  /// Moves the kernel's body to a new function, and inserts before its grid.
  KernelBuilder(KernelOp kernel, const Target &target);

  void setGrid(int64_t waves, CountAttr workgroups);
  /// Lets the kernel run while the one ahead of it does.
  void runBeside();
  /// Makes the last group of the workgroup's waves producers.
  void addProducers(int64_t registers) {
    function->setAttr(producersAttrName, getI32IntegerAttr(registers));
  }
  void setResident(int64_t workgroups) {
    function->setAttr(residentAttrName, getI32IntegerAttr(workgroups));
  }
  /// Moves the ops of `body` to the insertion point.
  void take(Block *body);
  /// Erases the kernel, and the workgroup ops. Their results must be replaced.
  gpu::GPUFuncOp finish();

  /// `alignment` is what the runtime must check of the pointer and the strides.
  Value pointer(Value tensor, int64_t alignment);
  Value scratch();
  Value extent(Value tensor, unsigned dimension);
  /// In bytes. A non-zero `alignment` replaces the pointer's.
  Value stride(Value tensor, unsigned dimension, int64_t alignment = 0);
  /// The bytes to `[first, second]` of a tensor, as i64. The indices may be
  /// scalars or tiles.
  Value offsetOf(Value tensor, Value first, Value second);

  /// The alignment to demand of a tensor whose rows a lane reads in bulk.
  int64_t rowAlignment(Value tensor) const;
  /// Loads channels of the rows `[token, head]`, with their bits as `element`.
  Value loadHeads(Value tensor, Value token, Value head, Channels channels,
                  const Layout &layout, Type element, IntegerAttr swap = {});

  /// These give the op's result. `head` is one of `heads`.
  Value loadRows(LoadRowsOp op, Value token, Value head);
  Value loadParameter(LoadParameterOp op, Value head, int64_t heads);
  Value transform(TransformRowsOp op, Value head, int64_t heads);
  void storeRows(StoreRowsOp op, Value token, Value head, Value exists);
  /// Replaces the op's results.
  void lookUp(LookUpOp op);
  void checkRows(HasRowsOp op);

  const Target &target;

private:
  Value loadSharedRows(LoadRowsOp op, Value token);
  Value argument(Source kind, StringRef tensor, unsigned dimension,
                 int64_t alignment);

  KernelOp kernel;
  gpu::GPUFuncOp function;
  SmallVector<Attribute> arguments;
  unsigned pointerCount = 0;
};

/// These expand the op that gives a kernel's grid, and the ops in it.
void expandGrid(KernelBuilder &b, ForEachRowTileOp op);
void expandGrid(KernelBuilder &b, SegmentsOp op);
void expandGrid(KernelBuilder &b, ForEachSplitOp op);
void expandGrid(KernelBuilder &b, MergeOp op);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOTILE_KERNELBUILDER_H
