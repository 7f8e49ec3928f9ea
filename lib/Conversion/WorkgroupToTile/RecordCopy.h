// A step's records in LDS. A record is the bytes that one token and head keep
// together: a whole slot under aos, and its codes under soa.
//
// Where records are not aligned, a wave copies the aligned lines around its
// own. That asks the caches for each byte once, in wide accesses, and takes no
// registers. The sections are then read from LDS, at any offset.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOTILE_RECORDCOPY_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOTILE_RECORDCOPY_H

#include "CacheAccess.h"

namespace mlir::kvq::wg {

/// Row r of a tile starts `bases[its band] + bandStarts[r] + offsets[r]` bytes
/// into the cache. All but the offsets are aligned in full, and only the
/// offsets stay the same from step to step. `bandStarts` may be null.
struct RowAddresses {
  SmallVector<Value> bases;
  Value bandStarts, offsets;
};

class RecordCopy {
public:
  /// Starts the copy and waits for it. `loads` are those that it will serve.
  RecordCopy(KernelBuilder &b, const CacheAccess &cache,
             ArrayRef<LoadSectionOp> loads,
             function_ref<RowAddresses(const Layout &rows)> locate);

  /// Gives the op's result. `offsets` are those of its rows' records.
  Value read(KernelBuilder &b, LoadSectionOp op, const Section &section,
             Value offsets, int64_t alignment) const;

private:
  int64_t pitch;
  Value buffer;
};

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOTILE_RECORDCOPY_H
