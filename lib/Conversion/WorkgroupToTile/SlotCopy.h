// A step's unaligned aos slots in LDS. A wave copies the aligned lines around
// its own. That asks the caches for each byte once, in wide accesses, and takes
// no registers. The sections are then read from LDS, at any offset.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SLOTCOPY_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SLOTCOPY_H

#include "CacheAccess.h"

namespace mlir::kvq::wg {

/// Row r of a tile starts `bases[its band] + bandStarts[r] + offsets[r]` bytes
/// into the cache. All but the offsets are aligned in full, and only the
/// offsets stay the same from step to step. `bandStarts` may be null.
struct RowAddresses {
  SmallVector<Value> bases;
  Value bandStarts, offsets;
};

class SlotCopy {
public:
  /// Starts the copy and waits for it. `loads` are those that it will serve.
  SlotCopy(KernelBuilder &b, const CacheAccess &cache,
           ArrayRef<LoadSectionOp> loads,
           function_ref<RowAddresses(const Layout &rows)> locate);

  /// Gives the op's result. `offsets` are those of its rows' slots.
  Value read(KernelBuilder &b, LoadSectionOp op, const Section &section,
             Value offsets, int64_t alignment) const;

private:
  int64_t pitch;
  Value buffer;
};

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SLOTCOPY_H
