// Whether strided tensors share bytes. Their strides are not negative.

#ifndef KVQ_LIB_RUNTIME_OVERLAP_H
#define KVQ_LIB_RUNTIME_OVERLAP_H

#include "kvq/Runtime/kvq.h"

#include <array>
#include <span>

namespace kvq::runtime {

/// The bytes of a tensor that is not empty, and whose span fits in 63 bits.
class Footprint {
public:
  explicit Footprint(const KvqTensor &tensor);

  /// True unless each stride steps over all the dimensions with smaller ones.
  bool mayOverlapItself() const;
  /// True if the first or the last byte of either belongs to the other. So
  /// slices of one fused tensor, which only interleave, do not overlap.
  bool overlaps(const Footprint &other) const;

private:
  bool contains(uintptr_t address) const;

  uintptr_t first;
  uintptr_t last;
  uint64_t elementBytes;
  /// The stride and the extent of each dimension above 1, by rising stride.
  std::array<std::pair<uint64_t, uint64_t>, KVQ_MAX_RANK> steps{};
  size_t stepCount = 0;
};

} // namespace kvq::runtime

#endif // KVQ_LIB_RUNTIME_OVERLAP_H
